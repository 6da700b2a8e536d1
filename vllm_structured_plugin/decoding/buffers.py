"""The arrays that masks are handed over in."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_KEPT = 4


class Buffer:
    def __init__(self, count: int, words: int) -> None:
        self.rows = np.zeros((count, words), np.int32)
        self.held = np.zeros(count, np.int32)  # the table's mask that each row holds, or 0
        self.generation = 0  # of the table, when `held` was written
        self._loan: Callable[[], Any] = lambda: None

    @property
    def is_lent(self) -> bool:
        return self._loan() is not None

    def edit(self, index: int) -> Any:
        """A row, for a change that the table does not know of."""
        self.held[index] = 0
        return self.rows[index]

    def lend(self, count: int) -> Any:
        # Going through a memoryview makes this array the base of every view that is taken of it.
        loan = np.asarray(self.rows[:count].data)
        self._loan = weakref.ref(loan)
        return loan


class Buffers:
    """vLLM sends large masks without a copy, so a buffer is reused only when nobody holds it."""

    def __init__(self, count: int, words: int) -> None:
        self._count = count
        self._words = words
        self._kept: list[Buffer] = []

    def take(self, count: int) -> Buffer:
        for buffer in self._kept:
            if len(buffer.rows) >= count and not buffer.is_lent:
                return buffer
        buffer = Buffer(max(count, self._count), self._words)
        self._kept = [*self._kept, buffer][-_MOST_KEPT:]
        return buffer
