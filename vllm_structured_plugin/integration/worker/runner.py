"""Patches vLLM's GPU model runner, so that it takes what our engine core sends in each step."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import MissingMaskError
from vllm_structured_plugin.integration.shared import patching, readiness, requirements, selection
from vllm_structured_plugin.integration.shared.messages import MasksAndMap
from vllm_structured_plugin.integration.shared.patch_points import Worker
from vllm_structured_plugin.integration.worker import drafts, masks

if TYPE_CHECKING:
    import torch
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    _Sampled = tuple[SamplerOutput, torch.Tensor, torch.Tensor]
    _Sample = Callable[[GPUModelRunner, torch.Tensor, InputBatch, GrammarOutput | None], _Sampled]

logger = logging.getLogger("vllm.structured_plugin")

_Rest = ParamSpec("_Rest")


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
    """vLLM measures its memory and captures its CUDA graphs after this."""
    stock(runner, *args, **kwargs)
    config = runner.vllm_config
    obstacles = readiness.Obstacles()
    if runner.structured_outputs_worker is None:
        pass  # this rank does not sample
    elif type(runner).sample is not GPUModelRunner.sample:
        obstacles = readiness.Obstacles.both(f"{type(runner).__name__} samples in a way of its own")
    else:
        if selection.sends_ids(config):
            obstacles.to_ids = masks.add_table(runner)
        if selection.sends_map(config):
            obstacles.to_map = drafts.add_walker(runner)
    readiness.note(runner, obstacles)


def _sample(
    stock: _Sample,
    runner: GPUModelRunner,
    hidden_states: torch.Tensor,
    input_batch: InputBatch,
    grammar_output: GrammarOutput | None,
) -> _Sampled:
    """Ahead of the batch sharder, which gives nothing to a rank with no constrained request."""
    sent: object = grammar_output and grammar_output.grammar_bitmask
    if grammar_output is None or not isinstance(sent, MaskStep | MasksAndMap):
        drafts.lose(runner)
        return stock(runner, hidden_states, input_batch, grammar_output)
    request_ids = grammar_output.structured_output_request_ids
    map_step = sent.map_step if isinstance(sent, MasksAndMap) else None
    step = sent.masks if isinstance(sent, MasksAndMap) else sent
    try:
        rows = masks.receive(runner, step) if isinstance(step, MaskStep) else step
        sampled = stock(runner, hidden_states, input_batch, GrammarOutput(request_ids, rows))
        if map_step:
            sampler_output, counts, _ = sampled
            indices = masks.batch_indices(input_batch, request_ids)
            drafts.walker_of(runner).locate(
                map_step, indices, sampler_output.sampled_token_ids, counts
            )
    except MissingMaskError:
        if runner.vllm_config.parallel_config.world_size == 1:
            raise
        # vLLM passes on the errors of one rank only, and would wait minutes for any other.
        logger.exception("This worker has missed a step, and exits.")
        raise SystemExit(1) from None
    return sampled
