"""Slices: big classes of word-like tokens, which a state can be proven to allow all at once.

A slice is the tokens that consist only of certain characters, such as letters and spaces. A program
has no shortcut for a pattern such as [a-z_]+, and trying its tokens one by one takes milliseconds.
Running the slice's own small automaton alongside the state (`kernels/slices.py`) takes
microseconds, and then only the tokens outside the slice are tried.
"""

from __future__ import annotations

from string import ascii_letters, ascii_lowercase
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.table.kernels.arena import AS_MARKUP
from vllm_structured_plugin.table.kernels.tokens import (
    LONGEST_IN_SLICE,
    SLICE_REJECTED,
    SLICE_START,
)


class _Slice(NamedTuple):
    ascii: str  # no control characters
    with_unicode: bool  # whether most characters beyond ASCII join them


# The first that is proven is used, so the largest come first. The last is a part of every other.
_SLICES = (
    _Slice(ascii_letters + " ._-(", with_unicode=True),
    _Slice(ascii_letters + " ", with_unicode=True),
    _Slice(ascii_letters + " ", with_unicode=False),
    _Slice(ascii_lowercase + " ", with_unicode=False),
    _Slice(ascii_letters + "._-(", with_unicode=True),
    _Slice(ascii_letters + "._-(/", with_unicode=False),
    _Slice(ascii_letters + "._-", with_unicode=False),
    _Slice(ascii_letters + "_", with_unicode=False),
    _Slice(ascii_letters, with_unicode=False),
    _Slice(ascii_lowercase, with_unicode=False),
)

# The states within a character of UTF-8.
_ONE_BYTE_DUE = 1
_TWO_BYTES_DUE = 2
_AFTER_E0 = 3  # two bytes are due, and the first is at least 0xA0


def build() -> NDArray[np.int8]:
    """[slice, state, symbol] -> state."""
    shape = (len(_SLICES), SLICE_REJECTED + 1, AS_MARKUP + 1)
    automata = np.full(shape, SLICE_REJECTED, np.int8)
    for automaton, definition in zip(automata, _SLICES, strict=True):
        automaton[SLICE_START, list(definition.ascii.encode())] = SLICE_START
        if definition.with_unicode:
            # Up to U+CFFF, less the blocks with white space in them, which \S and the dot omit.
            automaton[SLICE_START, 0xC3:0xE0] = _ONE_BYTE_DUE
            automaton[SLICE_START, 0xE0] = _AFTER_E0
            automaton[SLICE_START, 0xE4:0xED] = _TWO_BYTES_DUE
            automaton[_AFTER_E0, 0xA0:0xC0] = _ONE_BYTE_DUE
            automaton[_TWO_BYTES_DUE, 0x80:0xC0] = _ONE_BYTE_DUE
            automaton[_ONE_BYTE_DUE, 0x80:0xC0] = SLICE_START
    return automata


def members(
    automaton: NDArray[np.int8], symbols: NDArray[np.int16], starts: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """For each token, whether it is in the slice. It may stop within a character."""
    lengths = np.diff(starts)
    is_member = (lengths > 0) & (lengths <= LONGEST_IN_SLICE)
    tokens = np.flatnonzero(is_member)
    states = np.full(len(tokens), SLICE_START, np.int8)
    for depth in range(LONGEST_IN_SLICE):
        states = automaton[states, symbols[starts[tokens] + depth]]
        is_member[tokens[states == SLICE_REJECTED]] = False
        goes_on = (states != SLICE_REJECTED) & (lengths[tokens] > depth + 1)
        tokens = tokens[goes_on]
        states = states[goes_on]
    return is_member
