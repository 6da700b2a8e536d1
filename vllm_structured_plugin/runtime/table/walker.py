"""Walks the mask table from Python, a byte at a time, and counts the work as fuel."""

from __future__ import annotations

import math

from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.limits import FUEL_PER_MS, TooComplexError
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.views import StateView

_FUEL_PER_STEP = FUEL_PER_MS // 1000  # Python's share of a step takes about 1 µs
_FUEL_PER_VIEW = 200


class Walker:
    """Every search over states goes through one, and adds the cost of its own work with `spend`."""

    def __init__(self, table: Table, fuel_limit: float = math.inf) -> None:
        self.table = table
        self.fuel_spent = 0
        self.fuel_limit = fuel_limit

    def spend(self, fuel: int) -> None:
        """Count work. Raises TooComplexError once the total is over the limit."""
        self.fuel_spent += fuel
        if self.fuel_spent > self.fuel_limit:
            raise TooComplexError

    def step(self, state: StateId, byte: int) -> StateId:
        target = self.table.step(state, byte)
        self.spend(_FUEL_PER_STEP + self.table.fuel_spent)
        return target

    def view(self, state: StateId) -> StateView:
        is_new = state not in self.table.views
        view = self.table.views[state]
        if is_new:
            self.spend(_FUEL_PER_VIEW + self.table.fuel_spent)
        return view

    def path(self, state: StateId, text: bytes) -> list[StateId] | None:
        """Return the state before each byte and after the last, or None for a forbidden text."""
        states = [state]
        for byte in text:
            state = self.step(state, byte)
            if state == DEAD:
                return None
            states.append(state)
        return states

    def targets(self, state: StateId) -> dict[int, StateId]:
        """Return the state after each byte that is allowed."""
        tried = ((byte, self.step(state, byte)) for byte in sorted(self.view(state).readable))
        return {byte: target for byte, target in tried if target != DEAD}
