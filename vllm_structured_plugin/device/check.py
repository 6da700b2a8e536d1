"""Runs a table on its real device, and compares the logits with the reference implementation's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device import plain, records
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable

_PATCH_COUNTS = (records.MAX_PATCHES, 37, 0, 1)  # of the mask that each step adds
_BUSY_CYCLES = 10**8  # about 50 ms
_PADDING = 3  # after each row of logits


class DeviceLostError(RuntimeError):
    """A kernel has faulted, after which CUDA runs nothing more in this process."""


def fault(table: DeviceTable, dtype: torch.dtype) -> str | None:
    """Return what went wrong, if anything. This also compiles the kernel, so no step has to."""
    return fault_of(partial(_agrees, table, dtype), table.forget, table.device)


def fault_of(
    agrees: Callable[[], bool], forget: Callable[[], None], device: torch.device
) -> str | None:
    """Run one comparison on the device and forget its steps. Return what went wrong, if any.

    Raises DeviceLostError if that leaves nothing to fall back to.
    """
    try:
        found = None if agrees() else "its result differs from the reference implementation's"
    except Exception as error:  # Triton, its compiler and the driver each raise their own
        found = f"{type(error).__name__}: {error}"
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        raise DeviceLostError(
            f"A kernel of the structured-output plugin has left {device} unusable ({error}). To "
            'start without its kernels, set the option "send_masks_as" to "rows", and use neither '
            'the speculative method "grammar" nor "guide_drafts".'
        ) from error
    forget()
    return found


def hold_up(device: torch.device) -> None:
    """Keep a GPU busy, as a forward pass does, so that the host runs several steps ahead of it."""
    if device.type == "cuda":
        torch.cuda._sleep(_BUSY_CYCLES)  # type: ignore[no-untyped-call]


def random_masks(
    row_words: int, patch_counts: Iterable[int], start: int, rng: np.random.Generator
) -> tuple[NDArray[np.int32], list[int]]:
    """Return the words of a base row and of records on it, to go at `start`, and their ids."""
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
    """Compare the results for a batch of four, whose requests 2 and 1 are constrained."""
    sizes = table.sizes
    width = sizes.rows_per_request
    batch_indices = [2, 1][: sizes.requests]
    # The second of them has its last draft trimmed.
    logit_starts = np.cumsum([0, 1, max(width - 1, 1), width, 1]).tolist()
    starts_on_device = torch.tensor(logit_starts, dtype=torch.int32, device=table.device)
    steps = list(_steps(sizes.row_words, len(batch_indices) * width))
    shape = len(steps), logit_starts[-1], sizes.tokens + _PADDING

    expected = torch.ones(shape, dtype=dtype, device="cpu")
    host_table = np.zeros(steps[-1].end, np.int32)
    for step, logits in zip(steps, expected[..., : sizes.tokens], strict=True):
        rows = plain.rows_of(step, host_table)
        logits[:] = plain.masked(logits, rows, batch_indices, logit_starts)

    # The first step compiles the kernel. The others are then all in flight together.
    padded = torch.ones(shape, dtype=dtype, device=table.device)
    for step, logits in zip(steps, padded[..., : sizes.tokens], strict=True):
        table.install(step)
        table.apply(logits, step.ids, batch_indices, starts_on_device)
        if step is steps[0]:
            hold_up(table.device)
    return torch.equal(padded.cpu(), expected)


def _steps(row_words: int, rows: int) -> Iterator[MaskStep]:
    """Yield steps that mask every position and use every kind of mask, even with one row."""
    rng = np.random.default_rng(0)
    start = records.FIRST_ADDRESS
    for number, patch_count in enumerate(_PATCH_COUNTS):
        new_words, (mask,) = random_masks(row_words, [patch_count], start, rng)
        own_rows = random_words(min(rows, 2) * row_words, rng).reshape(-1, row_words)
        ids = np.full(rows, records.UNMASKED, np.int32)
        ids[number % rows :: len(_PATCH_COUNTS)] = mask
        if number == len(_PATCH_COUNTS) - 1:
            ids[0] = ~(len(own_rows) - 1)
        yield MaskStep(number, start, new_words, own_rows, ids)
        start += len(new_words)
