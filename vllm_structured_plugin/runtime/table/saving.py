"""A state that outlives the table's contents, so that its request can go on after a clear.

A state may reach a million threads through its callers, so no loop over them is Python's.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.table.kernels import threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.scratch import THREAD_WORDS
from vllm_structured_plugin.runtime.table.loader import Loader

Integers: TypeAlias = NDArray[np.int64]


class SavedState(NamedTuple):
    """Its sets are numbered from 1, each after those that it returns to. The last is its own."""

    sizes: Integers  # of each set
    programs: list[Program | None]  # that its threads are in; None stands for the markers
    # For each thread, set after set:
    program_indices: Integers
    offsets: Integers  # in that program
    callers: Integers  # the number of a set, or 0
    registers: Integers

    def words(self, loader: Loader) -> Integers:
        """Load the programs, and return the threads as the table stores them, with `callers`."""
        origins = np.array([loader.origin_of(program) for program in self.programs], np.int64)
        words = np.empty(THREAD_WORDS * len(self.offsets), np.int64)
        addresses = origins[self.program_indices] + self.offsets
        words[::THREAD_WORDS] = addresses << threads.CALLERS_BITS | self.callers
        words[1::THREAD_WORDS] = self.registers
        return words


def save(wide: Integers, loader: Loader, set_ids: Integers) -> SavedState:
    """`set_ids` are all the sets that the state can reach, in any order."""
    set_ids = np.sort(set_ids)
    sizes = wide[set_ids + at.SIZE]
    threads_before = np.cumsum(sizes) - sizes
    in_own_set = np.arange(sizes.sum()) - np.repeat(threads_before, sizes)
    starts = np.repeat(set_ids, sizes) + at.THREADS + THREAD_WORDS * in_own_set
    addresses, caller_ids = np.divmod(wide[starts], 1 << threads.CALLERS_BITS)
    origins, program_indices = np.unique(loader.origins_at(addresses), return_inverse=True)
    return SavedState(
        sizes,
        programs=[loader.program_at(origin) for origin in origins.tolist()],
        program_indices=program_indices,
        offsets=addresses - origins[program_indices],
        callers=np.searchsorted(set_ids, np.asarray(caller_ids), side="right"),
        registers=wide[starts + 1],
    )
