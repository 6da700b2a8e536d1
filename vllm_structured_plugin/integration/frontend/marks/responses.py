"""Reports a shortened output on `/v1/responses` by its status, since it has no `stop_reason`."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputItem,
    ResponseOutputItemDoneEvent,
    ResponseOutputMessage,
)
from openai.types.responses.response import IncompleteDetails
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.shared import messages

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.context import ConversationContext
    from vllm.entrypoints.openai.responses.protocol import StreamingResponsesResponse
    from vllm.entrypoints.serve.engine.protocol import ErrorResponse
    from vllm.outputs import RequestOutput

# This holds the mark of each response in which a generation was shortened.
_marks: WeakKeyDictionary[ConversationContext, str] = WeakKeyDictionary()


@patching.replaces(patch_points.FULL_RESPONSE)
async def _mark_response(
    stock: Callable[[ConversationContext], Awaitable[ResponsesResponse | ErrorResponse]],
    context: ConversationContext,
) -> ResponsesResponse | ErrorResponse:
    with _noting_marks(context):
        response = await stock(context)
    if isinstance(response, ResponsesResponse) and context in _marks:
        response.status = "incomplete"
        # A typed client would reject a reason of ours.
        details = {"reason": "max_output_tokens", "stop_reason": _marks[context]}
        response.incomplete_details = IncompleteDetails.model_validate(details)
        if response.output:
            _mark_item(response.output[-1])
    return response


@patching.replaces(patch_points.STREAMED_RESPONSE)
async def _mark_events(
    stock: Callable[[ConversationContext], AsyncGenerator[StreamingResponsesResponse, None]],
    context: ConversationContext,
) -> AsyncGenerator[StreamingResponsesResponse, None]:
    """Mark each item as it is done, since an agent may run a call at once."""
    with _noting_marks(context):
        async with aclosing(stock(context)) as events:
            async for event in events:
                if isinstance(event, ResponseOutputItemDoneEvent) and context in _marks:
                    _mark_item(event.item)
                yield event


@contextmanager
def _noting_marks(context: ConversationContext) -> Iterator[None]:
    """Record the marks of the context's outputs, since it does not keep their stop reasons."""
    append_output = context.append_output

    def note_mark(output: RequestOutput) -> None:
        for completion in output.outputs:
            if completion.stop_reason in messages.MARKS:
                _marks[context] = str(completion.stop_reason)
        append_output(output)

    vars(context)["append_output"] = note_mark
    try:
        yield
    finally:
        vars(context).pop("append_output", None)  # it would keep the context in a cycle


def _mark_item(item: ResponseOutputItem) -> None:
    if isinstance(item, ResponseOutputMessage | ResponseFunctionToolCall):
        item.status = "incomplete"
