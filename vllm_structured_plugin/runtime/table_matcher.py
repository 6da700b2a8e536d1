"""A matcher on a program: a state in the mask table, and the states that led to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import takewhile
from typing import TypeVar

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table import (
    DEAD,
    NO_STATE,
    SavedState,
    StateId,
    Table,
    TableFullError,
    TooComplexError,
)
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX

Result = TypeVar("Result")

_RARE_ERRORS = (TableFullError, TooComplexError, OverflowError)  # the last: a token past 64 bits


class TableMatcher(Matcher):
    """Any thread may create one, but only the table's thread may use it.

    It enters the table at its first use, and again after each clear of the table. In between, its
    state is NO_STATE, which is 0. A program with sets or maps needs the subclass `UniqueMatcher`.

    `accept` takes the usual token with one call of a kernel. It leaves any other to `_accept_rest`,
    where `_take` sees to the budget, and `_move` finds the next state and records the old one.
    """

    __slots__ = ("_has_budget", "table", "trail")

    def __init__(
        self, table: Table, program: Program, stop_tokens: frozenset[int], budget: int | None = None
    ) -> None:
        super().__init__(table.vocabulary, stop_tokens)
        self.table = table
        self.program = program
        self.tokens_left = op.UNLIMITED if budget is None else budget
        self._has_budget = budget is not None
        self._saved: SavedState | None = None
        self.trail: list[StateId] = []  # the state before each token since the latest clear

    def accept(self, tokens: Sequence[int]) -> bool:
        # This loop is for the usual token, and runs for every request in every step.
        state = self.state
        accepted = self.tokens
        length = len(accepted)
        if not state or (self._has_budget and self._may_be_steered(tokens)):
            return self._accept_rest(tokens, length)
        advance = self.table.advance_if_new
        try:
            for token in tokens:
                if token in self.stop_tokens:
                    break
                target = advance(self.bloom_filter, state, token)
                if target == DEAD and (target := self._advance_in_scope(state, token)) == DEAD:
                    break
                self.trail.append(state)
                accepted.append(token)
                state = target
            else:
                self.state = state
                if self._has_budget:
                    self.tokens_left -= len(tokens)
                return True
        except _RARE_ERRORS:
            pass
        self.state = state
        if self._has_budget:
            self.tokens_left -= len(accepted) - length
        return self._accept_rest(tokens[len(accepted) - length :], length)

    def rollback(self, count: int) -> None:
        count = min(count, len(self.tokens))
        if count <= 0:
            return
        del self.tokens[-count:]
        if self._has_budget:
            self.tokens_left += count
        if self.steered_at is not None and self.steered_at >= len(self.tokens):
            self.steered_at = None
        if not (self.failure or self._undo(count)):
            self._replay()

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        def count_from(state: StateId) -> int:
            if self.table.is_finished(state):
                return 0
            known = takewhile(range(len(self.vocabulary.pieces)).__contains__, tokens)
            count = 0
            for target in self._states_along(state, known):
                if target == DEAD:
                    break
                count += 1
                if self.table.is_finished(target):
                    break
            return count

        return self.ask(count_from, if_failed=0)

    def fill(self, bitmask: Bitmask) -> None:
        self.attempt(lambda: self.table.write_mask(self.state, self.tokens_left, bitmask))

    @property
    def is_finished(self) -> bool:
        if self.state:
            return self.table.is_finished(self.state)
        return self.ask(self.table.is_finished, if_failed=False)

    @property
    def is_complete(self) -> bool:
        if self.state:
            return self.table.is_complete(self.state)
        return self.ask(self.table.is_complete, if_failed=False)

    @property
    def in_free_text(self) -> bool:
        view = self.ask(self.table.views.__getitem__, if_failed=None)
        return view is not None and any(role == op.TEXT for role, _, _ in view.ranges)

    @property
    def may_pass_a_stop_token(self) -> bool:
        is_named = not self.stop_tokens.isdisjoint(self.program.named_tokens)
        return is_named or super().may_pass_a_stop_token

    def table_state(self) -> StateId:
        try:
            return NO_STATE if self.failure else self._enter()
        except TooComplexError:
            self.fail(TOO_COMPLEX)
            return NO_STATE

    def attempt(self, work: Callable[[], None]) -> None:
        self.ask(lambda _: work(), if_failed=None)

    def ask(self, question: Callable[[StateId], Result], *, if_failed: Result) -> Result:
        """Compute something from the state. If the table fills, it is cleared and asked again."""
        if self.failure:
            return if_failed
        try:
            return self.table.attempt(lambda: question(self._enter()))
        except MatchError as error:
            self.fail(str(error))
            return if_failed

    def state_after(self, length: int) -> StateId:
        """Return the state after the first `length` tokens. Call it only within `ask`."""
        later = len(self.tokens) - length
        if later <= len(self.trail):
            return self.trail[-later] if later else self.state
        start = self.table.start(self.program, self.stop_tokens)  # a clear has taken the trail
        return reduce(self.table.advance, self.tokens[:length], start)

    def save(self) -> None:
        """The table calls this before it is cleared."""
        if self.state:
            self._saved = self.table.save(self.state)
        self.state = NO_STATE
        self.trail = []
        self.account.reset(len(self.tokens))

    def _enter(self) -> StateId:
        if not self.state:
            if self._saved:
                self.state = self.table.restore(self._saved)
            else:
                self.state = self.table.start(self.program, self.stop_tokens)
            self._saved = None
            self.table.holders.add(self)
        return self.state

    def _may_be_steered(self, tokens: Sequence[int]) -> bool:
        state = self.state
        with suppress(*_RARE_ERRORS):
            for count, token in enumerate(tokens):
                if self.table.is_steered(state, self.tokens_left - count):
                    return True
                state = self.table.advance_outside_scopes(state, token)
            return state == DEAD  # within a scope, a filter may steer too
        return True

    def _accept_rest(self, tokens: Sequence[int], length: int) -> bool:
        """Accept tokens of any kind, one at a time, or else roll back to `length`."""
        for token in tokens:
            if not (self.is_finished or self.ask(partial(self._take, token), if_failed=False)):
                self.rollback_to(length)
                return False
        return not self.failure

    def _take(self, token: int, state: StateId) -> bool:
        """Accept any one token, and note it if it is the first to be steered."""
        is_first_steered = self._has_budget and self.steered_at is None and self._is_steered(state)
        if not (0 <= token < len(self.vocabulary.pieces) and self._move(token, state)):
            return False
        if is_first_steered:
            self.steered_at = len(self.tokens) - 1
        self.spend_token()
        return True

    def _move(self, token: int, state: StateId) -> bool:
        target = self._advance(state, token)
        if target != DEAD:
            self.trail.append(state)
            self.tokens.append(token)
            self.state = target
        return target != DEAD

    # `UniqueMatcher` extends the rest.

    def _advance(self, state: StateId, token: int) -> StateId:
        return self.table.advance(state, token)

    def _advance_in_scope(self, state: StateId, token: int) -> StateId:
        """Decide on a token that the kernel has not taken."""
        return DEAD

    def _states_along(self, state: StateId, tokens: Iterator[int]) -> Iterator[StateId]:
        for token in tokens:
            state = self.table.advance(state, token)
            yield state

    def _is_steered(self, state: StateId) -> bool:
        return self.table.is_steered(state, self.tokens_left)

    def _undo(self, count: int) -> bool:
        """Go back along the trail, unless a clear has taken it."""
        if count > len(self.trail):
            return False
        self.state = self.trail[-count]
        del self.trail[-count:]
        return True

    def _replay(self) -> None:
        """Find the state by reading the output again."""
        tokens = self.tokens.copy()
        self.tokens.clear()
        self.state = NO_STATE
        self._saved = None
        self.trail = []
        for token in tokens:
            self.ask(partial(self._move, token), if_failed=False)
