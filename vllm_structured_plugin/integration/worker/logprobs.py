"""Gives a request the model's own logprobs, for the option `logprobs_before_mask`.

vLLM masks the logits in place, so the rows of such requests are copied first. Once it has sampled,
its own function scores the copies, and the results replace those rows of its logprobs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_structured_plugin.device.rows import copy_of, rows_of
from vllm_structured_plugin.integration.compat import patch_points, patching

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    _Sampled = tuple[SamplerOutput, torch.Tensor, torch.Tensor]


class _Unmasked(NamedTuple):
    batch: InputBatch  # this rank's part, if the ranks share the sampling
    rows: torch.Tensor
    logits: torch.Tensor  # of those rows


class _Rescorer:
    """This takes the place of the runner's mask worker for one step."""

    def __init__(self, runner: GPUModelRunner, request_ids: Sequence[str]) -> None:
        assert runner.sampler is not None and runner.structured_outputs_worker is not None
        self.mask_worker = runner.structured_outputs_worker
        self._sampler = runner.sampler
        self._request_ids = set(request_ids)
        self._unmasked: _Unmasked | None = None

    def apply_grammar_bitmask(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: object, **kwargs: object
    ) -> None:
        indices = [
            index
            for index, request_id in enumerate(input_batch.req_ids)
            if request_id in self._request_ids
        ]
        if indices:
            starts = input_batch.cu_num_logits_np
            rows = rows_of(indices, starts[1:] - starts[:-1], input_batch.cu_num_logits)
            self._unmasked = _Unmasked(input_batch, rows, copy_of(logits, rows))
        self.mask_worker.apply_grammar_bitmask(logits, input_batch, *args, **kwargs)  # type: ignore[arg-type]

    def rescore(self, output: SamplerOutput) -> None:
        """Replace the logprobs of the rows that were copied. A second call does nothing."""
        unmasked, self._unmasked = self._unmasked, None
        if unmasked is None:
            return
        batch, rows, logits = unmasked
        masked = output.logprobs_tensors
        widths = self._sampler.get_logprobs_dims(batch.idx_mapping_np)
        if masked is None or widths is None:
            return  # the step is left from a turn of streaming input that asked for none
        top_count, listed_count = widths
        own = compute_topk_scores(
            logits,
            top_count,
            masked.logprob_token_ids[rows, 0],  # the sampled tokens
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=batch.expanded_idx_mapping[rows],
            max_per_req_token_ids=listed_count,
            logits_mode=self._sampler.logprobs_mode == "raw_logits",
        )
        masked.logprob_token_ids.index_copy_(0, rows, own.logprob_token_ids)
        masked.logprobs.index_copy_(0, rows, own.logprobs)
        masked.selected_token_ranks.index_copy_(0, rows, own.selected_token_ranks)


_in_this_step: ContextVar[_Rescorer | None] = ContextVar("rescorer", default=None)


def obstacle(runner: GPUModelRunner) -> str | None:
    """A model may bring a sampler of its own, whose logprobs need not have a row for each logit."""
    for sampler in (runner.sampler, runner.rejection_sampler):
        if not isinstance(sampler, Sampler | RejectionSampler | None):
            return f"{type(sampler).__name__} samples in a way of its own"
    return None


def sample_with_own_logprobs(
    sample: Callable[[], _Sampled], runner: GPUModelRunner, request_ids: Sequence[str]
) -> _Sampled:
    """Run vLLM's `sample`, so that these requests get the logprobs from before their masks."""
    rescorer = _Rescorer(runner, request_ids)
    runner.structured_outputs_worker = rescorer  # type: ignore[assignment]  # it only applies masks
    _in_this_step.set(rescorer)
    try:
        sampled = sample()
    finally:
        runner.structured_outputs_worker = rescorer.mask_worker
        _in_this_step.set(None)
    rescorer.rescore(sampled[0])
    return sampled


@patching.replaces(patch_points.GATHER_SAMPLES)
def _gather(
    stock: Callable[[SamplerOutput | None], SamplerOutput], local_output: SamplerOutput | None
) -> SamplerOutput:
    """If the ranks share the sampling, only a request's own rank has its logits."""
    rescorer = _in_this_step.get()
    if rescorer is not None and local_output is not None:
        rescorer.rescore(local_output)
    return stock(local_output)
