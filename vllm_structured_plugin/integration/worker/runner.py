"""Patches vLLM's GPU model runner, so that it takes what our engine core sends in each step."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_structured_plugin.device.drafting.walker import Walker
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import MissingMaskError
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.shared import selection, worker_reports
from vllm_structured_plugin.integration.shared.messages import MasksAndDrafts
from vllm_structured_plugin.integration.shared.worker_reports import WorkerReport
from vllm_structured_plugin.integration.worker import masks
from vllm_structured_plugin.integration.worker.sizes import batch_indices

if TYPE_CHECKING:
    import torch
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    _Sampled = tuple[SamplerOutput, torch.Tensor, torch.Tensor]
    _MemoryPool = AbstractContextManager[object]

logger = logging.getLogger("vllm.structured_plugin")

_walkers: WeakKeyDictionary[GPUModelRunner, Walker] = WeakKeyDictionary()


def install() -> None:
    patching.wrap(patch_points.LOAD_MODEL, _load_model)
    patching.wrap(patch_points.SAMPLE, _sample)


def _load_model(
    stock: Callable[[GPUModelRunner, _MemoryPool | None], None],
    runner: GPUModelRunner,
    pool: _MemoryPool | None,
) -> None:
    """vLLM measures its memory and captures its CUDA graphs after this.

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
        match _new_walker(runner):
            case str(obstacle):
                report.drafts_obstacle = obstacle
            case walker:
                _walkers[runner] = walker
    return report


def _new_walker(runner: GPUModelRunner) -> Walker | str:
    """Returns the obstacle, if there is one. A feature that is lost may not even be imported."""
    if selection.drafts_from_grammar(runner.vllm_config):
        if loss := installation.loss_of(features.GRAMMAR_DRAFTS):
            return loss
        from vllm_structured_plugin.integration.worker import speculator

        return speculator.new_walker(runner)
    if loss := installation.loss_of(features.GUIDED_DRAFTS):
        return loss
    from vllm_structured_plugin.integration.worker import guiding

    return guiding.new_walker(runner)


def _sample(
    stock: Callable[[GPUModelRunner, InputBatch, GrammarOutput | None], _Sampled],
    runner: GPUModelRunner,
    input_batch: InputBatch,
    grammar_output: GrammarOutput | None,
) -> _Sampled:
    """Ahead of the batch sharder, which gives nothing to a rank with no constrained request."""
    sent: object = grammar_output and grammar_output.grammar_bitmask
    if grammar_output is None or not isinstance(sent, MaskStep | MasksAndDrafts):
        if walker := _walkers.get(runner):
            walker.lose()
        return stock(runner, input_batch, grammar_output)
    request_ids = grammar_output.structured_output_request_ids
    draft_update = sent.draft_update if isinstance(sent, MasksAndDrafts) else None
    step = sent.masks if isinstance(sent, MasksAndDrafts) else sent
    try:
        rows = masks.receive(runner, step) if isinstance(step, MaskStep) else step
        with_rows = copy.copy(grammar_output)  # and with whatever else vLLM has put there
        with_rows.grammar_bitmask = rows
        sampled = stock(runner, input_batch, with_rows)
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
