"""Drafts in the worker, for the speculative method "grammar"."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_structured_plugin.device.check import fault_of
from vllm_structured_plugin.device.drafting.check import Trial
from vllm_structured_plugin.device.drafting.walker import Walker

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class GrammarSpeculator(NgramGPUSpeculator):
    """vLLM's n-gram look-up runs first, and the walker improves on it. Both stay on the device."""

    walker: Walker | None = None  # until the model is loaded

    @torch.inference_mode()
    def propose(self, *args: object, **kwargs: object) -> torch.Tensor:
        if kwargs.get("num_speculative_tokens") == 0:
            kwargs["dummy_run"] = True  # vLLM would throw the drafts away, so launch nothing
        proposed = super().propose(*args, **kwargs)  # type: ignore[arg-type]
        if self.walker and not kwargs.get("dummy_run"):
            # Look-up leaves a score for each block of a request's tokens: 0 if it has no match.
            self.walker.improve(proposed, matches=self.scratch[: len(proposed)])
        return proposed


def connect(runner: GPUModelRunner, walker: Walker, trial: Trial) -> str | None:
    """Check the kernels and give the speculator the walker. Return the obstacle, if any."""
    if not isinstance(runner.speculator, GrammarSpeculator):
        return f"vLLM has made {type(runner.speculator).__name__} its drafter"
    if fault := fault_of(trial.improves, walker.forget, runner.device):
        return f"its kernels failed their check on {runner.device}: {fault}"
    runner.speculator.walker = walker
    return None
