"""Holds back the sampling masks of tokens that are held back. vLLM would send them at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput


def send_first(output: CompletionOutput, count: int, held: Sequence[list[int]]) -> list[list[int]]:
    """Give the chunk the first `count` masks that are not yet sent, and return the others."""
    from vllm.outputs import SamplingMask  # only a server that returns these needs the name

    new = output.sampling_mask
    unsent = [*held, *(new.token_ids if new else ())]
    output.sampling_mask = SamplingMask(unsent[:count])
    return unsent[count:]
