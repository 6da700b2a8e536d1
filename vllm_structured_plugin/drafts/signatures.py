"""Lets one state stand in for many that differ only in their registers.

Where keys or a set's items come in any order, each subset that was taken has states of its own.
They are far too many to put on the map.
"""

from __future__ import annotations

import operator
from functools import reduce

from vllm_structured_plugin.drafts.first_sets import Outlooks
from vllm_structured_plugin.runtime.table.ids import NO_SET, SetId, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import is_marker
from vllm_structured_plugin.runtime.table.kernels.pruning import IS_SET
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.table import Table

_MAX_DEPTH = 32  # of the callers that are compared without their registers
_MAX_KEPT = 50_000  # sets: a value with a limit has one for each length
_FUEL_PER_SET = 400
_FUEL_PER_THREAD = 120


class Likenesses:
    """Valid until the table is cleared. `outlooks` counts the work."""

    def __init__(self, table: Table, outlooks: Outlooks) -> None:
        self._table = table
        self._outlooks = outlooks
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._of_set: dict[SetId, int] = {}

    def of(self, state: StateId) -> int:
        """A number, which states share if their threads are at the same instructions."""
        if len(self._of_set) >= _MAX_KEPT:
            self._of_set.clear()
        return self._read(self._table.set_of(state), _MAX_DEPTH)

    def as_if_first(self, choice: StateId, option: StateId) -> StateId:
        """The state of one option of a choice, if no item of its set had been taken before."""
        threads = self._threads_of(self._table.set_of(option))
        if not any(map(_is_in_set, threads)):
            return option
        at_choice = filter(_is_in_set, self._threads_of(self._table.set_of(choice)))
        taken = reduce(operator.and_, (thread.register for thread in at_choice), IS_SET - 1)
        return self._table.state_of(
            thread._replace(register=thread.register & ~taken) if _is_in_set(thread) else thread
            for thread in threads
        )

    def _read(self, set_id: SetId, depth_left: int) -> int:
        if set_id == NO_SET or depth_left == 0:
            return -set_id  # which only this set has
        if set_id not in self._of_set:
            frames = {
                # Below a marker lie a request's stop tokens, which are in the registers.
                (address, self._read(callers, 0 if is_marker(address) else depth_left - 1))
                for address, callers, _ in self._threads_of(set_id)
            }
            number = self._numbers.setdefault(tuple(sorted(frames)), 1 + len(self._numbers))
            self._of_set[set_id] = number
        return self._of_set[set_id]

    def _threads_of(self, set_id: SetId) -> list[Thread]:
        threads = self._table.threads_of(set_id)
        self._outlooks.fuel_spent += _FUEL_PER_SET + _FUEL_PER_THREAD * len(threads)
        return threads


def _is_in_set(thread: Thread) -> bool:
    """Whether its register has a bit for each item or key that was taken."""
    return thread.register >= IS_SET
