"""Splits a forecast's text as the tokenizer would, which is how the model learnt it."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.vocabulary import Vocabulary

Encode = Callable[[str], list[int]]

# SentencePiece puts a space before a text's first token, so that one may have to be a throwaway.
_LEADS = ("", "0", "\n")


def tokens_of(text: bytes, encode: Encode, vocabulary: Vocabulary) -> list[int]:
    """Tokens that spell the text, or a start of it."""
    readable = text.decode(errors="ignore")
    if readable and text.startswith(readable.encode()):
        for lead in _LEADS:
            if tokens := _tail_spelling(readable.encode(), encode(lead + readable), vocabulary):
                return tokens
    if text and text[0] in vocabulary.byte_tokens:
        return [vocabulary.byte_tokens[text[0]]]
    return []


def _tail_spelling(text: bytes, tokens: list[int], vocabulary: Vocabulary) -> list[int]:
    """The last of the tokens, if some number of them spell exactly the text."""
    pieces = vocabulary.pieces
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        piece = pieces[token] if token < len(pieces) else b""
        if not piece or not text.endswith(piece):
            break
        text = text.removesuffix(piece)
        if not text:
            return tokens[index:]
    return []
