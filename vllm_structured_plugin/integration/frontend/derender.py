"""Makes `derender` give the same text for an output's tokens as the server that generated them.

On its own it takes a mark for a stop string, cuts at the first stop string in the text, and knows
nothing of the repeats that are to be dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import refusals
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.shared.messages import MARKS

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    _Request: TypeAlias = ChatCompletionRequest | CompletionRequest

_StopReason: TypeAlias = int | str | None


@patching.replaces(patch_points.DERENDER_TOKENS)
def _drop_stop_token(
    stock: Callable[[list[int], str | None, _StopReason], tuple[list[int], _StopReason]],
    token_ids: list[int],
    finish_reason: str | None,
    stop_reason: _StopReason,
) -> tuple[list[int], _StopReason]:
    # This edits the list, since a stream's parser is given it again with each later chunk.
    stop_reason, token_ids[:] = messages.unpack_for_derender(stop_reason, token_ids)
    if stop_reason not in MARKS:
        return stock(token_ids, finish_reason, stop_reason)
    kept, _ = stock(token_ids, "stop", None)  # it may be reported as cut, though it has ended
    return kept, stop_reason


@patching.replaces(patch_points.DERENDER_TEXT)
def _decode_output(
    stock: Callable[[list[int], str | None, _StopReason, _Request | None], tuple[str, _StopReason]],
    token_ids: list[int],
    finish_reason: str | None,
    stop_reason: _StopReason,
    request: _Request | None,
) -> tuple[str, _StopReason]:
    stop_reason, token_ids = messages.unpack_for_derender(stop_reason, token_ids)
    if request is None or refusals.may_be_constrained(request):
        request = _stopping_only_at_the_end(request, len(token_ids))
    if stop_reason not in MARKS:
        return stock(token_ids, finish_reason, stop_reason, request)
    text, _ = stock(token_ids, "stop", None, request)
    return text, stop_reason


def _stopping_only_at_the_end(request: _Request | None, token_count: int) -> _Request:
    """Return a request under which only a stop string in the last token counts.

    The engine stops at the token in which a stop string counts, so all earlier tokens are text.
    vLLM looks for no stop string that ends within the first `min_tokens` tokens.
    """
    given = request or CompletionRequest.model_construct()
    return given.model_copy(update={"min_tokens": token_count - 1})
