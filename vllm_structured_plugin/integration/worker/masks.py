"""Gives vLLM's GPU model runner a table of masks on its device, and has it sample with that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, cast

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_structured_plugin.device import check
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, MissingMaskError, Sizes
from vllm_structured_plugin.integration.shared import patching, readiness, requirements, selection
from vllm_structured_plugin.integration.shared.patch_points import Worker

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    _Sampled = tuple[SamplerOutput, torch.Tensor, torch.Tensor]

logger = logging.getLogger("vllm.structured_plugin")

_Rest = ParamSpec("_Rest")


class _Ids(np.ndarray[tuple[int, int], np.dtype[np.int32]]):
    """Ids as rows of one word. vLLM's batch sharder picks among them as among whole rows."""


class TableWorker(StructuredOutputsWorker):
    """Whole rows still go to vLLM's kernel: in its warm-up, or if another rank has no table."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__(sizes.rows, sizes.tokens, device, sizes.rows_per_request)
        self.table = DeviceTable(sizes, device, own_rows=self.grammar_bitmask)

    def receive(self, request_ids: list[str], step: MaskStep) -> GrammarOutput:
        """Install the step's new masks. What is left of it can take the way of whole rows."""
        self.table.install(step)
        return GrammarOutput(request_ids, step.ids.reshape(-1, 1).view(_Ids))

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
        places = {request_id: index for index, request_id in enumerate(input_batch.req_ids)}
        batch_indices = [places[request_id] for request_id in grammar_req_ids]
        ids = np.asarray(grammar_bitmask).reshape(-1)
        self.table.apply(logits, ids, batch_indices, input_batch.cu_num_logits)


def install() -> None:
    """Before the model is loaded."""
    requirements.check(requirements.SAMPLER)
    patching.wrap(Worker.LOAD_MODEL, _load_model)
    patching.wrap(Worker.SAMPLE, _sample)
    requirements.check_loaded_classes()


def _load_model(
    stock: Callable[Concatenate[GPUModelRunner, _Rest], None],
    runner: GPUModelRunner,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> None:
    """vLLM measures its memory after this, so the table is counted."""
    stock(runner, *args, **kwargs)
    if selection.sends_ids(runner.vllm_config):
        readiness.note(runner, _add_table(runner))


def _add_table(runner: GPUModelRunner) -> str | None:
    """Returns the obstacle, if there is one."""
    stock = runner.structured_outputs_worker
    if stock is None:  # this rank does not sample
        return None
    if type(runner).sample is not GPUModelRunner.sample:
        return f"{type(runner).__name__} samples in a way of its own"
    if type(stock) is not StructuredOutputsWorker:
        return f"{type(stock).__name__} applies the masks"
    config = runner.vllm_config
    sizes = Sizes(
        table_bytes=selection.options_of(config).device_table_bytes,
        tokens=runner.vocab_size,
        requests=runner.max_num_reqs,
        rows_per_request=stock.mask_stride,
        steps_in_flight=config.max_concurrent_batches + 1,
    )
    try:
        worker = TableWorker(sizes, runner.device)
    except RuntimeError as error:
        return f"the table could not be allocated: {error}"
    # Some models give their logits in float32, whatever the other two are.
    for dtype in {cast(torch.dtype, runner.dtype), config.model_config.head_dtype, torch.float32}:
        if fault := check.fault(worker.table, dtype):
            return f"the kernel failed its check on {runner.device}: {fault}"
    runner.structured_outputs_worker = worker
    return None


def _sample(
    stock: Callable[[GPUModelRunner, torch.Tensor, InputBatch, GrammarOutput | None], _Sampled],
    runner: GPUModelRunner,
    hidden_states: torch.Tensor,
    input_batch: InputBatch,
    grammar_output: GrammarOutput | None,
) -> _Sampled:
    """Ahead of the batch sharder, which gives nothing to a rank with no constrained request."""
    masks: object = grammar_output and grammar_output.grammar_bitmask
    if grammar_output is None or not isinstance(masks, MaskStep):
        return stock(runner, hidden_states, input_batch, grammar_output)
    worker = runner.structured_outputs_worker
    assert isinstance(worker, TableWorker), "ids are sent only if every rank has a table"
    try:
        with_ids = worker.receive(grammar_output.structured_output_request_ids, masks)
        return stock(runner, hidden_states, input_batch, with_ids)
    except MissingMaskError:
        if runner.vllm_config.parallel_config.world_size == 1:
            raise
        # vLLM passes on the errors of one rank only, and would wait minutes for any other.
        logger.exception("This worker lacks a mask, and exits.")
        raise SystemExit(1) from None
