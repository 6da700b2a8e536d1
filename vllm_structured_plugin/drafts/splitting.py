"""Splits a likely text as the tokenizer would, which is how the model learnt it."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.common.vocabulary import Vocabulary

Encode = Callable[[str], list[int]]

# SentencePiece puts a space before a text's first token, so that one may have to be a throwaway.
_LEADS = ("", "0", "\n")


class Splitter:
    def __init__(self, encode: Encode, vocabulary: Vocabulary) -> None:
        self._encode = encode
        self._pieces = vocabulary.pieces

    def tokens_of(self, text: bytes) -> list[int]:
        """Return tokens that spell the text, or a start of it. There may be none."""
        readable = text.decode(errors="ignore")
        if readable and text.startswith(readable.encode()):
            for lead in _LEADS:
                if tokens := self._tail_spelling(readable.encode(), self._encode(lead + readable)):
                    return tokens
        return []

    def _tail_spelling(self, text: bytes, tokens: list[int]) -> list[int]:
        """Return the last of the tokens, if some number of them spell exactly the text."""
        for index in reversed(range(len(tokens))):
            token = tokens[index]
            piece = self._pieces[token] if token < len(self._pieces) else b""
            if not piece or not text.endswith(piece):
                break
            text = text.removesuffix(piece)
            if not text:
                return tokens[index:]
        return []
