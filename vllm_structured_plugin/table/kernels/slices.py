"""Proves that a state allows every token of a slice. `slice_automata.py` says what slices are.

The proof runs the slice's automaton alongside the state, breadth first, over every text that the
slice could hold. It fails at the first byte that the slice accepts and the state does not.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.table.ids import DEAD, StateId
from vllm_structured_plugin.table.kernels import states
from vllm_structured_plugin.table.kernels.arena import Arena
from vllm_structured_plugin.table.kernels.jit import inlined, kernel
from vllm_structured_plugin.table.kernels.scratch import MOST_PAIRS, Scratch
from vllm_structured_plugin.table.kernels.tokens import (
    FIRST_SLICE,
    LONGEST,
    LONGEST_IN_SLICE,
    NO_PROMISE,
    SLICE_REJECTED,
    SLICE_START,
    Tokens,
)

_NOT_PROVEN = -1
_FIRST_PRINTABLE = 0x20  # no slice has a control character


class Proof(NamedTuple):
    promise: int  # NO_PROMISE if no slice was proven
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
    if _prove(arena, tokens, slice_count - 1, state) != _NOT_PROVEN:
        for index in range(slice_count):
            longest_completion = _prove(arena, tokens, index, state)
            if longest_completion != _NOT_PROVEN:
                return Proof(FIRST_SLICE + index, longest_completion)
    return Proof(NO_PROMISE, 0)


@kernel
def _prove(arena: Arena, tokens: Tokens, slice_index: int, start: StateId) -> int:
    """The greatest distance after any token of the slice, or _NOT_PROVEN."""
    automaton = tokens.slice_automata[slice_index]
    pairs = arena.scratch.slice_pairs
    pairs[0] = _pair(start, SLICE_START)
    count = 1
    done = 0
    longest_completion = 0
    for _ in range(min(LONGEST_IN_SLICE, tokens.promises[NO_PROMISE, LONGEST])):
        level_end = count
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
                if target == DEAD or count == MOST_PAIRS:
                    return _NOT_PROVEN
                pair = _pair(target, slice_target)
                if pair == previous_pair:  # as for most neighbours, which saves the search
                    continue
                previous_pair = pair
                longest_completion = max(longest_completion, states.distance(arena, target))
                if _is_new(arena.scratch, count, pair):
                    pairs[count] = pair
                    count += 1
    return longest_completion


@inlined
def _is_new(scratch: Scratch, count: int, pair: int) -> bool:
    is_new = True
    for index in range(count):  # with no early exit, the loop is vectorized
        is_new &= scratch.slice_pairs[index] != pair
    return is_new
