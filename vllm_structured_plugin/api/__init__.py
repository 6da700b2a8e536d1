"""The public API, which runs the server's core with no vLLM. docs/python.md is its manual."""
