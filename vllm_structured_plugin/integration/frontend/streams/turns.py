"""Tells a request's state of each turn of streaming input, which has stop tokens of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend.streams.request_state import PluginRequestState

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.output_processor import RequestState


@patching.replaces(patch_points.QUEUE_TURN)
def _queue_turn(
    stock: Callable[[RequestState, EngineCoreRequest], None],
    state: RequestState,
    request: EngineCoreRequest,
) -> None:
    # A request that is not resumable only says that the input has ended.
    if request.resumable and isinstance(state, PluginRequestState):
        state.queue_turn(request.sampling_params)
    stock(state, request)
