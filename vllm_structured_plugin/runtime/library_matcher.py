"""A matcher on a matcher of llguidance or xgrammar, with the same rules for endings."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import NativeMatcher, TimeLimit, TooSlowError
from vllm_structured_plugin.runtime.matcher import TOKENS_PER_EXTRA_OVERRUN, Matcher
from vllm_structured_plugin.runtime.table.bits import Bitmask, allows, set_bit
from vllm_structured_plugin.runtime.table.limits import OVERRUN_ALLOWANCE, TOO_COMPLEX


def time_limit(mask_budget_ms: float) -> TimeLimit:
    """By the rule of `Matcher.overran`."""
    usual_s = mask_budget_ms / 1000
    return TimeLimit(
        usual_s,
        allowance_s=usual_s * OVERRUN_ALLOWANCE,
        earned_s=usual_s / TOKENS_PER_EXTRA_OVERRUN,
    )


class LibraryMatcher(Matcher):
    """The matcher has consumed all of `tokens`, except a stop token that ended the output."""

    def __init__(
        self, native: NativeMatcher, vocabulary: Vocabulary, stop_tokens: frozenset[int]
    ) -> None:
        super().__init__(vocabulary, stop_tokens)
        self._native = native
        self._is_finished = False

    def accept(self, tokens: Sequence[int]) -> bool:
        length = len(self._tokens)
        for token in tokens:
            if self._is_finished or self._failure:
                break
            if token in self.stop_tokens and self._ends_here(token):
                self._is_finished = True
            elif not (self._is_text(token) and self._consume(token)):
                self.rollback_to(length)
                return False
            self._tokens.append(token)
        return not self._failure

    def rollback(self, count: int) -> None:
        count = min(count, len(self._tokens))
        if count <= 0:
            return
        del self._tokens[-count:]
        consumed = count - 1 if self._is_finished else count
        if consumed and not self._failure:
            self._native.rollback(consumed)
        self._is_finished = False

    def fill(self, bitmask: Bitmask) -> None:
        bitmask.fill(0)
        if self._failure:
            return
        if not self._is_finished:
            try:
                self._native.fill(bitmask)
            except MatchError as error:
                self._fail_with(error)
                return
        is_complete = self.is_complete
        for end in self.stop_tokens:
            is_matched = allows(bitmask, end) and (self._is_text(end) or self._ends_here(end))
            set_bit(bitmask, end, is_complete or is_matched)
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
            return not self._failure and self._native.is_complete()
        except MatchError as error:
            self._fail_with(error)
            return False

    @property
    def in_free_text(self) -> bool:
        return False  # the libraries do not say

    def _is_text(self, token: int) -> bool:
        pieces = self.vocabulary.pieces
        if not 0 <= token < len(pieces) or not pieces[token]:
            return False
        is_special_end = token in self.stop_tokens and token in self.vocabulary.special
        return not is_special_end

    def _ends_here(self, token: int) -> bool:
        """After a complete output, or as the special token that completes it."""
        if self.is_complete:
            return True
        if token not in self.vocabulary.special or not self._consume(token):
            return False
        completes = self.is_complete
        self._native.rollback(1)
        return completes

    def _consume(self, token: int) -> bool:
        try:
            return not self._failure and self._native.consume(token)
        except MatchError as error:
            self._fail_with(error)
            return False

    def _fail_with(self, error: MatchError) -> None:
        self.fail(TOO_COMPLEX if isinstance(error, TooSlowError) else str(error))
