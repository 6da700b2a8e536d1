"""What the Responses API needs beyond the other routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm.entrypoints.openai.responses.context import ConversationContext, SimpleContext
from vllm.entrypoints.openai.responses.protocol import (  # type: ignore[attr-defined]
    IncompleteDetails,  # OpenAI's, which vLLM does not declare that it exports
    ResponsesResponse,
)

from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.serve.engine.protocol import ErrorResponse
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams

_Rest = ParamSpec("_Rest")


def install() -> None:
    patching.wrap(FrontEnd.FULL_RESPONSE, _mark_if_steered)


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


async def _mark_if_steered(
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
    """A response has no `stop_reason`, so its status says that the output was steered."""
    response = await stock(
        serving, request, sampling_params, result_generator, context, *args, **kwargs
    )
    if isinstance(response, ResponsesResponse) and _was_steered(context):
        response.status = "incomplete"
        response.incomplete_details = IncompleteDetails(reason="max_output_tokens")
    return response


def _was_steered(context: ConversationContext) -> bool:
    if not isinstance(context, SimpleContext):
        return False  # the others do not keep the engine's output
    last: RequestOutput | None = context.last_output
    if last is None:
        return False
    return any(output.stop_reason == messages.STEERED for output in last.outputs)
