"""Checks an engine's settings for the option `guide_drafts`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.spec_decode.eagle.config import EagleSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from vllm_structured_plugin.common.options import DRAFT_METHOD
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_METHODS = '"eagle", "eagle3", "mtp" or "draft_model"'


def obstacle(config: VllmConfig) -> str | None:
    """Return why the option cannot be used, as a clause that follows its name, or None."""
    speculation = config.speculative_config
    if speculation is None:
        return f"needs a speculative config with the method {_METHODS}."
    if selection.drafts_from_grammar(config):
        return f'has no use with the method "{DRAFT_METHOD}", which follows the grammar. Unset it.'
    # EAGLE3's and MTP's classes extend EAGLE's.
    one_at_a_time = EagleSpeculatorConfig, StandaloneARSpeculatorConfig
    if not isinstance(speculation.speculator_config, one_at_a_time):
        return (
            f'cannot guide the method "{speculation.method}", which has no model that drafts one '
            f'token at a time. Use {_METHODS}, or use "{DRAFT_METHOD}" without the option.'
        )
    if speculation.use_local_argmax_reduction:
        return "needs all of a draft's logits. Turn use_local_argmax_reduction off."
    if config.model_config and config.model_config.skip_tokenizer_init:
        return "needs a tokenizer. Leave skip_tokenizer_init off."
    if selection.options_of(config).send_masks_as != "ids":
        return 'needs the masks on the GPU. Leave "send_masks_as" at "ids".'
    return None
