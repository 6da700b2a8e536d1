"""xgrammar, for the structural tags and GBNF grammars that only it can read."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import xgrammar

from vllm_structured_plugin.errors import MatchError, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")
_ESCAPE = re.compile(r"\\(?:u([0-9a-f]{4})|U([0-9a-f]{8})|x([0-9a-f]{2})|(.))")
_NAMES_TOKENS = re.compile(r"\b(?:Token|ExcludeToken|TokenTagDispatch)\(")


class _Engine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._info = xgrammar.TokenizerInfo(
            list(vocabulary.pieces), xgrammar.VocabType.RAW, stop_token_ids=[vocabulary.eos]
        )

    def prepare(self, source: str, syntax: str) -> str:
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, cache_enabled=False)
        compile_ = compiler.compile_grammar if syntax == "gbnf" else compiler.compile_structural_tag
        try:
            compiled = compile_(source)
        except (RuntimeError, ValueError) as error:
            cause = _LOG_PREFIX.sub("", str(error)).strip()[:600]
            raise refusal("invalid", f"cannot be compiled by xgrammar: {cause}") from None
        unnamed = self._unnamed_specials(str(compiled.grammar))
        return f"{json.dumps(unnamed)}\n{compiled.serialize_json()}"

    def load(self, prepared: str) -> _Template:
        unnamed, _, serialized = prepared.partition("\n")
        allowed = np.ones(32 * self._vocabulary.words, bool)
        allowed[json.loads(unnamed)] = False
        compiled = xgrammar.CompiledGrammar.deserialize_json(serialized, self._info)
        return _Template(compiled, np.packbits(allowed, bitorder="little").view(np.int32))

    def _unnamed_specials(self, grammar: str) -> list[int]:
        """xgrammar would take any special token as text, even inside a JSON string."""
        if _NAMES_TOKENS.search(grammar):
            return [self._vocabulary.eos]
        text = _ESCAPE.sub(lambda e: e[4] or chr(int(e[1] or e[2] or e[3], 16)), grammar)
        named = {token for name, token in self._vocabulary.special_names.items() if name in text}
        return [self._vocabulary.eos, *(self._vocabulary.special - named)]


class _Template:
    def __init__(self, compiled: Any, allowed: Any) -> None:
        self.size_bytes = int(compiled.memory_size_bytes + allowed.nbytes)
        self._compiled = compiled
        self._allowed = allowed

    def matcher(self) -> _Matcher:
        return _Matcher(xgrammar.GrammarMatcher(self._compiled), self._allowed)


class _Matcher:
    def __init__(self, matcher: Any, allowed: Any) -> None:
        self._matcher = matcher
        self._allowed = allowed

    def consume(self, token: int) -> bool:
        try:
            is_allowed = self._allowed[token >> 5] >> (token & 31) & 1
            return bool(is_allowed and self._matcher.accept_token(token))
        except RuntimeError as error:
            raise _failure(error) from error

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def fill(self, row: Any) -> None:
        try:
            self._matcher.fill_next_token_bitmask(row[None], 0)
        except RuntimeError as error:
            raise _failure(error) from error
        row &= self._allowed

    def is_complete(self) -> bool:
        return bool(self._matcher.is_completed())


def _failure(error: Exception) -> MatchError:
    cause = _LOG_PREFIX.sub("", str(error))[:200]
    return MatchError(f"xgrammar could not go on with this grammar: {cause}")


def create(vocabulary: Vocabulary) -> _Engine:
    return _Engine(vocabulary)
