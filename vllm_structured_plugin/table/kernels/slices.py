"""Slices: big classes of word-like tokens, which a state can be proven to allow all at once.

A program promises nothing about a pattern such as [a-z_]+, and trying its tokens one by one takes
milliseconds. Running the slice's own small automaton alongside the state takes microseconds.
"""

from __future__ import annotations

from string import ascii_letters, ascii_lowercase
from typing import Any

import numpy as np

from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import states
from vllm_structured_plugin.table.kernels.arena import Arena
from vllm_structured_plugin.table.kernels.jit import kernel

LONGEST = 20  # bytes; longer tokens are in no slice
OUTSIDE = 4  # the state of a slice's automaton that rejects
# Each is some ASCII characters, and whether most of Unicode joins them. The largest come first,
# and the last is a part of every other.
_SLICES = (
    (ascii_letters + " ._-(", True),
    (ascii_letters + " ", True),
    (ascii_letters + " ", False),
    (ascii_lowercase + " ", False),
    (ascii_letters + "._-(", True),
    (ascii_letters + "._-(/", False),
    (ascii_letters + "._-", False),
    (ascii_letters + "_", False),
    (ascii_letters, False),
    (ascii_lowercase, False),
)


def automata() -> Any:
    """[slice, state, symbol] -> state. The states between 0 and OUTSIDE are within a character."""
    tables = np.full((len(_SLICES), OUTSIDE + 1, at.AS_MARKUP + 1), OUTSIDE, np.int8)
    for table, (characters, wide) in zip(tables, _SLICES, strict=True):
        table[0, list(characters.encode())] = 0
        if wide:  # less the blocks with white space in them, which \S and the dot leave out
            table[0, 0xC3:0xE0], table[0, 0xE4:0xED], table[0, 0xE0] = 1, 2, 3
            table[1, 0x80:0xC0], table[2, 0x80:0xC0], table[3, 0xA0:0xC0] = 0, 1, 1
    return tables


def members(table: Any, symbols: Any, starts: Any) -> Any:
    """For each token, whether it is in the slice."""
    lengths = np.diff(starts)
    inside = (lengths > 0) & (lengths <= LONGEST)
    tokens = np.flatnonzero(inside)
    state = np.zeros(len(tokens), np.int8)
    for depth in range(LONGEST):
        state = table[state, symbols[starts[tokens] + depth]]
        inside[tokens[state == OUTSIDE]] = False
        unfinished = (state != OUTSIDE) & (lengths[tokens] > depth + 1)
        tokens, state = tokens[unfinished], state[unfinished]
    return inside


@kernel
def largest_allowed(arena: Arena, tables: Any, state: int) -> int:
    """The slice, or -1. `scratch.slice_reach` bounds the distance after any of its tokens."""
    if _allows(arena, tables[len(tables) - 1], state):
        for index in range(len(tables)):
            if _allows(arena, tables[index], state):
                return index
    return -1


@kernel
def _allows(arena: Arena, table: Any, start: int) -> bool:
    pairs = arena.scratch.pairs  # of a state, and the slice's state
    pairs[0] = start << 8
    done, count, furthest = 0, 1, 0
    for _ in range(LONGEST):
        level = count
        while done < level:
            state, inner, latest = int(pairs[done] >> 8), pairs[done] & 255, 0
            done += 1
            for byte in range(32, 256):
                if table[inner, byte] == OUTSIDE:
                    continue
                target = int(arena.pool[state + byte]) or states.learn(arena, state, byte)
                if target == at.DEAD or count == at.MOST_PAIRS:
                    return False
                if latest != target << 8 | table[inner, byte]:
                    furthest = max(furthest, states.distance(arena, target))
                    pairs[count] = latest = target << 8 | table[inner, byte]
                    is_new = True
                    for index in range(count):
                        is_new &= pairs[index] != latest
                    count += is_new
    arena.scratch.slice_reach = furthest
    return True
