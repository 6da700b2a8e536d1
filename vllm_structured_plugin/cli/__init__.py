"""The `vllm-structured` command."""
