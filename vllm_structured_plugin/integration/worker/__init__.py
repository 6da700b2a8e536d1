"""Runs in vLLM's workers, beside the model."""
