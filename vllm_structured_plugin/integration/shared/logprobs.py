"""Decides whether a request gets logprobs from before the mask, and why it may not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.integration.compat import features, installation

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams


def are_wanted(options: Options, params: SamplingParams) -> bool:
    if not options.logprobs_before_mask:
        return False
    # What has cost the feature may be this very attribute.
    is_lost = installation.loss_of(features.LOGPROBS_BEFORE_MASK) is not None
    return is_lost or params.num_logprobs is not None


def obstacle(config: VllmConfig) -> str | None:
    """Return why the option cannot work, as far as that is known without asking the workers."""
    if loss := installation.loss_of(features.LOGPROBS_BEFORE_MASK):
        return loss
    mode = config.model_config.logprobs_mode
    if mode.startswith("processed"):
        return f"--logprobs-mode {mode} asks for those that are sampled from, after the mask"
    return None


def refuse_for(cause: str | None) -> None:
    """Raise OptionError if there is an obstacle."""
    if cause:
        raise OptionError(f'Option "logprobs_before_mask" cannot be used, since {cause}.')
