"""Configures the speculative method "grammar", and checks an engine's settings for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import BACKEND, DRAFT_METHOD
from vllm_structured_plugin.integration.compat import features, installation
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

_MAX_LOOKUP_LENGTH = 5  # as for "ngram"


class GrammarDraftConfig(NgramSpeculatorConfig):
    if installation.loss_of(features.GRAMMAR_DRAFTS) is None:  # or else n-gram look-up runs alone
        speculator_class = "vllm_structured_plugin.integration.worker.speculator.GrammarSpeculator"

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        if spec.model not in (None, cls.default_model(spec)):
            raise OptionError(
                f'The speculative method "{DRAFT_METHOD}" runs no draft model. Take "model" out of '
                f"the speculative config. To have {spec.model!r} draft within the grammar, keep "
                'its own method and set the option "guide_drafts".'
            )
        # One token is enough to find the rest of a name in the prompt. Longer matches still win.
        spec.prompt_lookup_min = spec.prompt_lookup_min or 1
        spec.prompt_lookup_max = spec.prompt_lookup_max or max(
            _MAX_LOOKUP_LENGTH, spec.prompt_lookup_min
        )
        super().configure(spec)


def check(vllm_config: VllmConfig) -> None:
    method = f'The speculative method "{DRAFT_METHOD}"'
    if not selection.is_selected(vllm_config):
        raise OptionError(
            f"{method} drafts from this plugin's grammars. Add "
            f'--structured-outputs-config \'{{"backend": "{BACKEND}"}}\', or use "ngram".'
        )
    if vllm_config.model_config and vllm_config.model_config.skip_tokenizer_init:
        raise OptionError(f"{method} needs a tokenizer. Leave skip_tokenizer_init off.")


def add_schedule(vllm_config: VllmConfig) -> None:
    """Unless the operator has a schedule of drafts, set the one that makes way for the planner."""
    if installation.loss_of(features.DRAFT_COUNTS) is None:
        from vllm_structured_plugin.integration.shared import draft_schedule

        draft_schedule.add(vllm_config)
