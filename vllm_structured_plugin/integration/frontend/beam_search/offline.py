"""Patches `LLM.beam_search`, which applies a constraint but knows only vLLM's own backends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from vllm.v1.structured_output.backend_types import StructuredOutputBackend
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend.beam_search.constraint import (
    MAX_ALLOWED_IDS,
    BeamConstraint,
    admit,
)
from vllm_structured_plugin.integration.shared import selection
from vllm_structured_plugin.integration.shared.grammar import PluginGrammar
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.structured_output.backend_types import StructuredOutputKey, StructuredOutputOptions

    # The backend, the key to compile with it, and a bitmask of one row for it to fill.
    _SetUp = tuple[StructuredOutputBackend, StructuredOutputKey, torch.Tensor]
    # For each beam, its next step's parameters and all the tokens allowed, or None if it is over.
    _Steps = list[tuple[SamplingParams, list[int]] | None]


@dataclass
class _SearchBackend(StructuredOutputBackend):
    """This backend returns one search's constraint, whatever it is asked to compile."""

    constraint: BeamConstraint

    def compile_grammar(
        self,
        request_type: StructuredOutputOptions,
        grammar_spec: str,
        stop_token_ids: set[int] | None = None,
    ) -> PluginGrammar:
        return PluginGrammar(self.constraint.new_matcher())

    def destroy(self) -> None:
        """Do nothing, since the service outlives the search."""


@patching.replaces(patch_points.OFFLINE_BEAM_START)
def _set_up(
    stock: Callable[[BeamSearchOfflineMixin, StructuredOutputsParams, TokenizerLike], _SetUp],
    llm: BeamSearchOfflineMixin,
    structured_outputs: StructuredOutputsParams,
    tokenizer: TokenizerLike,
) -> _SetUp:
    config = llm.llm_engine.vllm_config
    if not selection.is_selected(config):
        return stock(llm, structured_outputs, tokenizer)
    log = RequestLog("(beam search)")  # only its steps have ids
    processor = llm.llm_engine.input_processor
    admission = admit(processor, structured_outputs, extra_args=None, log=log)
    constraint = BeamConstraint(processor, admission)
    backend = _SearchBackend(config, tokenizer, config.model_config.get_vocab_size(), constraint)
    bitmask = torch.zeros((1, constraint.words), dtype=torch.int32)
    return backend, get_structured_output_key(structured_outputs), bitmask


@patching.replaces(patch_points.OFFLINE_BEAM_STEP)
def _keep_beams_alive(
    stock: Callable[[StructuredOutputBackend], _Steps], backend: StructuredOutputBackend
) -> _Steps:
    """Limit every step to allowed tokens. vLLM leaves a step free if it allows too many."""
    steps = stock(backend)
    if isinstance(backend, _SearchBackend):
        for step in steps:
            if step is not None:
                params, allowed = step
                params.allowed_token_ids = allowed[:MAX_ALLOWED_IDS]
    return steps
