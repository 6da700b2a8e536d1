"""Every patch and subclass of vLLM. docs/design.md lists the seams."""
