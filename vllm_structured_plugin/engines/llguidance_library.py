"""llguidance, for Lark grammars."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vllm_structured_plugin.engines import lark_tokens
from vllm_structured_plugin.errors import MatchError, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

# Forcing narrows a mask to one way of splitting the text, so rows would depend on token boundaries.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)
_BASE_BYTES, _BYTES_PER_CHARACTER = 2**20, 256  # an estimate; llguidance does not say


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


class _Engine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        added = {vocabulary.pieces[t].decode(errors="replace"): t for t in vocabulary.added}
        self._markers = vocabulary.special_names | {
            name: token for name, token in added.items() if name[:1] + name[-1:] == "<>"
        }
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokenizer(vocabulary, self._markers)))

    def prepare(self, source: str, syntax: str) -> str:
        lark = lark_tokens.respell(source, self._markers) + _NO_FORCING
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = self.compile(grammar)
        # llguidance warns where it drops a part of an embedded schema.
        faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if faults:
            cause = re.sub(r"\n.*no_forcing.*", "", faults[0])[:600]
            raise refusal("invalid", f"is not a Lark grammar that can be enforced: {cause}")
        return grammar

    def load(self, prepared: str) -> _Template:
        return _Template(self, prepared)

    def compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


class _Template:
    def __init__(self, engine: _Engine, grammar: str) -> None:
        self.size_bytes = _BASE_BYTES + _BYTES_PER_CHARACTER * len(grammar)
        self._engine = engine
        self._grammar = grammar
        self._original = engine.compile(grammar)

    def matcher(self) -> _Matcher:
        return _Matcher(self, self._original.deep_copy())

    def renew(self) -> LLMatcher:
        """Copies share a lexer, so one that exhausts it breaks the rest. Start afresh."""
        self._original = self._engine.compile(self._grammar)
        return self._engine.compile(self._grammar)


class _Matcher:
    def __init__(self, template: _Template, matcher: LLMatcher) -> None:
        self._template: _Template | None = template  # None once it has a lexer of its own
        self._matcher = matcher
        self._tokens: list[int] = []

    def consume(self, token: int) -> bool:
        if self._matcher.is_stopped() and not self._matcher.is_error():
            return False
        taken = self._matcher.try_consume_tokens([token]) == 1
        if self._recovered():
            return self.consume(token)
        if taken:
            self._tokens.append(token)
        return taken

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._matcher.rollback(count)
        # llguidance keeps its last mask across a rollback, and may serve it for another branch.
        if not self._matcher.is_stopped():
            self._matcher.compute_bitmask()

    def fill(self, row: Any) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if self._recovered():
            self.fill(row)
        elif self._matcher.is_stopped():
            row.fill(0)
        else:
            row[:] = mask[: len(row)]

    def is_complete(self) -> bool:
        return not self._matcher.is_error() and self._matcher.is_accepting()

    def _recovered(self) -> bool:
        """After an error, which may be a sibling's fault, try once more alone."""
        if not self._matcher.is_error():
            return False
        if self._template is None:
            cause = self._matcher.get_error().splitlines()[0][:200]
            if cause.startswith("NoExtension"):
                cause = "it allows no text at this point."
            raise MatchError(f"llguidance could not go on with this grammar: {cause}")
        self._matcher, self._template = self._template.renew(), None
        self._matcher.consume_tokens(self._tokens)
        return True


def create(vocabulary: Vocabulary) -> _Engine:
    return _Engine(vocabulary)
