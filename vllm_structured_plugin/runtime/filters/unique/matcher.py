"""The matcher for a program with sets or maps. A repeat ends the threads that forbid it."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.filters import chain
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.filters.unique.filter import UniquenessFilter
from vllm_structured_plugin.runtime.filters.unique.history import History
from vllm_structured_plugin.runtime.table import DEAD, StateId
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table_matcher import TableMatcher


class UniqueMatcher(TableMatcher):
    __slots__ = ("_history", "uniqueness")

    def __init__(
        self,
        uniqueness: UniquenessFilter,
        program: Program,
        stop_tokens: frozenset[int],
        budget: int | None = None,
    ) -> None:
        super().__init__(uniqueness.walker.table, program, stop_tokens, budget)
        self.uniqueness = uniqueness
        self._start_history()

    def narrow(self, row: Row) -> Narrowing:
        """Filter the rows that the table has filled for this output."""
        config = self._history.config(self.state, self.tokens)
        return self.uniqueness.narrow(config, self.tokens_left, row)

    def fill(self, bitmask: Bitmask) -> None:
        def write() -> None:
            self.table.write_mask(self.state, self.tokens_left, bitmask)
            chain.narrow_one(bitmask, [self.narrow])

        self.attempt(write)

    def save(self) -> None:
        super().save()
        self._history.save()

    def _start_history(self) -> None:
        self._history = History(self.table, self.uniqueness.transitions)
        self.bloom_filter = self._history.bloom_filter

    def _advance_in_scope(self, state: StateId, token: int) -> StateId:
        return self._history.follow(state, token, self.tokens)

    def _advance(self, state: StateId, token: int) -> StateId:
        target = self.table.advance_outside_scopes(state, token)
        if target != DEAD:
            self._history.skip()
            return target
        self._history.invalidate()
        return self._history.follow(state, token, self.tokens)

    def _states_along(self, state: StateId, tokens: Iterator[int]) -> Iterator[StateId]:
        config = None  # from the first token on that is in a scope
        for token in tokens:
            target = DEAD if config else self.table.advance_outside_scopes(state, token)
            if target == DEAD:
                config = config or self._history.config(state, self.tokens)
                config = self.uniqueness.transitions.after_token(config, token)
            state = config[0] if config else target
            yield state

    def _is_steered(self, state: StateId) -> bool:
        if super()._is_steered(state):
            return True
        config = self._history.config(state, self.tokens)
        return self.uniqueness.is_steered(config, self.tokens_left)

    def _undo(self, count: int) -> bool:
        if not super()._undo(count):
            return False
        is_known = self._history.rollback(count, len(self.tokens))
        return is_known or not self.table.is_in_scope(self.table.set_of(self.state))

    def _replay(self) -> None:
        self._start_history()
        super()._replay()
