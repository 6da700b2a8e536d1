"""Wraps a native matcher of llguidance or xgrammar, and adds our rules for stop tokens."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import NativeMatcher, TooSlowError
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.bits import Bitmask, allows, set_bit
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX


class LibraryMatcher(Matcher):
    """The native matcher has consumed all of `tokens`, except a final stop token."""

    def __init__(
        self, native: NativeMatcher, vocabulary: Vocabulary, stop_tokens: frozenset[int]
    ) -> None:
        super().__init__(vocabulary, stop_tokens)
        self._native = native
        self._is_finished = False

    def accept(self, tokens: Sequence[int]) -> bool:
        length = len(self.tokens)
        for token in tokens:
            if self._is_finished or self.failure:
                break
            if token in self.stop_tokens and self._ends_here(token):
                self._is_finished = True
            elif not (self._is_text(token) and self._consume(token)):
                self.rollback_to(length)
                return False
            self.tokens.append(token)
        return not self.failure

    def rollback(self, count: int) -> None:
        count = min(count, len(self.tokens))
        if count <= 0:
            return
        del self.tokens[-count:]
        consumed = count - 1 if self._is_finished else count
        if consumed and not self.failure:
            self._native.rollback(consumed)
        self._is_finished = False

    def fill(self, bitmask: Bitmask) -> None:
        bitmask.fill(0)
        if self.failure:
            return
        if not self._is_finished:
            try:
                self._native.fill(bitmask)
            except MatchError as error:
                self._fail_with(error)
                return
        is_complete = self.is_complete
        for stop in self.stop_tokens:
            is_matched = allows(bitmask, stop) and (self._is_text(stop) or self._ends_here(stop))
            set_bit(bitmask, stop, is_complete or is_matched)
        if not bitmask.any():
            self.fail("The grammar reached a point from which no text can follow.")

    @property
    def is_finished(self) -> bool:
        return self._is_finished

    @property
    def is_complete(self) -> bool:
        if self._is_finished:
            return True
        try:
            return not self.failure and self._native.is_complete()
        except MatchError as error:
            self._fail_with(error)
            return False

    def _is_text(self, token: int) -> bool:
        pieces = self.vocabulary.pieces
        if not 0 <= token < len(pieces) or not pieces[token]:
            return False
        is_special_stop = token in self.stop_tokens and token in self.vocabulary.special
        return not is_special_stop

    def _ends_here(self, token: int) -> bool:
        """Return whether the output is complete, or this special token completes it."""
        if self.is_complete:
            return True
        if token not in self.vocabulary.special or not self._consume(token):
            return False
        completes = self.is_complete
        self._native.rollback(1)
        return completes

    def _consume(self, token: int) -> bool:
        try:
            return not self.failure and self._native.consume(token)
        except MatchError as error:
            self._fail_with(error)
            return False

    def _fail_with(self, error: MatchError) -> None:
        self.fail(TOO_COMPLEX if isinstance(error, TooSlowError) else str(error))
