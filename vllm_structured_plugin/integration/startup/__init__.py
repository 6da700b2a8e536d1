"""Runs in every process of vLLM: offers the backend, and notices when it is selected."""
