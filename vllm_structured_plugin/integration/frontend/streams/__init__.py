"""The front end's side of an output: where its text is cut, and how it is split into chunks.

`request_state` is the subclass that vLLM's output processor works with, and calls on the others:
`detokenizer` knows the text of each token, and `early_ends` hides an end token that ended nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.v1.engine import output_processor

from vllm_structured_plugin.integration.frontend.streams.request_state import PluginRequestState
from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState


def install() -> None:
    patching.wrap(FrontEnd.QUEUE_TURN, _queue_turn)
    patching.check(FrontEnd.REQUEST_STATE)
    output_processor.RequestState = PluginRequestState  # type: ignore[misc]  # the patch


def show_special_tokens(params: SamplingParams, vocabulary: Vocabulary) -> None:
    """All but the end tokens, which the client did not ask to see."""
    if params.skip_special_tokens:
        params.skip_special_tokens = False
        params.spaces_between_special_tokens = False
        messages.hide_tokens(params, sorted(params.all_stop_token_ids & vocabulary.special))


def _queue_turn(
    stock: Callable[[OutputProcessor, RequestState, EngineCoreRequest, str | None], None],
    processor: OutputProcessor,
    state: RequestState,
    request: EngineCoreRequest,
    prompt: str | None,
) -> None:
    # A request that is not resumable only says that the input has ended.
    if request.resumable and isinstance(state, PluginRequestState):
        state.queue_turn(request.sampling_params)
    stock(processor, state, request, prompt)
