"""xgrammar, for the tags and GBNF grammars that only it reads. `matcher` documents the methods.

xgrammar would take any special token as text, even inside a JSON string. So those that a grammar
neither spells nor names are banned here, on top of its masks.
"""

from __future__ import annotations

import re

import numpy as np
import xgrammar
from numpy.typing import NDArray

from vllm_structured_plugin.common.errors import MatchError, RefusalError, excerpt, refusal
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import (
    MAX_FAILURE_LENGTH,
    MAX_REFUSAL_LENGTH,
    Credit,
)

_WORD_BITS = 32
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # the time, and a place in xgrammar's source
# Strings, sets and comments are matched too, so that nothing within them is.
_TOKEN_BY_NAME = re.compile(
    r""""(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|(?<=Token\()(?P<name><[^<>\s]+>)"""
)
# These two are looked for in a grammar as xgrammar prints it.
_ESCAPE = re.compile(r"\\(?:(?P<point>u[0-9a-f]{4}|U[0-9a-f]{8}|x[0-9a-f]{2})|(?P<character>.))")
_NAMED_IDS = re.compile(r"\bToken\((?P<listed>[\d, ]+)\)|\((?P<trigger>\d+), [^\W\d]")


class Xgrammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokenizer = xgrammar.TokenizerInfo(
            list(vocabulary.pieces), xgrammar.VocabType.RAW, stop_token_ids=[vocabulary.eos]
        )
        self._compiler = xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_enabled=False)

    def load(self, source: str, syntax: str) -> _Grammar:
        try:
            if syntax == "gbnf":
                compiled = self._compiler.compile_grammar(_TOKEN_BY_NAME.sub(self._with_id, source))
            else:
                compiled = self._compiler.compile_structural_tag(source)
        except RefusalError:
            raise
        except (RuntimeError, ValueError) as error:
            cause = _LOG_PREFIX.sub("", str(error)).strip()[:MAX_REFUSAL_LENGTH]
            raise refusal("invalid", f"cannot be compiled by xgrammar: {cause}") from None
        is_allowed = np.ones(_WORD_BITS * self._vocabulary.words, bool)
        is_allowed[[self._vocabulary.eos, *self._unnamed_tokens(str(compiled.grammar))]] = False
        return _Grammar(compiled, np.packbits(is_allowed, bitorder="little").view(np.int32))

    def _with_id(self, found: re.Match[str]) -> str:
        if not found["name"]:
            return found[0]
        piece = found["name"].encode()
        if piece not in self._vocabulary.pieces:
            name = excerpt(found["name"])
            raise refusal("invalid", f"refers to {name}, which is no token of this model.")
        return str(self._vocabulary.pieces.index(piece))

    def _unnamed_tokens(self, grammar: str) -> frozenset[int]:
        """Return the special tokens that the grammar has neither as text nor by their ids."""
        text = _ESCAPE.sub(_unescaped, grammar)
        named = {token for name, token in self._vocabulary.special_names.items() if name in text}
        for listed, trigger in _NAMED_IDS.findall(grammar):
            named.update(map(int, (listed or trigger).split(",")))
        return self._vocabulary.special - named


def _unescaped(escape: re.Match[str]) -> str:
    if escape["point"]:
        return chr(int(escape["point"][1:], 16))
    return escape["character"]


class _Grammar:
    def __init__(self, compiled: xgrammar.CompiledGrammar, allowed: NDArray[np.int32]) -> None:
        self.size_bytes = compiled.memory_size_bytes + allowed.nbytes
        self._compiled = compiled
        self._allowed = allowed

    def matcher(self, credit: Credit | None = None) -> _Matcher:
        return _Matcher(xgrammar.GrammarMatcher(self._compiled), self._allowed)


class _Matcher:
    def __init__(self, matcher: xgrammar.GrammarMatcher, allowed: NDArray[np.int32]) -> None:
        self._matcher = matcher
        self._allowed = allowed  # the mask of the tokens that are not banned

    def consume(self, token: int) -> bool:
        word, bit = divmod(token, _WORD_BITS)
        if not (self._allowed[word] >> bit) & 1:
            return False
        try:
            return self._matcher.accept_token(token)
        except RuntimeError as error:
            raise _failure(error) from error

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def fill(self, row: NDArray[np.int32]) -> None:
        try:
            self._matcher.fill_next_token_bitmask(row[np.newaxis], index=0)
        except RuntimeError as error:
            raise _failure(error) from error
        row &= self._allowed

    def is_complete(self) -> bool:
        return self._matcher.is_completed()


def _failure(error: Exception) -> MatchError:
    cause = _LOG_PREFIX.sub("", str(error))[:MAX_FAILURE_LENGTH]
    return MatchError(f"xgrammar could not go on with this grammar: {cause}")
