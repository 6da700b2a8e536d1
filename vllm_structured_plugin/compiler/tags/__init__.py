"""Compiles structural tags, and the JSON lists of tool calls that vLLM builds."""
