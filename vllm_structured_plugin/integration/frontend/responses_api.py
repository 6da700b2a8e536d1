"""What the Responses API needs beyond the other routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Concatenate, ParamSpec
from weakref import WeakKeyDictionary

from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputItem,
    ResponseOutputItemDoneEvent,
    ResponseOutputMessage,
)
from openai.types.responses.response import IncompleteDetails
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import Marks

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.context import ConversationContext
    from vllm.entrypoints.openai.responses.protocol import (
        ResponsesRequest,
        StreamingResponsesResponse,
    )
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.serve.engine.protocol import ErrorResponse
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams

_Rest = ParamSpec("_Rest")

# Of the responses in which any generation was shortened.
_marks: WeakKeyDictionary[ConversationContext, str] = WeakKeyDictionary()


def install() -> None:
    patching.wrap(Marks.SIMPLE_CONTEXT, _note_mark)
    patching.wrap(Marks.PARSABLE_CONTEXT, _note_mark)
    patching.wrap(Marks.HARMONY_CONTEXT, _note_mark)
    patching.wrap(Marks.FULL_RESPONSE, _mark_response)
    patching.wrap(Marks.STREAMED_RESPONSE, _mark_events)


@asynccontextmanager
async def withdrawn_on_error(
    serving: OpenAIServingResponses, request: ResponsesRequest
) -> AsyncIterator[None]:
    """A background response is stored and started already. If it is not answered, undo that."""
    task = serving.background_tasks.get(request.request_id)
    try:
        yield
    except BaseException:  # a refusal, or the client has gone without learning the response's id
        if task:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        for store in (serving.response_store, serving.msg_store, serving.event_store):
            store.pop(request.request_id, None)
        raise


async def _mark_response(
    stock: Callable[
        Concatenate[
            OpenAIServingResponses,
            ResponsesRequest,
            SamplingParams,
            AsyncIterator[ConversationContext],
            ConversationContext,
            _Rest,
        ],
        Awaitable[ResponsesResponse | ErrorResponse],
    ],
    serving: OpenAIServingResponses,
    request: ResponsesRequest,
    sampling_params: SamplingParams,
    result_generator: AsyncIterator[ConversationContext],
    context: ConversationContext,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> ResponsesResponse | ErrorResponse:
    """A response has no `stop_reason`, so its status says that the output was shortened."""
    response = await stock(
        serving, request, sampling_params, result_generator, context, *args, **kwargs
    )
    if isinstance(response, ResponsesResponse) and context in _marks:
        response.status = "incomplete"
        # A typed client would reject a reason of ours.
        details = {"reason": "max_output_tokens", "stop_reason": _marks[context]}
        response.incomplete_details = IncompleteDetails.model_validate(details)
        if response.output:
            _mark_item(response.output[-1])
    return response


async def _mark_events(
    stock: Callable[
        Concatenate[
            OpenAIServingResponses,
            ResponsesRequest,
            SamplingParams,
            AsyncIterator[ConversationContext | None],
            ConversationContext,
            _Rest,
        ],
        AsyncGenerator[StreamingResponsesResponse, None],
    ],
    serving: OpenAIServingResponses,
    request: ResponsesRequest,
    sampling_params: SamplingParams,
    result_generator: AsyncIterator[ConversationContext | None],
    context: ConversationContext,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> AsyncGenerator[StreamingResponsesResponse, None]:
    """An agent may run a call as soon as its item is done."""
    events = stock(serving, request, sampling_params, result_generator, context, *args, **kwargs)
    async with aclosing(events):
        async for event in events:
            if isinstance(event, ResponseOutputItemDoneEvent) and context in _marks:
                _mark_item(event.item)
            yield event


def _note_mark(
    stock: Callable[[ConversationContext, RequestOutput], None],
    context: ConversationContext,
    output: RequestOutput,
) -> None:
    for completion in output.outputs:
        if completion.stop_reason in messages.MARKS:
            _marks[context] = str(completion.stop_reason)
    stock(context, output)


def _mark_item(item: ResponseOutputItem) -> None:
    if isinstance(item, ResponseOutputMessage | ResponseFunctionToolCall):
        item.status = "incomplete"
