"""Copies some requests' rows of logits aside, and never waits for the device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device.table import upload


def rows_of(
    batch_indices: list[int], max_counts: NDArray[np.int32], logit_starts: torch.Tensor
) -> torch.Tensor:
    """Return the rows that these requests have. `logit_starts` is as for `DeviceTable.apply`.

    Only the device knows how many drafts of a request are verified, and the host knows a bound:
    `max_counts`, for each request of the batch. A request that has fewer rows repeats its last.
    """
    pairs = [(index, position) for index in batch_indices for position in range(max_counts[index])]
    on_device = torch.empty((len(pairs), 2), dtype=torch.int32, device=logit_starts.device)
    upload(np.array(pairs, np.int32), on_device.view(-1))
    requests, positions = on_device.long().unbind(dim=1)
    last_rows = logit_starts[requests + 1] - 1
    return torch.minimum(logit_starts[requests] + positions, last_rows)


def copy_of(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return a copy of these rows, as far apart as the logits' own.

    Triton compiles a kernel anew if the stride is aligned otherwise, which would stall the step.
    """
    copied = logits.new_empty_strided((len(rows), logits.shape[1]), logits.stride())
    return torch.index_select(logits, 0, rows, out=copied)
