"""Single tokens in a packed row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bitmask: TypeAlias = NDArray[np.int32]  # a bit for each token: bit `t % 32` of word `t // 32`
Bitmasks: TypeAlias = NDArray[np.int32]  # two-dimensional

ALL_ALLOWED = -1  # as a word of a row: every bit is set


def allows(bitmask: Bitmask, token: int) -> bool:
    """Python calls this in every step, so it calls no other function."""
    return 0 <= token < 32 * len(bitmask) and bool(int(bitmask[token >> 5]) >> (token & 31) & 1)


def word_of(token: int) -> int:
    return token >> 5


def bit_of(token: int) -> np.int32:
    """Return the token's bit within its word."""
    return np.int32(np.int32(1) << np.int32(token & 31))


# Kernels call these too, so they must stay within what numba can compile.
KERNEL_FUNCTIONS = (allows, word_of, bit_of)


def set_bit(bitmask: Bitmask, token: int, allowed: bool) -> None:
    if 0 <= token < 32 * len(bitmask) and allows(bitmask, token) != allowed:
        bitmask[word_of(token)] ^= bit_of(token)


def allow_only(bitmask: Bitmask, tokens: Iterable[int]) -> None:
    bitmask.fill(0)
    for token in tokens:
        set_bit(bitmask, token, True)


def pack(allowed: NDArray[np.bool_], words: int) -> Bitmask:
    """Pack a boolean for each token into a bitmask."""
    padded = np.zeros(32 * words, np.bool_)
    padded[: len(allowed)] = allowed
    return np.packbits(padded, bitorder="little").view(np.int32)


def allowed_tokens(bitmask: Bitmask) -> list[int]:
    tokens: list[int] = np.flatnonzero(
        np.unpackbits(bitmask.view(np.uint8), bitorder="little")
    ).tolist()
    return tokens
