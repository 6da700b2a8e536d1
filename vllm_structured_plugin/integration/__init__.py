"""Every patch and subclass of vLLM. docs/patches.md lists the patches."""
