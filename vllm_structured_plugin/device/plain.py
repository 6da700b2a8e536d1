"""This is the reference implementation of the table and its kernel. It is simple and slow."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device import records
from vllm_structured_plugin.device.step import MaskStep


def rows_of(step: MaskStep, table: NDArray[np.int32]) -> NDArray[np.int32]:
    """Write the step's new words into the table, and return its masks as whole bitmasks."""
    table[step.start : step.end] = step.new_words
    words = step.own_rows.shape[1]
    rows = np.empty((len(step.ids), words), np.int32)
    for row, mask in zip(rows, step.ids.tolist(), strict=True):
        if mask == records.UNMASKED:
            row[:] = -1
        elif mask < 0:
            row[:] = step.own_rows[~mask]
        else:
            base = table[mask + records.BASE]
            size = table[mask + records.PATCH_COUNT] * records.PATCH_SIZE
            patches = table[mask + records.PATCHES :][:size].reshape(-1, records.PATCH_SIZE)
            row[:] = table[base : base + words]
            row[patches[:, records.PATCH_INDEX]] = patches[:, records.PATCH_WORD]
    return rows


def masked(
    logits: torch.Tensor,
    rows: NDArray[np.int32],
    batch_indices: list[int],
    logit_starts: list[int],
) -> torch.Tensor:
    """Return a masked copy of the logits, on the host. See `DeviceTable.apply`."""
    result = logits.to("cpu", copy=True)
    rows_by_request = np.split(rows, len(batch_indices))
    for request, request_rows in zip(batch_indices, rows_by_request, strict=True):
        request_logits = result[logit_starts[request] : logit_starts[request + 1]]
        for logit_row, row in zip(request_logits, request_rows, strict=False):
            allowed = np.unpackbits(row.view(np.uint8), count=len(logit_row), bitorder="little")
            logit_row[torch.from_numpy(allowed == 0)] = -torch.inf
    return result
