"""llguidance, for Lark grammars with its extensions. `matcher` documents the methods."""

from __future__ import annotations

import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from vllm_structured_plugin.common.errors import MatchError, refusal
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries import lark_tokens
from vllm_structured_plugin.libraries.interface import (
    MAX_FAILURE_LENGTH,
    MAX_REFUSAL_LENGTH,
    Credit,
)

# Forcing narrows a mask to one way of splitting the text, so rows would depend on token boundaries.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_NO_FORCING_QUOTED = re.compile(r"\n.*no_forcing.*")  # in a message, whose reader never wrote it
# Its own limit of 2,000 items would end a plain list of names. Our deadline bounds the time.
_LIMITS = LLParserLimits(max_items_in_row=200_000, step_max_items=1_000_000, verbose_errors=False)
# An estimate of a compiled grammar's size, which llguidance does not tell.
_BASE_BYTES = 2**20
_BYTES_PER_CHARACTER = 256


class Llguidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._markers = _markers_of(vocabulary)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokenizer(vocabulary, self._markers)))

    def load(self, source: str, syntax: str) -> _Grammar:
        lark = lark_tokens.respell(source, self._markers) + _NO_FORCING
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = self.compile(grammar)
        # llguidance warns where it drops a part of an embedded schema.
        faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if faults:
            cause = _NO_FORCING_QUOTED.sub("", faults[0])[:MAX_REFUSAL_LENGTH]
            raise refusal("invalid", f"is not a Lark grammar that can be enforced: {cause}")
        return _Grammar(self, grammar, matcher)

    def compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


def _markers_of(vocabulary: Vocabulary) -> dict[str, int]:
    """Return the special tokens, and the added ones that look like `<think>`, by their texts."""
    markers = dict(vocabulary.special_names)
    for token in vocabulary.added:
        text = vocabulary.pieces[token].decode(errors="replace")
        if text.startswith("<") and text.endswith(">"):
            markers[text] = token
    return markers


class _Tokenizer:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, markers: dict[str, int]) -> None:
        self._byte_tokens = vocabulary.byte_tokens
        self.eos_token_id = vocabulary.eos
        self.tokens = list(vocabulary.pieces)
        self.special_token_ids = sorted({*vocabulary.special, *markers.values()})

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]


class _Grammar:
    def __init__(self, library: Llguidance, grammar: str, original: LLMatcher) -> None:
        self.size_bytes = _BASE_BYTES + _BYTES_PER_CHARACTER * len(grammar)
        self._library = library
        self._grammar = grammar
        self._original = original

    def matcher(self, credit: Credit | None = None) -> _Matcher:
        return _Matcher(self, self._original.deep_copy())

    def renew(self) -> LLMatcher:
        """Start afresh, and return a matcher with a lexer of its own.

        Copies share a lexer, so one that exhausts it breaks the rest.
        """
        self._original = self._library.compile(self._grammar)
        return self._library.compile(self._grammar)


class _Matcher:
    def __init__(self, native: _Grammar, matcher: LLMatcher) -> None:
        self._native: _Grammar | None = native  # None once it has a lexer of its own
        self._matcher = matcher
        self._tokens: list[int] = []

    def consume(self, token: int) -> bool:
        if self._matcher.is_stopped() and not self._matcher.is_error():
            return False
        is_taken = self._matcher.try_consume_tokens([token]) == 1
        if self._matcher.is_error():
            self._restart_alone()
            return self.consume(token)
        if is_taken:
            self._tokens.append(token)
        return is_taken

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._matcher.rollback(count)
        # llguidance keeps its last mask across a rollback, and may serve it for another branch.
        if not self._matcher.is_stopped():
            self._matcher.compute_bitmask()

    def fill(self, row: NDArray[np.int32]) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if self._matcher.is_error():
            self._restart_alone()
            self.fill(row)
        elif self._matcher.is_stopped():
            row.fill(0)
        else:
            row[:] = mask[: len(row)]

    def is_complete(self) -> bool:
        return not self._matcher.is_error() and self._matcher.is_accepting()

    def _restart_alone(self) -> None:
        """An error may be another copy's fault, so replay the output once. A second is our own."""
        if self._native is None:
            cause = self._matcher.get_error().splitlines()[0][:MAX_FAILURE_LENGTH]
            if cause.startswith("NoExtension"):
                cause = "it allows no text at this point."
            raise MatchError(f"llguidance could not go on with this grammar: {cause}")
        self._matcher = self._native.renew()
        self._native = None
        self._matcher.consume_tokens(self._tokens)
