"""Proves that a state allows every token of a slice. `slice_automata.py` says what slices are.

The proof runs the slice's automaton alongside the state, breadth first, over every text that the
slice could hold. It fails if the state does not accept a byte that the slice does, unless it
accepts none at that depth, as at the end of `[a-z]{8}`. Then the shorter tokens are all allowed,
and the longer ones all forbidden.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_SET, NO_STATE, StateId
from vllm_structured_plugin.runtime.table.kernels import states, threads
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_PAIRS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    FIRST_SLICE,
    LONGEST,
    NO_PROMISE,
    SLICE_REJECTED,
    SLICE_START,
    Tokens,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread

_FIRST_PRINTABLE = 0x20  # no slice has a control character
_FIRST_LETTER, _LAST_LETTER = b"az"


class Proof(NamedTuple):
    promise: int  # NO_PROMISE if no slice was proven
    longest_token: int  # in bytes; the slice's longer tokens are forbidden
    longest_completion: int  # no token of the slice leads to a greater distance


# A pair packs a state with the state that the slice's automaton is in after the same bytes.
@inlined
def _pair(state: StateId, slice_state: int) -> int:
    return state << 8 | slice_state


@inlined
def _state_in(pair: int) -> StateId:
    return StateId(pair >> 8)


@inlined
def _slice_state_in(pair: int) -> int:
    return pair & 0xFF


@kernel
def largest_allowed(arena: Arena, tokens: Tokens, state: StateId) -> Proof:
    slice_count = len(tokens.slice_automata)
    # The last slice is a part of every other, so most states are done after this one proof.
    if _prove(arena, tokens, slice_count - 1, state).promise != NO_PROMISE:
        for index in range(slice_count):
            proof = _prove(arena, tokens, index, state)
            if proof.promise != NO_PROMISE:
                return proof
    return Proof(NO_PROMISE, 0, 0)


@kernel
def _prove(arena: Arena, tokens: Tokens, slice_index: int, start: StateId) -> Proof:
    promise = FIRST_SLICE + slice_index
    automaton = tokens.slice_automata[slice_index]
    pairs = arena.scratch.slice_pairs
    pairs[0] = _pair(start, SLICE_START)
    count = 1
    done = 0
    longest_completion = 0
    has_merged = False  # whether a pair stands for texts of several lengths
    depth = 0
    while depth < tokens.promises[promise, LONGEST]:
        level_end = count
        has_live = False
        has_dead = False
        while done < level_end:
            state = _state_in(int(pairs[done]))
            slice_state = _slice_state_in(int(pairs[done]))
            done += 1
            if states.onward_of(arena, state) != NO_STATE:
                completion = _within_a_name(arena, automaton[slice_state], slice_state, state)
                if completion >= 0:
                    longest_completion = max(longest_completion, completion)
                    has_live = has_merged = True
                    if has_dead:
                        return Proof(NO_PROMISE, 0, 0)
                    continue
            class_map = states.class_map_of(arena, state)
            previous_pair = 0
            for byte in range(_FIRST_PRINTABLE, 256):
                slice_target = int(automaton[slice_state, byte])
                if slice_target == SLICE_REJECTED:
                    continue
                target = states.step_by(arena, state, class_map, byte)
                has_dead |= target == DEAD
                has_live |= target != DEAD
                if (has_dead and (has_live or has_merged or depth == 0)) or count == MAX_PAIRS:
                    return Proof(NO_PROMISE, 0, 0)
                pair = _pair(target, slice_target)
                # As for most neighbours, which saves the search.
                if target == DEAD or pair == previous_pair:
                    continue
                previous_pair = pair
                longest_completion = max(longest_completion, states.distance(arena, target))
                if _is_among(pairs[:level_end], pair):
                    has_merged = True
                elif not _is_among(pairs[level_end:count], pair):
                    pairs[count] = pair
                    count += 1
        if has_dead:
            break
        depth += 1
    return Proof(promise, depth, longest_completion)


@kernel
def _within_a_name(arena: Arena, moves: NDArray[np.int8], slice_state: int, state: StateId) -> int:
    """Look for one thread that loops on all of the slice, as in a name beside many keywords.

    Return the greatest distance after a step of that thread, or -1 if there is none.
    """
    set_id = states.set_of(arena, state)
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        if _reads_letters(arena, thread.address):
            threads.write(arena.scratch.new_set, 0, thread)
            alone = states.state_of(arena, threads.intern(arena, arena.scratch.new_set, 1))
            longest = 0
            for byte in range(_FIRST_PRINTABLE, 256):
                if moves[byte] != SLICE_REJECTED and longest >= 0:
                    target = states.step(arena, alone, byte)
                    loops = moves[byte] == slice_state and _has_thread(arena, target, thread)
                    longest = max(longest, states.distance(arena, target)) if loops else -1
            if longest >= 0:
                return longest
    return -1


@inlined
def _reads_letters(arena: Arena, address: Address) -> bool:
    pool = arena.pool
    if not op.reads_a_byte(pool[address + op.OP]):
        return False
    while address != op.NO_ADDRESS:
        if pool[address + op.A] <= _FIRST_LETTER and pool[address + op.B] >= _LAST_LETTER:
            return True
        address = op.next_range(pool, address)
    return False


@inlined
def _has_thread(arena: Arena, state: StateId, thread: Thread) -> bool:
    set_id = NO_SET if state == DEAD else states.set_of(arena, state)
    for index in range(threads.size(arena, set_id)):
        if threads.member(arena, set_id, index) == thread:
            return True
    return False


@inlined
def _is_among(pairs: NDArray[np.int64], pair: int) -> bool:
    is_found = False
    for index in range(len(pairs)):  # with no early exit, the loop is vectorized
        is_found |= pairs[index] == pair
    return is_found
