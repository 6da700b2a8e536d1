"""The pinned memory that steps are copied to the device from."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray


class _Buffer:
    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.tensor = tensor
        self.array = tensor.numpy()
        self.copied = None if device.type == "cpu" else torch.Event(device)


class Staging:
    """A copy runs once the forward pass is done. So each step in flight has a buffer of its own."""

    def __init__(self, words_per_step: int, steps_in_flight: int, device: torch.device) -> None:
        # One block, since torch rounds each up to a power of two. Unlike `empty`, `zeros` touches
        # the pages, so no step waits for the system to map them.
        shape = steps_in_flight, words_per_step
        block = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu")
        self._buffers = [_Buffer(tensor, device) for tensor in block]
        self._turn = 0
        self._used = 0

    def begin_step(self) -> None:
        self._turn = (self._turn + 1) % len(self._buffers)
        self._used = 0
        copied = self._buffers[self._turn].copied
        # An engine never gets this far ahead, since it waits for tokens. Another caller may.
        if copied is not None and not copied.query():
            copied.synchronize()

    def upload(self, words: NDArray[np.int32], target: torch.Tensor) -> None:
        """Queue a copy to the start of the target, on the current stream."""
        if words.size == 0:
            return
        buffer = self._buffers[self._turn]
        place = slice(self._used, self._used + words.size)
        self._used = place.stop
        buffer.array[place] = words.reshape(-1)
        target[: words.size].copy_(buffer.tensor[place], non_blocking=True)
        if buffer.copied is not None:
            buffer.copied.record()
