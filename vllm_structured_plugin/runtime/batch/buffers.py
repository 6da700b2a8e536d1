"""The arrays that masks are handed over in, where the workers take only whole rows."""

from __future__ import annotations

import weakref

import numpy as np

from vllm_structured_plugin.runtime.batch.mirror import FilledStep
from vllm_structured_plugin.runtime.table.bits import Bitmasks
from vllm_structured_plugin.runtime.table.kernels.records import UNKNOWN

# A bound on memory. A step needs a new buffer only while earlier ones are still being sent.
_MAX_KEPT = 4


class _Buffer:
    """A step's rows. It remembers what each holds, so that the next step writes only changes."""

    def __init__(self, count: int, words: int) -> None:
        self.rows: Bitmasks = np.zeros((count, words), np.int32)
        self._held = np.full(count, UNKNOWN, np.int32)
        self._epoch = 0  # of the mirror that those ids are from
        self._loan: weakref.ref[Bitmasks] | None = None

    @property
    def is_lent(self) -> bool:
        return self._loan is not None and self._loan() is not None

    def lend(self, step: FilledStep) -> Bitmasks:
        if step.epoch != self._epoch:
            self._held.fill(UNKNOWN)
            self._epoch = step.epoch
        step.write_rows(self._held, self.rows)
        # Going through a memoryview makes this array the base of every view that is taken of it.
        loan: Bitmasks = np.asarray(self.rows[: len(step)].data)
        self._loan = weakref.ref(loan)
        return loan


class Buffers:
    """vLLM sends large masks without a copy, so a buffer is reused only when nobody holds it."""

    def __init__(self, count: int, words: int) -> None:
        self._count = count
        self._words = words
        self._kept = [_Buffer(count, words)]
        self._kept[0].rows.fill(0)  # or the first large step would wait for the pages to be mapped

    def rows_of(self, step: FilledStep) -> Bitmasks:
        for buffer in self._kept:
            if len(buffer.rows) >= len(step) and not buffer.is_lent:
                return buffer.lend(step)
        buffer = _Buffer(max(len(step), self._count), self._words)
        self._kept = [*self._kept, buffer][-_MAX_KEPT:]
        return buffer.lend(step)
