"""Threads, and the sets that they are stored in.

A stored thread is two 64-bit words: its frame, and its register. The frame packs the thread's
address in the pool with the set of its callers, the threads that it becomes when it returns.
Those have callers of their own, so all call stacks form one graph and share their common parts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import NO_SET, NO_STATE, SetId
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, allocate_wide
from vllm_structured_plugin.runtime.table.kernels.data.scratch import THREAD_WORDS
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.limits import TableFullError

CALLERS_BITS = 32  # the low ones of a frame
FAR = 2**30  # a distance or a number of tokens that stands for "never", and fits in the pool
_GOLDEN_RATIO = 0x9E3779B1  # the prime next to 2**32 / 1.618..., as in Knuth's multiplicative hash

_NEAR_SLOTS = 256
_FIRST_FAR_TRY = 3

# The register of a count that no token can bring to its limit. It stays so, which spares states.
FORGOTTEN = -1


class Thread(NamedTuple):
    address: Address
    callers: SetId
    register: int


@inlined
def frame(address: Address, callers: SetId) -> int:
    return address << CALLERS_BITS | callers


@inlined
def address_of(packed_frame: int) -> Address:
    return Address(packed_frame >> CALLERS_BITS)


@inlined
def callers_of(packed_frame: int) -> SetId:
    return SetId(packed_frame & ((1 << CALLERS_BITS) - 1))


@inlined
def read(words: NDArray[np.int64], index: int) -> Thread:
    """Read from an array of threads."""
    packed_frame = int(words[THREAD_WORDS * index])
    register = int(words[THREAD_WORDS * index + 1])
    return Thread(address_of(packed_frame), callers_of(packed_frame), register)


@inlined
def write(words: NDArray[np.int64], index: int, thread: Thread) -> None:
    words[THREAD_WORDS * index] = frame(thread.address, thread.callers)
    words[THREAD_WORDS * index + 1] = thread.register


@inlined
def size(arena: Arena, set_id: SetId) -> int:
    return int(arena.wide[set_id + at.SIZE])


@inlined
def member(arena: Arena, set_id: SetId, index: int) -> Thread:
    start = set_id + at.THREADS + THREAD_WORDS * index
    packed_frame = int(arena.wide[start])
    return Thread(address_of(packed_frame), callers_of(packed_frame), int(arena.wide[start + 1]))


@inlined
def is_at_shortcut(arena: Arena, thread: Thread) -> bool:
    return bool(arena.pool[thread.address + op.OP] == op.SHORTCUT)


@inlined
def distance(arena: Arena, thread: Thread) -> int:
    """Return the fewest bytes that take this thread to the end of the output."""
    to_return = int(arena.pool[thread.address + op.DISTANCE])
    after_return = int(arena.wide[thread.callers + at.DISTANCE])
    return min(to_return + after_return, FAR)


@inlined
def _within(arena: Arena, thread: Thread) -> int:
    within = int(arena.wide[thread.callers + at.WITHIN])
    opcode = arena.pool[thread.address + op.OP]
    if opcode == op.END_SCOPE:
        within |= at.IN_SCOPE
    elif opcode == op.END_LOOSE_SCOPE:
        within |= at.IN_LOOSE_SCOPE
    elif op.bounds_an_entry(opcode):
        within |= at.IN_ENTRY
    return within


@inlined
def waits_to_expand(arena: Arena, thread: Thread) -> bool:
    """Return whether the thread is at an instruction that a state shows, but is no read."""
    opcode = arena.pool[thread.address + op.OP]
    is_at_bound = op.bounds_an_entry(opcode) or op.bounds_a_loose_entry(opcode)
    return bool(opcode == op.SHORTCUT or is_at_bound)


@inlined
def mix(value: int) -> int:
    """Do one round of the hash of a thread or a set."""
    folded = (value ^ (value >> 31)) & 0x7FFFFFFF
    return (folded * _GOLDEN_RATIO) >> 16


@kernel
def intern(arena: Arena, words: NDArray[np.int64], count: int) -> SetId:
    """Return the id of the first `count` threads. In another order, they are another set."""
    hashed = 0
    youngest = 0  # the latest place in the pool that a thread refers to
    for index in range(count):
        thread = read(words, index)
        hashed = mix(mix(hashed + frame(thread.address, thread.callers)) + thread.register)
        youngest = max(youngest, thread.address, 2 * thread.callers)
    # The first slots to try lie in the order of the pool. Those for a new schema's sets are then
    # close together, and in the CPU's cache, where any other slot costs a miss.
    slot = youngest // at.WORDS_PER_SLOT + hashed % _NEAR_SLOTS
    tries = 0
    while True:
        tries += 1
        slot = (hashed if tries == _FIRST_FAR_TRY else slot + 1) & (len(arena.slots) - 1)
        set_id = SetId(arena.slots[slot])
        if set_id == NO_SET:
            break
        if _equals(arena, set_id, words, count):
            return set_id
    if 2 * arena.scratch.set_count > len(arena.slots):
        raise TableFullError
    set_id = append(arena, words, count)
    arena.scratch.set_count += 1
    arena.slots[slot] = set_id
    return set_id


@inlined
def _equals(arena: Arena, set_id: SetId, words: NDArray[np.int64], count: int) -> bool:
    if size(arena, set_id) != count:
        return False
    for index in range(THREAD_WORDS * count):
        if arena.wide[set_id + at.THREADS + index] != words[index]:
            return False
    return True


@inlined
def append(arena: Arena, words: NDArray[np.int64], count: int) -> SetId:
    """Store a new set. If an equal one is there that is no error, but they share nothing."""
    sets = arena.wide
    set_id = SetId(allocate_wide(arena, at.THREADS + THREAD_WORDS * count))
    for index in range(THREAD_WORDS * count):
        sets[set_id + at.THREADS + index] = words[index]
    nearest = FAR
    within = 0
    stop_tokens = set_id  # if its threads have no callers, it is the set of stop tokens itself
    for index in range(count):
        thread = read(words, index)
        assert thread.callers < set_id, "a thread returns to a set that is not in the table"
        nearest = min(nearest, distance(arena, thread))
        within |= _within(arena, thread)
        if index == 0 and thread.callers != NO_SET:  # all its threads have the same stop tokens
            stop_tokens = SetId(sets[thread.callers + at.STOP_TOKENS])
    sets[set_id + at.SIZE] = count
    sets[set_id + at.STATE] = NO_STATE
    sets[set_id + at.DISTANCE] = nearest
    sets[set_id + at.REACHED_IN] = 0
    sets[set_id + at.STOP_TOKENS] = stop_tokens
    sets[set_id + at.WITHIN] = within
    return set_id


@kernel
def reachable(arena: Arena, top: SetId, found: NDArray[np.int64]) -> int:
    """List a set and all that it returns to, and return how many. It stops once `found` is full."""
    arena.scratch.reach_number += 1
    found[0] = top
    done = 0
    count = 1
    while done < count:
        set_id = SetId(found[done])
        done += 1
        for index in range(size(arena, set_id)):
            callers = member(arena, set_id, index).callers
            if callers != NO_SET and not was_reached(arena, callers) and count < len(found):
                arena.wide[callers + at.REACHED_IN] = arena.scratch.reach_number
                found[count] = callers
                count += 1
    return count


@inlined
def was_reached(arena: Arena, callers: SetId) -> bool:
    """Return whether the latest call of `reachable` came to this set of callers."""
    return bool(arena.wide[callers + at.REACHED_IN] == arena.scratch.reach_number)
