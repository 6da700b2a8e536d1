"""The engine core's copy of the workers' table of masks, and the step that is being put together.

The core alone decides what that table holds, so the workers need acknowledge nothing.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vllm_structured_plugin.device.records import FIRST_ADDRESS, UNMASKED, max_new_words
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.table import StateId, Table, bits
from vllm_structured_plugin.runtime.table.bits import Bitmask, Bitmasks
from vllm_structured_plugin.runtime.table.kernels import outbox as box
from vllm_structured_plugin.runtime.table.kernels import records
from vllm_structured_plugin.runtime.table.kernels.outbox import OWN_ROW, Outbox
from vllm_structured_plugin.runtime.table.kernels.support.jit import compiled

# It is cleared between steps, and early, since a mask that does not fit travels as a whole row.
_FULL_SHARE = 7 / 8

_epochs = itertools.count(1)


@dataclass(eq=False)
class FilledStep(MaskStep):
    """A step that has not left the core's process. `np.asarray` gives its whole rows."""

    table: NDArray[np.int32]
    epoch: int

    def write_rows(self, held: NDArray[np.int32], out: Bitmasks) -> None:
        """Expand the ids to bitmasks. `held` is as in `records.expand`."""
        records.expand(self.table, self.ids, self.own_rows, held, out)

    def __len__(self) -> int:
        return len(self.ids)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Bitmasks:
        rows = np.empty((len(self), self.own_rows.shape[1]), np.int32)
        self.write_rows(np.full(len(self), records.UNKNOWN, np.int32), rows)
        return rows

    def __reduce__(self) -> tuple[type[MaskStep], tuple[object, ...]]:
        return MaskStep, (self.number, self.start, self.new_words, self.own_rows, self.ids)


class Mirror:
    """Call `begin_step`, have the rows filled and edited, and then call `end_step`."""

    def __init__(self, table: Table, size_bytes: int, max_rows: int) -> None:
        self.clears = 0  # because it was full
        self._table = table
        self._row_words = table.vocabulary.words
        # Unlike `zeros`, `full` touches the pages, so no step waits for the system to map them.
        self.outbox = Outbox(
            words=np.full(size_bytes // 4, 0, np.int32),
            marks=np.zeros(box.ROW_ADDRESSES + table.row_count, np.int64),
            ids=np.full(max_rows, UNMASKED, np.int32),
            own_rows=np.zeros((max_rows, self._row_words), np.int32),
        )
        self._no_words = np.zeros(0, np.int32)
        self._no_rows = np.zeros((0, self._row_words), np.int32)
        self._spare_row = np.zeros((1, self._row_words), np.int32)
        self._held = np.zeros(1, np.int32)
        self._marks = self.outbox.marks.data  # Python indexes this view faster than the array
        self._lent_words = self.outbox.words[:]  # the view that this epoch's steps hold
        self._step_numbers = itertools.count()
        self._start = FIRST_ADDRESS
        self._row_count = 0

        words, _, ids, own_rows = self.outbox
        self._mask_allows = compiled(records.mask_allows, words, UNMASKED, 0, 0)
        self._expand = compiled(records.expand, words, ids, own_rows, ids, own_rows)
        self.clear()

    def clear(self) -> None:
        """Make the next step assume nothing of what the workers have."""
        lent = weakref.ref(self._lent_words)
        del self._lent_words
        if lent() is not None:  # a step is still held, and must go on giving its rows
            self.outbox = self.outbox._replace(words=np.zeros_like(self.outbox.words))
        self._lent_words = self.outbox.words[:]
        self.outbox.marks.fill(box.NOT_SENT)
        self._marks[box.USED] = FIRST_ADDRESS
        self._marks[box.EPOCH] = next(_epochs)

    @property
    def epoch(self) -> int:
        """An id is valid while this stays the same."""
        return self._marks[box.EPOCH]

    def begin_step(self, row_count: int) -> None:
        """The rows hold nothing valid until they are filled."""
        marks = self._marks
        capacity = len(self.outbox.words)
        if marks[box.USED] > _FULL_SHARE * capacity:
            self.clear()
            self.clears += 1
        if row_count > len(self.outbox.ids):
            self.outbox = self.outbox._replace(
                ids=np.zeros(row_count, np.int32),
                own_rows=np.zeros((row_count, self._row_words), np.int32),
            )
        self._row_count = row_count
        self._start = marks[box.USED]
        marks[box.LIMIT] = min(self._start + max_new_words(row_count, self._row_words), capacity)
        marks[box.HAS_OWN_ROWS] = False

    def end_step(self) -> FilledStep:
        """The step has arrays of its own, since vLLM may still be sending it during the next."""
        marks = self._marks
        ids = self.outbox.ids[: self._row_count].copy()
        own_rows = self._no_rows
        if marks[box.HAS_OWN_ROWS]:
            (indices,) = (ids == OWN_ROW).nonzero()
            own_rows = self.outbox.own_rows[indices]
            ids[indices] = ~np.arange(len(indices))
        new_words = self._no_words
        if marks[box.USED] > self._start:
            new_words = self._lent_words[self._start : marks[box.USED]].copy()
        number = next(self._step_numbers)
        return FilledStep(
            number, self._start, new_words, own_rows, ids, self._lent_words, marks[box.EPOCH]
        )

    def id_of(self, state: StateId) -> int:
        """Send a state's mask in this step, and return its id, or UNMASKED if there is no room."""
        max_words = max_new_words(len(self.outbox.ids), self._row_words)
        self._marks[box.LIMIT] = min(self._start + max_words, len(self.outbox.words))
        one_row = self.outbox._replace(ids=np.zeros(1, np.int32), own_rows=self._spare_row)
        self._table.put_mask(state, UNLIMITED, one_row)
        return max(one_row.ids.item(0), UNMASKED)

    # These make it a `RowStore` for the filters.

    def allows(self, index: int, token: int) -> bool:
        mask = self.outbox.ids.item(index)
        if mask == OWN_ROW:
            return bits.allows(self.outbox.own_rows[index], token)
        return self._mask_allows(self.outbox.words, mask, self._row_words, token)

    def read(self, index: int) -> Bitmask:
        if self.outbox.ids[index] == OWN_ROW:
            return self.edit(index)
        self._write(index, self._spare_row)
        spare: Bitmask = self._spare_row[0]
        return spare

    def edit(self, index: int) -> Bitmask:
        if self.outbox.ids[index] != OWN_ROW:
            self._write(index, self.outbox.own_rows[index : index + 1])
        return self.overwrite(index)

    def overwrite(self, index: int) -> Bitmask:
        self.outbox.ids[index] = OWN_ROW
        self._marks[box.HAS_OWN_ROWS] = True
        own: Bitmask = self.outbox.own_rows[index]
        return own

    def allow_all(self, first: int, end: int) -> None:
        self.outbox.ids[first:end] = UNMASKED

    def _write(self, index: int, out: Bitmasks) -> None:
        self._held[0] = records.UNKNOWN
        ids = self.outbox.ids[index : index + 1]
        self._expand(self.outbox.words, ids, self._no_rows, self._held, out)
