"""Reads the tokens of a prompt that is on its way to an engine."""

from __future__ import annotations


def tokens_of(prompt: object) -> list[int]:
    """Return the tokens that the output follows. Embeddings and unrendered prompts have none."""
    if not isinstance(prompt, dict) or "type" not in prompt:
        return []
    decoder_prompt = prompt["decoder_prompt"] if prompt["type"] == "enc_dec" else prompt
    tokens: list[int] = decoder_prompt.get("prompt_token_ids", [])
    return tokens
