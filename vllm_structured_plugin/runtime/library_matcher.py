"""A cursor on a matcher of llguidance or xgrammar, with the same rules for endings."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import Matcher, TimeLimit, TooSlowError
from vllm_structured_plugin.runtime.matcher import TOKENS_PER_FORGIVEN_OVERRUN, Cursor
from vllm_structured_plugin.runtime.table.bits import Row, allows, set_bit
from vllm_structured_plugin.runtime.table.limits import FORGIVEN_OVERRUNS, TOO_COMPLEX


def time_limit(mask_budget_ms: float) -> TimeLimit:
    """By the rule of `Cursor.overran`."""
    usual_s = mask_budget_ms / 1000
    return TimeLimit(
        usual_s,
        forgiven_s=usual_s * FORGIVEN_OVERRUNS,
        earned_s=usual_s / TOKENS_PER_FORGIVEN_OVERRUN,
    )


class LibraryCursor(Cursor):
    """The matcher has consumed all of `tokens`, except an end token that ended the output."""

    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        super().__init__(vocabulary, ends)
        self._matcher = matcher
        self._is_finished = False

    def accept(self, tokens: Sequence[int]) -> bool:
        length = len(self._tokens)
        for token in tokens:
            if self._is_finished or self._failure:
                break
            if token in self.ends and self._ends_here(token):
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
            self._matcher.rollback(consumed)
        self._is_finished = False

    def fill(self, row: Row) -> None:
        row.fill(0)
        if self._failure:
            return
        if not self._is_finished:
            try:
                self._matcher.fill(row)
            except MatchError as error:
                self._fail_with(error)
                return
        is_complete = self.is_complete
        for end in self.ends:
            is_matched = allows(row, end) and (self._is_text(end) or self._ends_here(end))
            set_bit(row, end, is_complete or is_matched)
        if not row.any():
            self.fail("The grammar reached a point from which no text can follow.")

    @property
    def is_finished(self) -> bool:
        return self._is_finished

    @property
    def is_complete(self) -> bool:
        if self._is_finished:
            return True
        try:
            return not self._failure and self._matcher.is_complete()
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
        is_special_end = token in self.ends and token in self.vocabulary.special
        return not is_special_end

    def _ends_here(self, token: int) -> bool:
        """After a complete output, or as the special token that completes it."""
        if self.is_complete:
            return True
        if token not in self.vocabulary.special or not self._consume(token):
            return False
        completes = self.is_complete
        self._matcher.rollback(1)
        return completes

    def _consume(self, token: int) -> bool:
        try:
            return not self._failure and self._matcher.consume(token)
        except MatchError as error:
            self._fail_with(error)
            return False

    def _fail_with(self, error: MatchError) -> None:
        self.fail(TOO_COMPLEX if isinstance(error, TooSlowError) else str(error))
