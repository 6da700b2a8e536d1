"""The arrays that masks are handed over in."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_structured_plugin.decoding.cursor import ALL_ALLOWED, PADDING
from vllm_structured_plugin.table.bits import Row, Rows, allows
from vllm_structured_plugin.table.ids import NO_MASK

# A bound on memory. A step needs a new buffer only while earlier ones are still being sent.
_MOST_KEPT = 4


class Buffer:
    """A step's rows. It remembers what each holds, so that the next fill writes only changes."""

    def __init__(self, count: int, words: int) -> None:
        self.rows: Rows = np.zeros((count, words), np.int32)
        self.held = np.full(count, NO_MASK, np.int32)  # the MaskId of each row
        self._generation = 0  # of the table that those ids are from
        self._loan: weakref.ref[Rows] | None = None

    @property
    def is_lent(self) -> bool:
        return self._loan is not None and self._loan() is not None

    def keep_up_with(self, generation: int) -> None:
        """A clear of the table makes the ids in `held` meaningless."""
        if generation != self._generation:
            self.held.fill(NO_MASK)
            self._generation = generation

    def lend(self, count: int) -> Rows:
        # Going through a memoryview makes this array the base of every view that is taken of it.
        loan: Rows = np.asarray(self.rows[:count].data)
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


class RequestRows:
    """One request's rows in a buffer. The row at position n is for the token after n drafts."""

    def __init__(self, buffer: Buffer, index: int, stride: int, drafts: Sequence[int]) -> None:
        own = slice(index * stride, (index + 1) * stride)
        self.drafts = drafts
        self._rows = buffer.rows[own]
        self._held = buffer.held[own]

    def walk(self) -> Iterator[tuple[int, int]]:
        """Each position that sampling can reach, with the draft that its row judges.

        The caller may edit the row first. The walk ends at one that forbids its draft.
        """
        drafts = (*self.drafts, PADDING)[: len(self._rows)]
        for position, draft in enumerate(drafts):
            yield position, draft
            if not allows(self._rows[position], draft):
                return

    def read(self, position: int) -> Row:
        row: Row = self._rows[position]
        return row

    def edit(self, position: int) -> Row:
        """A row, for a change that the table does not know of."""
        self._held[position] = NO_MASK
        return self.read(position)

    def allow_all_from(self, position: int) -> None:
        self._held[position:] = NO_MASK
        self._rows[position:] = ALL_ALLOWED
