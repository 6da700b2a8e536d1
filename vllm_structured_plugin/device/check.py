"""Runs a table on its real device, and compares the logits with the plain result."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device import plain, records
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable

# A step each: the patches of its new mask, and whether an own row comes before that.
_CASES = ((records.MOST_PATCHES, False), (37, False), (0, False), (1, True))


def fault(table: DeviceTable, dtype: torch.dtype) -> str | None:
    """What went wrong, if anything. It also compiles the kernel, so that no step has to."""
    try:
        return None if _agrees(table, dtype) else "its logits differ from the plain result"
    except Exception as error:  # Triton, its compiler and the driver each raise their own
        return f"{type(error).__name__}: {error}"
    finally:
        table.forget()


def random_masks(
    row_words: int, patch_counts: Iterable[int], start: int, rng: np.random.Generator
) -> tuple[NDArray[np.int32], list[int]]:
    """The words of a row and of some records on it, for that place in a table, and their ids."""
    parts = [random_words(row_words, rng)]
    ids = []
    for wanted in patch_counts:
        count = min(wanted, row_words)
        record = np.empty(records.PATCHES + count * records.PATCH_SIZE, np.int32)
        record[records.BASE] = start
        record[records.PATCH_COUNT] = count
        patches = record[records.PATCHES :].reshape(count, records.PATCH_SIZE)
        patches[:, records.PATCH_INDEX] = np.sort(rng.choice(row_words, count, replace=False))
        patches[:, records.PATCH_WORD] = random_words(count, rng)
        ids.append(start + sum(map(len, parts)))
        parts.append(record)
    return np.concatenate(parts), ids


def random_words(count: int, rng: np.random.Generator) -> NDArray[np.int32]:
    return rng.integers(-(2**31), 2**31, count, np.int32)


def _agrees(table: DeviceTable, dtype: torch.dtype) -> bool:
    """One constrained request, between two that are not, meets each kind of mask."""
    sizes = table.sizes
    width = sizes.rows_per_request
    rng = np.random.default_rng(0)
    host_table = np.zeros(sizes.table_bytes // 4, np.int32)
    logit_starts = [0, 1, 1 + width, 2 + width]
    starts_on_device = torch.tensor(logit_starts, dtype=torch.int32, device=table.device)

    start = records.FIRST_ADDRESS
    for number, (patch_count, has_own_row) in enumerate(_CASES):
        new_words, masks = random_masks(sizes.row_words, [patch_count], start, rng)
        if has_own_row:
            masks.insert(0, ~0)
        ids = np.array([*masks, *[records.UNMASKED] * width][:width], np.int32)
        step = MaskStep(number, start, new_words, random_words(sizes.row_words, rng)[None], ids)
        start = step.end

        logits = torch.ones(logit_starts[-1], sizes.tokens, dtype=dtype, device=table.device)
        expected = plain.masked(logits, plain.rows_of(step, host_table), [1], logit_starts)
        table.install(step)
        table.apply(logits, ids, [1], starts_on_device)
        if not torch.equal(logits.cpu(), expected):
            return False
    return True
