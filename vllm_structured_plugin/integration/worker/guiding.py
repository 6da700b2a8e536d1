"""Keeps a draft model's logits within the grammar, for the option `guide_drafts`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

import torch
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from vllm_structured_plugin.device.check import fault_of
from vllm_structured_plugin.device.drafting.check import Trial
from vllm_structured_plugin.device.drafting.walker import Walker
from vllm_structured_plugin.device.table import DeviceTable
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.worker import masks
from vllm_structured_plugin.integration.worker.sizes import logit_dtypes

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_Drafter: TypeAlias = AutoRegressiveSpeculator | MultiModuleMTPSpeculator

_guides: WeakKeyDictionary[object, tuple[Walker, DeviceTable]] = WeakKeyDictionary()  # by drafter


def connect(runner: GPUModelRunner, walker: Walker, trial: Trial) -> str | None:
    """Check the kernels and give the draft model the walker. Return the obstacle, if any."""
    table = masks.table_of(runner)
    if table is None:
        return "there is no table of masks on the device"
    known_class = _known_class_of(runner.speculator)
    if known_class is None:
        return f"{type(runner.speculator).__name__} samples its drafts in a way of its own"
    for dtype in logit_dtypes(runner):
        fault = fault_of(partial(trial.guides, table, dtype), walker.forget, runner.device)
        table.forget()
        if fault:
            return f"its kernels failed their check on {runner.device}: {fault}"
    patching.wrap(patch_points.DRAFT_LOGITS, _compute_draft_logits, subclass=known_class)
    _guides[runner.speculator] = walker, table
    return None


def _known_class_of(drafter: object) -> type | None:
    """Return the drafter's base class, if it samples one draft at a time from these logits."""
    for known in (AutoRegressiveSpeculator, MultiModuleMTPSpeculator):
        if (
            isinstance(drafter, known)
            and type(drafter).sample_draft is known.sample_draft
            and type(drafter).compute_draft_logits is known.compute_draft_logits
        ):
            return known
    return None


def _compute_draft_logits(
    stock: Callable[[_Drafter], torch.Tensor], drafter: _Drafter
) -> torch.Tensor:
    """Guide the logits. This runs at a CUDA graph's capture, so it passes only fixed buffers.

    The rejection sampler is given the logits as they leave here, which keeps sampling exact.
    """
    logits = stock(drafter)
    if drafter in _guides:
        walker, table = _guides[drafter]
        walker.guide(
            logits, table, drafter.idx_mapping, drafter.current_draft_step, drafter.draft_tokens
        )
    return logits
