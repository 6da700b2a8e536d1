"""Decides who will leave repeats out of a request's text, and so whether it may write any."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import features, installation
from vllm_structured_plugin.integration.shared import messages

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

_HARMONY_MODEL = "gpt_oss"  # whose answers vLLM reads from the tokens, and not from the text


def dropped_by(config: VllmConfig, params: SamplingParams) -> bytes:
    if config.model_config.hf_config.model_type == _HARMONY_MODEL:
        return messages.BY_NOBODY
    if installation.loss_of(features.EARLY_REFUSALS):  # which tells the route for tokens apart
        return messages.BY_NOBODY
    by_default = messages.BY_OUTPUT_PROCESSOR if params.detokenize else messages.BY_NOBODY
    return messages.dropped_by(params) or by_default


def leave_to_derender(params: SamplingParams, *, is_stream: bool) -> None:
    """Have `derender` drop the repeats of a request that is answered with tokens, if it can."""
    can_hold = params.detokenize or not is_stream  # only a detokenizer can hold tokens back
    is_possible = can_hold and installation.loss_of(features.DERENDER) is None
    messages.set_dropped_by(params, messages.BY_DERENDER if is_possible else messages.BY_NOBODY)
