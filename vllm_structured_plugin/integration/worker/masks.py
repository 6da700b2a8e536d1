"""Gives vLLM's GPU model runner a table of masks on its device, and has it sample with that."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_structured_plugin.device import check
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, Sizes
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class _Ids(np.ndarray[tuple[int, int], np.dtype[np.int32]]):
    """Ids as rows of one word. vLLM's batch sharder picks among them as among whole rows."""


class TableWorker(StructuredOutputsWorker):
    """Whole rows still go to vLLM's kernel: in its warm-up, or if another rank has no table."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__(sizes.rows, sizes.tokens, device, sizes.rows_per_request)
        self.table = DeviceTable(sizes, device, own_rows=self.grammar_bitmask)

    def apply_grammar_bitmask(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: NDArray[np.int32],
    ) -> None:
        if not isinstance(grammar_bitmask, _Ids):
            super().apply_grammar_bitmask(logits, input_batch, grammar_req_ids, grammar_bitmask)
            return
        indices = batch_indices(input_batch, grammar_req_ids)
        ids = np.asarray(grammar_bitmask).reshape(-1)
        self.table.apply(logits, ids, indices, input_batch.cu_num_logits)


def add_table(runner: GPUModelRunner) -> str | None:
    """For a rank that samples. Returns the obstacle, if there is one."""
    stock = runner.structured_outputs_worker
    if type(stock) is not StructuredOutputsWorker:
        return f"{type(stock).__name__} applies the masks"
    try:
        worker = TableWorker(sizes_of(runner), runner.device)
    except RuntimeError as error:
        return f"the table could not be allocated: {error}"
    for dtype in logit_dtypes(runner):
        if fault := check.fault(worker.table, dtype):
            return f"the kernel failed its check on {runner.device}: {fault}"
    runner.structured_outputs_worker = worker
    return None


def receive(runner: GPUModelRunner, step: MaskStep) -> NDArray[np.int32]:
    """Install the step's new masks. What is left of it can take the way of whole rows."""
    worker = runner.structured_outputs_worker
    assert isinstance(worker, TableWorker), "ids are sent only if every rank has a table"
    worker.table.install(step)
    return step.ids.reshape(-1, 1).view(_Ids)


def sizes_of(runner: GPUModelRunner) -> Sizes:
    assert runner.structured_outputs_worker is not None, "this rank does not sample"
    config = runner.vllm_config
    return Sizes(
        table_bytes=selection.options_of(config).device_table_bytes,
        tokens=runner.vocab_size,
        requests=runner.max_num_reqs,
        rows_per_request=runner.structured_outputs_worker.mask_stride,
        steps_in_flight=config.max_concurrent_batches + 1,
    )


def logit_dtypes(runner: GPUModelRunner) -> set[torch.dtype]:
    """Some models give their logits in float32, whatever the other two are."""
    head_dtype = runner.vllm_config.model_config.head_dtype
    return {cast(torch.dtype, runner.dtype), head_dtype, torch.float32}


def batch_indices(batch: InputBatch, request_ids: list[str]) -> list[int]:
    index_of = {request_id: index for index, request_id in enumerate(batch.req_ids)}
    return [index_of[request_id] for request_id in request_ids]
