"""Patches vLLM's GPU model runner, so that it takes what our engine core sends in each step."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_structured_plugin.device.drafting.check import Trial
from vllm_structured_plugin.device.drafting.walker import Walker
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import MissingMaskError
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.shared import selection, worker_reports
from vllm_structured_plugin.integration.shared.messages import StepMessage
from vllm_structured_plugin.integration.shared.worker_reports import WorkerReport
from vllm_structured_plugin.integration.worker import masks
from vllm_structured_plugin.integration.worker.sizes import batch_indices, sizes_of

if TYPE_CHECKING:
    import torch
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    _Sampled = tuple[SamplerOutput, torch.Tensor, torch.Tensor]
    _MemoryPool = AbstractContextManager[object]

logger = logging.getLogger("vllm.structured_plugin")

_walkers: WeakKeyDictionary[GPUModelRunner, Walker] = WeakKeyDictionary()


@patching.replaces(patch_points.LOAD_MODEL)
def _load_model(
    stock: Callable[[GPUModelRunner, _MemoryPool | None], None],
    runner: GPUModelRunner,
    pool: _MemoryPool | None,
) -> None:
    """Load the model, and allocate our buffers before vLLM measures memory and captures graphs.

    Sleep mode frees only what lies in its pools, so ours is allocated before vLLM leaves the last.
    """
    if pool is None:
        stock(runner, pool)
        worker_reports.note(runner, _set_up(runner))
    else:
        stock(runner, _setting_up_within(pool, runner))


@contextmanager
def _setting_up_within(pool: _MemoryPool, runner: GPUModelRunner) -> Iterator[None]:
    with pool:
        yield
        worker_reports.note(runner, _set_up(runner))


def _set_up(runner: GPUModelRunner) -> WorkerReport:
    report = WorkerReport()
    if runner.structured_outputs_worker is None:
        return report  # this rank does not sample
    if type(runner).sample is not GPUModelRunner.sample:
        return WorkerReport.of_obstacle(f"{type(runner).__name__} samples in a way of its own")
    if selection.sends_ids(runner.vllm_config):
        report.ids_obstacle = installation.loss_of(features.MASKS_BY_ID) or masks.add_table(runner)
    if selection.sends_draft_automaton(runner.vllm_config):
        report.drafts_obstacle = _add_walker(runner)
    report.logprobs_obstacle = _logprobs_obstacle(runner)
    return report


def _logprobs_obstacle(runner: GPUModelRunner) -> str | None:
    if loss := installation.loss_of(features.LOGPROBS_BEFORE_MASK):
        return loss
    # The module of a feature that is lost may fail to import.
    from vllm_structured_plugin.integration.worker import logprobs

    return logprobs.obstacle(runner)


def _add_walker(runner: GPUModelRunner) -> str | None:
    """Give the runner's drafter a draft automaton. Return the obstacle, if any."""
    is_grammar_method = selection.drafts_from_grammar(runner.vllm_config)
    feature = features.GRAMMAR_DRAFTS if is_grammar_method else features.GUIDED_DRAFTS
    if loss := installation.loss_of(feature):
        return loss
    # The module of a feature that is lost may fail to import.
    if is_grammar_method:
        from vllm_structured_plugin.integration.worker.speculator import connect
    else:
        from vllm_structured_plugin.integration.worker.guiding import connect
    from vllm_structured_plugin.integration.worker.drafts import token_spellings

    spellings = token_spellings(runner)
    try:
        walker = Walker(sizes_of(runner), spellings, runner.device)
    except RuntimeError as error:
        return f"the draft automaton could not be allocated: {error}"
    if obstacle := connect(runner, walker, Trial(walker, spellings)):
        return obstacle
    _walkers[runner] = walker
    return None


@patching.replaces(patch_points.SAMPLE)
def _sample(
    stock: Callable[[GPUModelRunner, InputBatch, GrammarOutput | None], _Sampled],
    runner: GPUModelRunner,
    input_batch: InputBatch,
    grammar_output: GrammarOutput | None,
) -> _Sampled:
    """Sample with what the core has sent.

    This comes before the batch sharder, which gives nothing to a rank with no constrained request.
    """
    sent: object = grammar_output and grammar_output.grammar_bitmask
    if grammar_output is None or not isinstance(sent, MaskStep | StepMessage):
        if walker := _walkers.get(runner):
            walker.clear_nodes()
        return stock(runner, input_batch, grammar_output)
    request_ids = grammar_output.structured_output_request_ids
    message = sent if isinstance(sent, StepMessage) else StepMessage(sent)
    step, draft_update = message.masks, message.draft_update
    try:
        rows = masks.receive(runner, step) if isinstance(step, MaskStep) else step
        with_rows = copy.copy(grammar_output)  # and with whatever else vLLM has put there
        with_rows.grammar_bitmask = rows
        sample = partial(stock, runner, input_batch, with_rows)
        if message.logprobs_before_mask:
            from vllm_structured_plugin.integration.worker.logprobs import sample_with_own_logprobs

            sampled = sample_with_own_logprobs(sample, runner, message.logprobs_before_mask)
        else:
            sampled = sample()
        if draft_update:
            sampler_output, counts, *_ = sampled
            indices = batch_indices(input_batch, request_ids)
            _walkers[runner].locate(draft_update, indices, sampler_output.sampled_token_ids, counts)
    except MissingMaskError:
        if runner.vllm_config.parallel_config.world_size == 1:
            raise
        # vLLM passes on the errors of one rank only, and would wait minutes for any other.
        logger.exception("This worker has missed a step, and exits.")
        raise SystemExit(1) from None
    return sampled
