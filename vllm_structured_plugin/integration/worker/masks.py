"""Gives vLLM's GPU model runner a table of masks on its device, to sample with."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_structured_plugin.device import check
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable
from vllm_structured_plugin.integration.worker.sizes import batch_indices, logit_dtypes, sizes_of

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class _Ids(np.ndarray[tuple[int, int], np.dtype[np.int32]]):
    """These mask ids are shaped as one-word bitmasks, so that vLLM's batch sharder splits them."""


class TableWorker(StructuredOutputsWorker):
    """This applies masks by id.

    Whole bitmasks still go to vLLM's kernel, in its warm-up or if another rank has no table.
    """

    def __init__(self, stock: StructuredOutputsWorker, table: DeviceTable) -> None:
        vars(self).update(vars(stock))  # its constructor differs from version to version
        self.table = table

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
    """Give a sampling rank its table. Return the obstacle, if any."""
    stock = runner.structured_outputs_worker
    if type(stock) is not StructuredOutputsWorker:
        return f"{type(stock).__name__} applies the masks"
    try:
        table = DeviceTable(sizes_of(runner), runner.device)
    except RuntimeError as error:
        return f"the table could not be allocated: {error}"
    for dtype in logit_dtypes(runner):
        if fault := check.fault(table, dtype):
            return f"the kernel failed its check on {runner.device}: {fault}"
    runner.structured_outputs_worker = TableWorker(stock, table)
    return None


def table_of(runner: GPUModelRunner) -> DeviceTable | None:
    worker = runner.structured_outputs_worker
    return worker.table if isinstance(worker, TableWorker) else None


def receive(runner: GPUModelRunner, step: MaskStep) -> NDArray[np.int32]:
    """Install the step's new masks, and return its ids for vLLM to pass on as if bitmasks."""
    table = table_of(runner)
    assert table is not None, "ids are sent only if every rank has a table"
    table.install(step)
    return step.ids.reshape(-1, 1).view(_Ids)
