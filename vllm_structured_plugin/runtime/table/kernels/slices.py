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

from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import states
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

_FIRST_PRINTABLE = 0x20  # no slice has a control character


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


@inlined
def _is_among(pairs: NDArray[np.int64], pair: int) -> bool:
    is_found = False
    for index in range(len(pairs)):  # with no early exit, the loop is vectorized
        is_found |= pairs[index] == pair
    return is_found
