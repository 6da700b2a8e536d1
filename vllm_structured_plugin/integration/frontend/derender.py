"""Has `derender` make the same text of an output's tokens as the server that generated them.

On its own it takes a mark for a stop string, cuts at the first stop string in the text, and knows
nothing of the repeats that are to be dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import refusals
from vllm_structured_plugin.integration.frontend.streams.detokenizer import without_cuts
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.shared.messages import MARKS

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    _Request: TypeAlias = ChatCompletionRequest | CompletionRequest

_StopReason: TypeAlias = int | str | None


def install() -> None:
    patching.wrap(patch_points.DERENDER_TOKENS, _drop_stop_token)
    patching.wrap(patch_points.DERENDER_TEXT, _decode_output)


def _drop_stop_token(
    stock: Callable[[str | None, _StopReason], tuple[list[int], _StopReason]],
    finish_reason: str | None,
    stop_reason: _StopReason,
) -> tuple[list[int], _StopReason]:
    if stop_reason not in MARKS:
        return stock(finish_reason, stop_reason)
    kept, _ = stock(finish_reason and "stop", None)  # it may be reported as cut, though it ended
    return kept, stop_reason


def _decode_output(
    stock: Callable[[list[int], str | None, _StopReason, _Request | None], tuple[str, _StopReason]],
    token_ids: list[int],
    finish_reason: str | None,
    stop_reason: _StopReason,
    request: _Request | None,
) -> tuple[str, _StopReason]:
    news = messages.unpack_for_derender(stop_reason)
    if request is None or refusals.may_be_constrained(request):
        request = _stopping_only_at_the_end(request, len(token_ids))
    if news.stop_reason in MARKS:
        text, _ = stock(token_ids, "stop", None, request)
        stop_reason = news.stop_reason
    else:
        text, stop_reason = stock(token_ids, finish_reason, news.stop_reason, request)
    cuts = _spans(news.cuts, token_ids, lambda tokens: stock(tokens, None, None, None)[0])
    return without_cuts(text, 0, len(text), cuts), stop_reason


def _spans(
    cuts: messages.Cuts, token_ids: list[int], decode: Callable[[list[int]], str]
) -> list[tuple[int, int]]:
    """In characters. Each stretch of tokens is decoded after the one before it, for its context."""
    counts = sorted({0, *(position.tokens for cut in cuts for position in cut)})
    lengths = {0: 0}  # of the text of so many tokens
    context = 0
    for first, end in pairwise(counts):
        added = len(decode(token_ids[context:end])) - len(decode(token_ids[context:first]))
        lengths[end] = lengths[first] + added
        context = first
    return [
        (lengths[start.tokens] + start.characters, lengths[end.tokens] + end.characters)
        for start, end in cuts
    ]


def _stopping_only_at_the_end(request: _Request | None, token_count: int) -> _Request:
    """The engine stops in the token in which a stop string counts, so all before it are text.

    vLLM looks for no stop string that ends within the first `min_tokens` tokens.
    """
    given = request or CompletionRequest.model_construct()
    return given.model_copy(update={"min_tokens": token_count - 1})
