"""Drops the threads that others make redundant.

Under `([a-z]+ " "?){1,100}`, the text "abc" may be one, two or three repetitions, and each count
is a thread. But a register only ever forbids, so the thread with the lowest count can do all that
the others can: it *covers* them. Keeping that one alone changes no mask, and keeps states small.

The test is cheap rather than complete. A thread that it misses only costs time.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import SetId
from vllm_structured_plugin.runtime.table.kernels import threads
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_COVER_PAIRS, Scratch
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread

# A CLAIM sets this bit too, which tells a register that is a set from one that is a count.
IS_SET = 1 << op.REGISTER_BITS

_MAX_RIVALS = 8  # the latest threads at its address that a thread is compared with
_MEMBERS_PER_FUEL = 4  # comparing a thread is less work than running one
_NO_THREAD = -1
_DROPPED = Address(-1)


@kernel
def prune(arena: Arena, words: NDArray[np.int64], count: int) -> int:
    """Keep those of the first `count` threads that no other covers, and return how many."""
    if count < 2 or not _chain_by_address(arena.scratch, words, count):
        return count
    for index in range(count):
        _compare_with_rivals(arena, words, index)
    kept = 0
    for index in range(count):
        thread = threads.read(words, index)
        if thread.address != _DROPPED:
            threads.write(words, kept, thread)
            kept += 1
    return kept


@inlined
def _chain_by_address(scratch: Scratch, words: NDArray[np.int64], count: int) -> bool:
    """Link each thread to the one before it at the same address. False if there is no such pair."""
    slot_count = 4
    while slot_count < 2 * count:
        slot_count *= 2
    for slot in range(slot_count):
        scratch.rival_slots[slot] = _NO_THREAD
    has_rivals = False
    for index in range(count):
        address = threads.read(words, index).address
        slot = threads.mix(address)
        while True:
            slot = (slot + 1) & (slot_count - 1)
            rival = int(scratch.rival_slots[slot])
            if rival == _NO_THREAD or threads.read(words, rival).address == address:
                break
        scratch.previous_rival[index] = rival
        scratch.rival_slots[slot] = index
        has_rivals |= rival != _NO_THREAD
    return has_rivals


@inlined
def _compare_with_rivals(arena: Arena, words: NDArray[np.int64], index: int) -> None:
    """Drop this thread if an earlier one covers it, and the earlier ones that it covers."""
    previous_rival = arena.scratch.previous_rival
    thread = threads.read(words, index)
    link = index
    compared = 0
    while previous_rival[link] != _NO_THREAD and compared < _MAX_RIVALS:
        rival_index = int(previous_rival[link])
        rival = threads.read(words, rival_index)
        if rival.address == _DROPPED:
            previous_rival[link] = previous_rival[rival_index]
            continue
        if _covers(arena, rival, thread):
            threads.write(words, index, Thread(_DROPPED, thread.callers, 0))
            return
        if _covers(arena, thread, rival):
            threads.write(words, rival_index, Thread(_DROPPED, rival.callers, 0))
        link = rival_index
        compared += 1


@kernel
def _covers(arena: Arena, wide: Thread, narrow: Thread) -> bool:
    """Compare threads at one address. Each caller of the narrow one must be covered too."""
    burn(arena.scratch, 1)
    if not _allows_as_much(wide.register, narrow.register):
        return False
    wide_sets = arena.scratch.covering_sets
    narrow_sets = arena.scratch.covered_sets
    wide_sets[0] = wide.callers
    narrow_sets[0] = narrow.callers
    done = 0
    count = 1
    while done < count:
        wide_set = SetId(wide_sets[done])
        narrow_set = SetId(narrow_sets[done])
        done += 1
        if wide_set == narrow_set:
            continue
        match = _NO_THREAD
        for index in range(threads.size(arena, narrow_set)):
            caller = threads.member(arena, narrow_set, index)
            match = _best_match(arena, wide_set, caller, match + 1)
            if match == _NO_THREAD:
                return False
            callers = threads.member(arena, wide_set, match).callers
            if callers != caller.callers:
                if count == MAX_COVER_PAIRS:
                    return False
                wide_sets[count] = callers
                narrow_sets[count] = caller.callers
                count += 1
    return True


@inlined
def _best_match(arena: Arena, set_id: SetId, narrow: Thread, first: int) -> int:
    """Return the member that is likeliest to cover the thread, if its own callers do.

    The search goes round from `first`, since like sets mostly have their members in like order.
    """
    size = threads.size(arena, set_id)
    best = _NO_THREAD
    highest = -1
    for tried in range(size):
        index = (first + tried) % size
        member = threads.member(arena, set_id, index)
        if member.address == narrow.address and _allows_as_much(member.register, narrow.register):
            if member.callers == narrow.callers:
                burn(arena.scratch, 1 + tried // _MEMBERS_PER_FUEL)
                return index
            # It was kept despite its higher count, so its callers have the lower ones.
            if member.register > highest:
                best = index
                highest = member.register
    burn(arena.scratch, 1 + size // _MEMBERS_PER_FUEL)
    return best


@inlined
def _allows_as_much(register: int, other: int) -> bool:
    if other >= IS_SET:
        return register & other == register
    return register <= other
