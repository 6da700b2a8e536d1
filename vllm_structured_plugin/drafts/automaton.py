"""Owns the draft automaton's memory, calls its kernels, and says what the workers still lack."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.drafting.step import MAX_CHANGES
from vllm_structured_plugin.drafts.kernels import calls, explorer, first_sets
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.runtime.table.ids import StateId
from vllm_structured_plugin.runtime.table.kernels.support.jit import compiled
from vllm_structured_plugin.runtime.table.limits import TableFullError, TooComplexError
from vllm_structured_plugin.runtime.table.table import Table

Encode = Callable[[str], list[int]]

_FULL_SHARE = 7 / 8
_NO_CHANGES = np.zeros((2, 0), np.int32)


class DraftAutomaton:
    """It holds the mask table's ids, so it must be cleared whenever that is."""

    def __init__(self, table: Table, encode: Encode, draft_count: int, *, with_masks: bool) -> None:
        self._table = table
        self._stores = np.zeros(1, np.dtype((np.record, st.STORE)))
        self._stores.view(np.uint8).fill(0)  # so that no step waits for the system to map a page
        self._store = store = cast(st.Store, self._stores[0])
        store.capacity = records.AUTOMATON_WORDS
        # The device walks a step's tokens, which are at most the drafts and one, and then new ones.
        store.horizon = explorer.BYTES_PER_TOKEN * (2 * draft_count + 1)
        store.stop_token = table.vocabulary.eos
        store.wants_masks = with_masks
        store.do_spaces_lead = table.vocabulary.pieces[encode('0\n    "')[-1]] == b' "'

        # These are views, since a record's fields are slow to read from Python.
        self._words = store.words
        self._changes = store.changes
        self._word_count = self._stores["word_count"].data
        self._entry_count = self._stores["entry_count"].data
        self._sent_count = self._stores["sent_count"].data
        self._change_count = self._stores["change_count"].data
        self._outputs_followed = self._stores["outputs_followed"].data
        self._nearly_full_words = _FULL_SHARE * store.capacity - first_sets.MAX_RECORD_SIZE

        stores = self._stores
        words = np.zeros(0, np.int64)
        self._follow = partial(
            table.bind(calls.follow, stores, words, words.reshape(0, 0), 0), stores
        )
        self.explore = partial(table.bind(calls.explore, stores, 0, 0, 0), stores)
        self.set_mask = partial(compiled(calls.set_mask, stores, 0, 0), stores)
        self._count_likely = partial(compiled(calls.count_likely, stores, self._words), stores)
        self.clear()

    def clear(self) -> None:
        store = self._store
        if store.entry_count:
            store.slots.fill(0)
        store.entry_count = store.sent_count = store.change_count = store.mask_request_count = 0
        store.word_count = len(records.NOWHERE_RECORD)
        store.words[: store.word_count] = records.NOWHERE_RECORD

    @property
    def is_nearly_full(self) -> bool:
        has_few_words = self._word_count[0] > self._nearly_full_words
        return has_few_words or self._entry_count[0] > _FULL_SHARE * st.MAX_ENTRIES

    def follow(self, lines: list[int], count: int) -> tuple[NDArray[np.int64], int, list[int]]:
        """Return the results of `calls.follow`, its fuel, and the outputs that took too much.

        An output that it did not come to is at NOWHERE, with a spacing of 0.
        """
        outputs = np.frombuffer(array("q", lines), np.int64)
        results = np.zeros((calls.RESULT_ROWS, count), np.int64)
        too_complex: list[int] = []
        fuel = self._table.fuel_per_mask
        self._outputs_followed[0] = 0
        while True:
            try:
                spent = self._follow(outputs, results, fuel)
                return results, spent + fuel * len(too_complex), too_complex
            except TooComplexError:
                too_complex.append(self._outputs_followed[0])
                self._outputs_followed[0] += 1
            except (TableFullError, st.AutomatonFullError):
                return results, 0, too_complex

    def count_likely(self, starts: NDArray[np.int32]) -> list[int]:
        counts = starts.copy()
        self._count_likely(counts)
        return cast(list[int], counts.tolist())

    def take_mask_requests(self) -> Iterator[tuple[int, StateId]]:
        """Return the nodes that have come to need their masks, each with its state."""
        store = self._store
        asking = store.mask_requests[: store.mask_request_count]
        store.mask_request_count = 0
        return zip(asking.tolist(), store.notes[asking + st.STATE].tolist(), strict=True)

    def take_update(self) -> tuple[int, NDArray[np.int32], NDArray[np.int32]]:
        """Return a `DraftUpdate`'s `start`, `new_words` and `changes`."""
        start = self._sent_count[0]
        end = self._sent_count[0] = self._word_count[0]
        change_count = self._change_count[0]
        self._change_count[0] = 0
        changes = _NO_CHANGES
        if change_count > MAX_CHANGES:
            start = 0
        elif change_count:
            addresses = self._changes[:change_count]
            changes = np.array([addresses, self._words[addresses]])
        return start, self._words[start:end].copy(), changes
