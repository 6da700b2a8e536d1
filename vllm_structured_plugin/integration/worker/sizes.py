"""Reads the sizes and types that the device code needs from a model runner and its batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch

from vllm_structured_plugin.device.table import Sizes
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def sizes_of(runner: GPUModelRunner) -> Sizes:
    assert runner.structured_outputs_worker is not None, "this rank does not sample"
    return Sizes(
        table_bytes=selection.options_of(runner.vllm_config).device_table_bytes,
        tokens=runner.vocab_size,
        requests=runner.max_num_reqs,
        rows_per_request=runner.structured_outputs_worker.mask_stride,
    )


def logit_dtypes(runner: GPUModelRunner) -> set[torch.dtype]:
    """Return each type that logits may have. Some models use float32 whatever their config."""
    head_dtype = runner.vllm_config.model_config.head_dtype
    return {cast(torch.dtype, runner.dtype), head_dtype, torch.float32}


def batch_indices(batch: InputBatch, request_ids: list[str]) -> list[int]:
    index_of = {request_id: index for index, request_id in enumerate(batch.req_ids)}
    return [index_of[request_id] for request_id in request_ids]
