"""Slices: big classes of word-like tokens, which a state can be proven to allow all at once.

A slice is the tokens that consist only of certain characters, such as letters. A program
has no shortcut for a pattern such as [a-z_]+, and trying its tokens one by one takes milliseconds.
Running the slice's own small automaton alongside the state (`kernels/slices.py`) takes
microseconds, and then only the tokens outside the slice are tried.
"""

from __future__ import annotations

from string import ascii_letters, ascii_lowercase
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    MAX_SLICE_LENGTH,
    SLICE_REJECTED,
    SLICE_START,
)

_ByteRanges: TypeAlias = tuple[tuple[int, int], ...]  # for each byte of a character, its range


class _Slice(NamedTuple):
    ascii: str  # no control characters
    wide: tuple[_ByteRanges, ...] = ()  # the characters beyond ASCII that join them, in UTF-8
    # Tokenizers put a space only at the start of a word, and patterns often allow no second one.
    may_start_with_space: bool = False


_ANY = (0x80, 0xBF)  # as a later byte of a character
# Up to U+CFFF, less the blocks with white space in them, which \S and the dot omit.
_MAX_CHARACTERS = (
    ((0xC3, 0xDF), _ANY),
    ((0xE0, 0xE0), (0xA0, 0xBF), _ANY),
    ((0xE4, 0xEC), _ANY, _ANY),
)
# Those letters of the commonest scripts that are simple to spell. \w matches them all.
_LETTERS = (
    ((0xC3, 0xC3), (0x98, 0xB6)),  # Latin
    ((0xC3, 0xC3), (0xB8, 0xBF)),
    ((0xC4, 0xC9), _ANY),
    ((0xCE, 0xCE), (0xA3, 0xBF)),  # Greek
    ((0xCF, 0xCF), (0x80, 0xB5)),
    ((0xD0, 0xD1), _ANY),  # Cyrillic
    ((0xD5, 0xD5), (0xA0, 0xBF)),  # Armenian
    ((0xD6, 0xD6), (0x80, 0x88)),
    ((0xD7, 0xD7), (0x90, 0xAA)),  # Hebrew
    ((0xD8, 0xD8), (0xA0, 0xBF)),  # Arabic
    ((0xD9, 0xD9), (0x80, 0x8A)),
    ((0xDA, 0xDA), _ANY),
    ((0xDB, 0xDB), (0x80, 0x93)),
    ((0xE5, 0xE9), _ANY, _ANY),  # Chinese
    ((0xEB, 0xEC), _ANY, _ANY),  # Korean
)

# The first that is proven is used, so the largest come first. The last is a part of every other.
_SLICES = (
    _Slice(ascii_letters + "._-(", _MAX_CHARACTERS, may_start_with_space=True),
    _Slice(ascii_letters, _MAX_CHARACTERS, may_start_with_space=True),
    _Slice(ascii_letters, _LETTERS, may_start_with_space=True),
    _Slice(ascii_letters, may_start_with_space=True),
    _Slice(ascii_lowercase, may_start_with_space=True),
    _Slice(ascii_letters + "._-(", _MAX_CHARACTERS),
    _Slice(ascii_letters + "._-(/"),
    _Slice(ascii_letters + "._-"),
    _Slice(ascii_letters + "_", _LETTERS),
    _Slice(ascii_letters + "_"),
    _Slice(ascii_letters),
    _Slice(ascii_lowercase),
)

_BETWEEN_CHARACTERS = 2  # the state after SLICE_REJECTED and SLICE_START
_MAX_STATES = 24


def build() -> NDArray[np.int8]:
    """[slice, state, symbol] -> state."""
    automata = np.full((len(_SLICES), _MAX_STATES, AS_MARKUP + 1), SLICE_REJECTED, np.int8)
    for automaton, definition in zip(automata, _SLICES, strict=True):
        singles = [((byte, byte),) for byte in definition.ascii.encode()]
        _write(automaton, [*singles, *definition.wide])
        automaton[SLICE_START] = automaton[_BETWEEN_CHARACTERS]
        if definition.may_start_with_space:
            automaton[SLICE_START, ord(" ")] = _BETWEEN_CHARACTERS
    return automata


def _write(automaton: NDArray[np.int8], characters: list[_ByteRanges]) -> None:
    """Within a character, a state stands for the ways in which that may go on."""
    states = {frozenset[_ByteRanges]({()}): _BETWEEN_CHARACTERS}
    pending = [(_BETWEEN_CHARACTERS, frozenset(characters))]
    for state, spellings in pending:  # grows as states are found
        for byte in range(256):
            rests = frozenset(each[1:] for each in spellings if each[0][0] <= byte <= each[0][1])
            if not rests:
                continue
            if rests not in states:
                states[rests] = _BETWEEN_CHARACTERS + len(states)
                pending.append((states[rests], rests))
            automaton[state, byte] = states[rests]


def members(
    automaton: NDArray[np.int8], symbols: NDArray[np.int16], starts: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """Return whether each token is in the slice. It may stop within a character."""
    lengths = np.diff(starts)
    is_member = (lengths > 0) & (lengths <= MAX_SLICE_LENGTH)
    tokens = np.flatnonzero(is_member)
    states = np.full(len(tokens), SLICE_START, np.int8)
    for depth in range(MAX_SLICE_LENGTH):
        states = automaton[states, symbols[starts[tokens] + depth]]
        is_member[tokens[states == SLICE_REJECTED]] = False
        goes_on = (states != SLICE_REJECTED) & (lengths[tokens] > depth + 1)
        tokens = tokens[goes_on]
        states = states[goes_on]
    return is_member
