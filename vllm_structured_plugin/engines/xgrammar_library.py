"""xgrammar, for the tags and GBNF grammars that only it reads. `matcher` documents the methods.

xgrammar would take any special token as text, even inside a JSON string. So those that a grammar
does not name are banned here, on top of its masks.
"""

from __future__ import annotations

import json
import re

import numpy as np
import xgrammar
from numpy.typing import NDArray

from vllm_structured_plugin.engines.matcher import LONGEST_FAILURE, LONGEST_REFUSAL, Credit
from vllm_structured_plugin.errors import MatchError, RefusalError, excerpt, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

_WORD_BITS = 32
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # the time, and a place in xgrammar's source
# Strings, sets and comments are matched too, so that nothing within them is.
_TOKEN_BY_NAME = re.compile(
    r""""(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|(?<=Token\()(?P<name><[^<>\s]+>)"""
)
# These two are looked for in a grammar as xgrammar prints it.
_ESCAPE = re.compile(r"\\(?:(?P<point>u[0-9a-f]{4}|U[0-9a-f]{8}|x[0-9a-f]{2})|(?P<character>.))")
_NAMES_TOKENS = re.compile(r"\b(?:Token|ExcludeToken|TokenTagDispatch)\(")


class Xgrammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = xgrammar.TokenizerInfo(
            list(vocabulary.pieces), xgrammar.VocabType.RAW, stop_token_ids=[vocabulary.eos]
        )

    def prepare(self, source: str, syntax: str) -> str:
        """A line with the banned tokens, and then the compiled grammar."""
        compiler = xgrammar.GrammarCompiler(self._tokenizer, max_threads=1, cache_enabled=False)
        try:
            if syntax == "gbnf":
                compiled = compiler.compile_grammar(_TOKEN_BY_NAME.sub(self._with_id, source))
            else:
                compiled = compiler.compile_structural_tag(source)
        except RefusalError:
            raise
        except (RuntimeError, ValueError) as error:
            cause = _LOG_PREFIX.sub("", str(error)).strip()[:LONGEST_REFUSAL]
            raise refusal("invalid", f"cannot be compiled by xgrammar: {cause}") from None
        banned = self._banned_tokens(str(compiled.grammar))
        return f"{json.dumps(banned)}\n{compiled.serialize_json()}"

    def load(self, prepared: str) -> _Template:
        banned, _, serialized = prepared.partition("\n")
        is_allowed = np.ones(_WORD_BITS * self._vocabulary.words, bool)
        is_allowed[json.loads(banned)] = False
        compiled = xgrammar.CompiledGrammar.deserialize_json(serialized, self._tokenizer)
        return _Template(compiled, np.packbits(is_allowed, bitorder="little").view(np.int32))

    def _with_id(self, found: re.Match[str]) -> str:
        if not found["name"]:
            return found[0]
        piece = found["name"].encode()
        if piece not in self._vocabulary.pieces:
            name = excerpt(found["name"])
            raise refusal("invalid", f"refers to {name}, which is no token of this model.")
        return str(self._vocabulary.pieces.index(piece))

    def _banned_tokens(self, grammar: str) -> list[int]:
        """The end token, and the special tokens that the grammar does not spell."""
        if _NAMES_TOKENS.search(grammar):  # then it says itself where tokens may stand
            return [self._vocabulary.eos]
        text = _ESCAPE.sub(_unescaped, grammar)
        named = {token for name, token in self._vocabulary.special_names.items() if name in text}
        return [self._vocabulary.eos, *(self._vocabulary.special - named)]


def _unescaped(escape: re.Match[str]) -> str:
    if escape["point"]:
        return chr(int(escape["point"][1:], 16))
    return escape["character"]


class _Template:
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
    cause = _LOG_PREFIX.sub("", str(error))[:LONGEST_FAILURE]
    return MatchError(f"xgrammar could not go on with this grammar: {cause}")
