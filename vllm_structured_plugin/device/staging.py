"""Copies a step's arrays to the device, without waiting for it.

A copy runs once the forward pass is done, so its source must be pinned, and left alone until then.
torch's allocator of pinned memory sees to that, and takes only as much as the steps in flight need.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray


def upload(words: NDArray[np.int32], target: torch.Tensor) -> None:
    """Queue a copy to the start of the target, on the current stream."""
    if words.size == 0:
        return
    is_pinned = target.device.type != "cpu"
    staged = torch.empty(words.size, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
    staged.numpy()[:] = words.reshape(-1)
    target[: words.size].copy_(staged, non_blocking=True)
