"""Refuses a constrained `LLM.beam_search` with the reason, where that feature is lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.frontend import validation
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.sampling_params import BeamSearchParams

_Beams = TypeVar("_Beams")


@patching.replaces(patch_points.OFFLINE_BEAM_SEARCH)
def _search(
    stock: Callable[[LLM, BeamSearchParams], _Beams], llm: LLM, params: BeamSearchParams
) -> _Beams:
    if params.structured_outputs is not None and selection.is_selected(llm.llm_engine.vllm_config):
        loss = installation.loss_of(features.OFFLINE_BEAM_SEARCH)
        reason = f"A beam search cannot be constrained, since {loss}."
        raise validation.for_vllm(refusal("unsupported", reason))
    return stock(llm, params)
