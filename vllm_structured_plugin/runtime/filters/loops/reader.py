"""Walks the mask table a byte at a time, and counts the work."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import INCOMPLETE, TooComplexError
from vllm_structured_plugin.runtime.table.table import Table

_FUEL_PER_STEP = 60  # Python's share of one takes about 1 µs
_FIRST_PRINTABLE = 0x20


class Moves(NamedTuple):
    """What a state can read."""

    targets: dict[int, StateId]  # by byte
    syntax: set[int]  # the bytes that some thread takes for JSON's syntax
    values: set[int]  # and for data that the model chooses


class Reader:
    """It holds ids, so it must not outlast a clear. The program needs its distances."""

    def __init__(self, table: Table) -> None:
        self.fuel_spent = 0
        self._table = table
        self._moves: dict[StateId, Moves] = {}

    def step(self, state: StateId, byte: int) -> StateId:
        table = self._table
        target = table.step(state, byte)
        self.fuel_spent += _FUEL_PER_STEP + table.fuel_spent
        if self.fuel_spent > table.fuel:
            raise TooComplexError
        return target

    def path(self, state: StateId, text: bytes) -> list[StateId] | None:
        """The state before each byte, and after the last. None if the text is not allowed."""
        states = [state]
        for byte in text:
            state = self.step(state, byte)
            if state == DEAD:
                return None
            states.append(state)
        return states

    def is_complete(self, state: StateId) -> bool:
        return self._table.status(state) != INCOMPLETE

    def moves(self, state: StateId) -> Moves:
        if state not in self._moves:
            self._moves[state] = self._find_moves(state)
        return self._moves[state]

    def nearest(self, state: StateId) -> int:
        """The next byte of an incomplete state's shortest completion."""
        targets = self.moves(state).targets

        def rank(byte: int) -> tuple[int, bool, int]:
            return self._table.distance(targets[byte]), byte < _FIRST_PRINTABLE, byte

        return min(targets, key=rank)

    def _find_moves(self, state: StateId) -> Moves:
        moves = Moves({}, set(), set())
        readable: set[int] = set()
        for _, role, low, high in self._table.byte_ranges(state):
            span = range(low, high + 1)
            readable.update(span)
            if role == op.SYNTAX:
                moves.syntax.update(span)
            elif role == op.VALUE:
                moves.values.update(span)
        for byte in readable:
            target = self.step(state, byte)
            if target != DEAD:
                moves.targets[byte] = target
        return moves
