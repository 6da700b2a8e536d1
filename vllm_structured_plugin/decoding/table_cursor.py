"""A cursor on a program: a state in the mask table, and the states that led to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.errors import MatchError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import calls
from vllm_structured_plugin.table.kernels.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.table.limits import TOO_LARGE
from vllm_structured_plugin.table.table import SavedState, Table

Result = TypeVar("Result")


class TableCursor(Cursor):
    """Any thread may create one. Only the table's thread may use it."""

    def __init__(
        self, table: Table, program: Program, ends: frozenset[int], budget: int | None = None
    ) -> None:
        super().__init__(table.vocabulary, ends)
        self.table = table
        self.program = program
        self._budgeted = budget is not None
        self.tokens_left = op.UNLIMITED if budget is None else budget
        self._trail: list[int] = []  # the state before each of the latest tokens
        self._saved: SavedState | None = None

    def accept(self, tokens: Sequence[int]) -> bool:
        """The usual case is here. Anything else starts again, carefully."""
        table, state, trail = self.table, self.state, self._trail
        before, tokens_left = len(trail), self.tokens_left
        try:
            for token in tokens if state and not self.failure else ():
                if token in self.ends or (self._budgeted and table.is_steered(state, tokens_left)):
                    break
                trail.append(state)
                state, tokens_left = table.advance(state, token), tokens_left - self._budgeted
                if state == at.DEAD:
                    break
        except (ArenaFullError, TooComplexError, OverflowError):
            state = at.DEAD
        if state > 0 and tokens and len(trail) - before == len(tokens):
            self.state, self.tokens_left = state, tokens_left
            self.tokens += tokens
            return True
        del trail[before:]
        return self._accept_carefully(tokens)

    def rollback(self, count: int) -> None:
        count = min(count, len(self.tokens))
        if count <= 0:
            return
        del self.tokens[-count:]
        self.tokens_left += count * self._budgeted
        if self.steered_at is not None and self.steered_at >= len(self.tokens):
            self.steered_at = None
        if count <= len(self._trail):
            self.state = self._trail[-count]
            del self._trail[-count:]
            return
        # The table was emptied since, so find the way again.
        self.state, self._saved, self._trail = 0, None, []
        for token in self.tokens:
            self._move_to(self.ask(partial(self._after, token), self.state))

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        def count(state: int) -> int:
            for index, token in enumerate(tokens):
                if self.table.status(state) == at.FINISHED:
                    return index
                if (state := self._after(token, state)) == at.DEAD:
                    return index
            return len(tokens)

        return self.ask(count, 0)

    def fill(self, row: Any) -> None:
        def write(state: int) -> None:
            table, plan = self.table, np.zeros((1, calls.DRAFTS), np.int64)
            plan[0, [calls.STATE, calls.TOKENS_LEFT]] = state, self.tokens_left
            out, held = np.empty((1, len(row)), np.int32), np.zeros(1, np.int32)
            table.fill(plan, out, held, table.anything)
            row[:] = out[0]

        self.ask(write, None)

    @property
    def is_finished(self) -> bool:
        return self._status() == at.FINISHED

    @property
    def is_complete(self) -> bool:
        return self._status() != at.INCOMPLETE

    @property
    def in_free_text(self) -> bool:
        readers = self.table.byte_ranges
        return self.ask(lambda state: any(r[1] == op.TEXT for r in readers(state)), False)

    @property
    def tokens_needed(self) -> int:
        """To complete the output and end it. The program must have its distances."""
        return self.ask(self.table.tokens_needed, 0)

    def enter(self) -> int:
        """The cursor's state, put into the table if it is not there. The table may prove full."""
        if not self.state:
            if self._saved:
                self.state = self.table.restore(self._saved, self.program)
            else:
                self.state = self.table.start(self.program, self.ends)
            self._saved = None
            self.table.holders.add(self)
        return self.state

    def save(self) -> None:
        if self.state:
            self._saved = self.table.save(self.state, self.program)
        self.state, self._trail = 0, []
        # A program this large may be why the table keeps filling up, and is slow to put back.
        if self.table.is_large(self.program):
            self.overran(2, TOO_LARGE)

    def ask(self, question: Callable[[int], Result], if_failed: Result) -> Result:
        """Do some work on the cursor's state."""
        if not self.failure:
            try:
                return self.table.attempt(lambda: question(self.enter()))
            except MatchError as error:
                self.failure = str(error)
        return if_failed

    def _status(self) -> int:
        if self.state:
            return self.table.status(self.state)
        return self.ask(lambda state: self.table.status(state), at.INCOMPLETE)

    def _accept_carefully(self, tokens: Sequence[int]) -> bool:
        before = len(self.tokens)
        for token in tokens:
            if self.is_finished:
                break
            target = self.ask(partial(self._take, token), at.DEAD)
            if target == at.DEAD:
                self.rollback(len(self.tokens) - before)
                return False
            self._move_to(target)
            self.tokens.append(token)
            self.tokens_left -= self._budgeted
        return not self.failure

    def _take(self, token: int, state: int) -> int:
        table, target = self.table, self._after(token, state)
        unmarked = self._budgeted and self.steered_at is None and target != at.DEAD
        if unmarked and table.is_steered(state, self.tokens_left):
            self.steered_at = len(self.tokens)
        return target

    def _after(self, token: int, state: int) -> int:
        if not 0 <= token < len(self.vocabulary.pieces):
            return at.DEAD
        return self.table.advance(state, token)

    def _move_to(self, state: int) -> None:
        if not self.failure:
            self._trail.append(self.state)
            self.state = state
