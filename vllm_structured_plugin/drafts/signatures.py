"""Lets one state stand in for many that differ only in their registers.

Where keys or a set's items come in any order, each subset that was taken has states of its own.
They are far too many to put on the automaton.
"""

from __future__ import annotations

import operator
from functools import partial, reduce

from vllm_structured_plugin.runtime.table import (
    IS_SET,
    NO_SET,
    SetId,
    StateId,
    Thread,
    Walker,
)
from vllm_structured_plugin.runtime.table.id_cache import IdCache

_MAX_DEPTH = 32  # of the callers that are compared without their registers
_MAX_KEPT = 50_000  # sets: a value with a limit has one for each length
_FUEL_PER_SET = 400
_FUEL_PER_THREAD = 120


class Signatures:
    """It is valid until the table is cleared."""

    def __init__(self, walker: Walker) -> None:
        self._table = walker.table
        self._walker = walker
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._of_set = IdCache(partial(self._sign, depth_left=_MAX_DEPTH), _MAX_KEPT)

    def of(self, state: StateId) -> int:
        """Return a number that states share if their threads are at the same instructions."""
        return self._of_set[self._table.set_of(state)]

    def as_if_first(self, choice: StateId, option: StateId) -> StateId:
        """Return the state that an option would have if no item of its set had been taken."""
        threads = self._threads_of(self._table.set_of(option))
        if not any(map(_is_in_set, threads)):
            return option
        at_choice = filter(_is_in_set, self._threads_of(self._table.set_of(choice)))
        taken = reduce(operator.and_, (thread.register for thread in at_choice), IS_SET - 1)
        return self._table.state_of(
            thread._replace(register=thread.register & ~taken) if _is_in_set(thread) else thread
            for thread in threads
        )

    def _sign(self, set_id: SetId, depth_left: int) -> int:
        if set_id == NO_SET or depth_left == 0:
            return -set_id  # which only this set has
        if set_id not in self._of_set:
            frames = set()
            for thread in self._threads_of(set_id):
                # Below the program lie a request's stop tokens, which are in the registers.
                depth = depth_left - 1 if self._table.opcode(thread) else 0
                frames.add((thread.address, self._sign(thread.callers, depth)))
            number = self._numbers.setdefault(tuple(sorted(frames)), 1 + len(self._numbers))
            self._of_set[set_id] = number
        return self._of_set[set_id]

    def _threads_of(self, set_id: SetId) -> list[Thread]:
        threads = self._table.threads_of(set_id)
        self._walker.spend(_FUEL_PER_SET + _FUEL_PER_THREAD * len(threads))
        return threads


def _is_in_set(thread: Thread) -> bool:
    """Return whether its register has a bit for each item or key that was taken."""
    return thread.register >= IS_SET
