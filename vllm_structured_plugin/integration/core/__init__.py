"""Runs in vLLM's engine core, beside the scheduler."""
