"""Gives a model runner's speculator the map of drafts: see `device/drafting/`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

import torch
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_structured_plugin.device.drafting import check
from vllm_structured_plugin.device.drafting.walker import Walker, spell
from vllm_structured_plugin.device.table import DeviceTable
from vllm_structured_plugin.integration.shared import patching, requirements, selection, tokenizers
from vllm_structured_plugin.integration.shared.patch_points import Worker
from vllm_structured_plugin.integration.worker import masks

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
    from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

    _ModelDrafter: TypeAlias = AutoRegressiveSpeculator | MultiModuleMTPSpeculator

_walkers: WeakKeyDictionary[GPUModelRunner, Walker] = WeakKeyDictionary()
_guides: WeakKeyDictionary[object, tuple[Walker, DeviceTable]] = WeakKeyDictionary()  # by drafter


def add_walker(runner: GPUModelRunner) -> str | None:
    """For a rank that samples, after its table of masks. Returns the obstacle, if there is one."""
    config = runner.vllm_config
    tokenizer = cached_tokenizer_from_config(model_config=config.model_config)
    vocabulary = tokenizers.vocabulary(tokenizer, config.model_config.get_vocab_size())
    spellings = spell(vocabulary.pieces, vocabulary.special)
    walker = Walker(masks.sizes_of(runner), spellings, runner.device)
    _walkers[runner] = walker
    trial = check.Trial(walker, spellings)
    if selection.drafts_from_grammar(config):
        return _add_to_look_up(runner, walker, trial)
    return _add_to_draft_model(runner, walker, trial)


def walker_of(runner: GPUModelRunner) -> Walker:
    return _walkers[runner]


def lose(runner: GPUModelRunner) -> None:
    """For a step that has come without a map, as one with no constrained request does."""
    if walker := _walkers.get(runner):
        walker.lose()


def _add_to_look_up(runner: GPUModelRunner, walker: Walker, trial: check.Trial) -> str | None:
    from vllm_structured_plugin.integration.worker.speculator import GrammarSpeculator

    assert isinstance(runner.speculator, GrammarSpeculator), "the method names this class"
    if fault := check.fault(walker, trial.improves):
        return f"its kernels failed their check on {runner.device}: {fault}"
    runner.speculator.walker = walker
    return None


def _add_to_draft_model(runner: GPUModelRunner, walker: Walker, trial: check.Trial) -> str | None:
    worker = runner.structured_outputs_worker
    if not isinstance(worker, masks.TableWorker):
        return "there is no table of masks on the device"
    patching.wrap(Worker.DRAFT_LOGITS, _compute_draft_logits)
    patching.wrap(Worker.MODULE_DRAFT_LOGITS, _compute_draft_logits)
    requirements.check(requirements.MODEL_DRAFTER)
    requirements.check_loaded_classes()
    if not _samples_as_vllm_does(runner.speculator):
        return f"{type(runner.speculator).__name__} samples its drafts in a way of its own"
    for dtype in masks.logit_dtypes(runner):
        fault = check.fault(walker, partial(trial.guides, worker.table, dtype))
        worker.table.forget()
        if fault:
            return f"its kernels failed their check on {runner.device}: {fault}"
    _guides[runner.speculator] = walker, worker.table
    return None


def _samples_as_vllm_does(speculator: object) -> bool:
    """One draft at a time, from the logits that we patch."""
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
    from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

    return any(
        isinstance(speculator, known)
        and type(speculator).sample_draft is known.sample_draft
        and type(speculator).compute_draft_logits is known.compute_draft_logits
        for known in (AutoRegressiveSpeculator, MultiModuleMTPSpeculator)
    )


def _compute_draft_logits(
    stock: Callable[[_ModelDrafter, torch.Tensor, int], torch.Tensor],
    drafter: _ModelDrafter,
    hidden_states: torch.Tensor,
    spec_step_idx: int,
) -> torch.Tensor:
    """This runs when a CUDA graph is captured, and not at replay. So it passes only fixed buffers.

    The rejection sampler is given the logits as they leave here, which keeps sampling exact.
    """
    logits = stock(drafter, hidden_states, spec_step_idx)
    if drafter in _guides:
        walker, table = _guides[drafter]
        walker.guide(
            logits, table, drafter.idx_mapping, drafter.current_draft_step, drafter.draft_tokens
        )
    return logits
