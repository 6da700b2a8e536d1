"""Holds one sampling rank's table of masks, on its device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device import kernel, records
from vllm_structured_plugin.device.step import MaskStep


class MissingMaskError(RuntimeError):
    """The table lacks a mask that the engine core takes it to have. Sampling must not go on."""


class Sizes(NamedTuple):
    table_bytes: int
    tokens: int  # in the model's vocabulary
    requests: int  # in a step, at most
    rows_per_request: int

    @property
    def row_words(self) -> int:
        return (self.tokens + 31) // 32

    @property
    def rows(self) -> int:
        return self.requests * self.rows_per_request


class DeviceTable:
    """A step only queues work on the current stream, and never waits for it."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes = sizes
        self.device = device
        self.words = self._allocate(sizes.table_bytes // 4)
        self._host_lines = np.zeros((sizes.requests, 1 + sizes.rows_per_request), np.int32)
        self._lines = self._allocate(self._host_lines.size)
        self._own_rows = np.zeros((0, sizes.row_words), np.int32)  # the latest step's
        self._own_rows_on_device = self.words  # any tensor will do while there are none
        self._step_number: int | None = None
        self._end = records.FIRST_ADDRESS

    def install(self, step: MaskStep) -> None:
        """Take a step's new masks. Call it for every step, even if none of its rows is ours."""
        self._check_follows(step)
        self._step_number = step.number
        self._end = step.end
        self._own_rows = step.own_rows
        upload(step.new_words, self.words[step.start :])

    def apply(
        self,
        logits: torch.Tensor,
        ids: NDArray[np.int32],
        batch_indices: list[int],
        logit_starts: torch.Tensor,
    ) -> None:
        """Mask the logits in place, at most once a step.

        `ids` are those of the latest step, for the requests at `batch_indices`. Request n of the
        batch has the rows of logits from `logit_starts[n]` to before `logit_starts[n + 1]`.
        """
        self.stage(ids, batch_indices)
        self._launch(logits, len(batch_indices), logit_starts)

    def stage(self, ids: NDArray[np.int32], batch_indices: list[int]) -> None:
        """Copy to the device all that the kernel needs. This is the first half of `apply`."""
        if ids.max() >= self._end or ~ids.min() >= len(self._own_rows):
            raise MissingMaskError(f"Step {self._step_number} names a mask that was never sent.")
        lines = self._host_lines[: len(batch_indices)]
        lines[:, 0] = batch_indices
        lines[:, 1:] = ids.reshape(len(lines), self.sizes.rows_per_request)
        upload(lines, self._lines)
        if self._own_rows.size:
            self._own_rows_on_device = torch.empty(
                self._own_rows.size, dtype=torch.int32, device=self.device
            )
            upload(self._own_rows, self._own_rows_on_device)

    def forget(self) -> None:
        """From now on, take only a step that clears the table."""
        self._step_number = None

    def _launch(self, logits: torch.Tensor, requests: int, logit_starts: torch.Tensor) -> None:
        rows_per_request = self.sizes.rows_per_request
        assert logits.stride(1) == 1, "a row of logits is not contiguous"
        token_count = logits.shape[1]
        kernel.apply_masks[requests * rows_per_request, kernel.blocks_of(token_count)](
            logits,
            logits.stride(0),
            token_count,
            logit_starts,
            self._lines,
            self.words,
            self._own_rows_on_device,
            self.sizes.row_words,
            ROWS_PER_REQUEST=rows_per_request,
            BLOCK_WORDS=kernel.BLOCK_WORDS,
        )
        # The sampler takes far more memory next, so own rows that are freed now raise no peak.
        self._own_rows_on_device = self.words

    def _check_follows(self, step: MaskStep) -> None:
        if step.end > len(self.words):
            raise MissingMaskError(f"Step {step.number} is for a larger table than this one.")
        is_next = self._step_number == step.number - 1 and step.start == self._end
        if not (is_next or step.clears_table):
            raise MissingMaskError(
                f"Step {step.number} builds on masks that never arrived: the latest step here was "
                f"{self._step_number}."
            )

    def _allocate(self, words: int) -> torch.Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self.device)


def upload(words: NDArray[np.int32], target: torch.Tensor) -> None:
    """Queue a copy to the start of the target, on the current stream, without waiting for it.

    The copy runs once the forward pass is done, so its source must be pinned, and left alone until
    then. torch's allocator of pinned memory sees to that, and takes only what is in flight.
    """
    if words.size == 0:
        return
    is_pinned = target.device.type != "cpu"
    staged = torch.empty(words.size, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
    staged.numpy()[:] = words.reshape(-1)
    target[: words.size].copy_(staged, non_blocking=True)
