"""What the Responses API needs beyond the other routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from vllm.entrypoints.openai.responses.protocol import IncompleteDetails

from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses


def install() -> None:
    patching.wrap(FrontEnd.FULL_RESPONSE, _respond)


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


async def _respond(
    stock: Callable[..., Awaitable[Any]],
    serving: Any,
    request: Any,
    sampling_params: Any,
    result_generator: Any,
    context: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Marks a steered output, as there is no `stop_reason` to do it in."""
    response = await stock(
        serving, request, sampling_params, result_generator, context, *args, **kwargs
    )
    outputs = getattr(getattr(context, "last_output", None), "outputs", ())
    if hasattr(response, "status") and any(o.stop_reason == messages.STEERED for o in outputs):
        response.status, response.incomplete_details = (
            "incomplete",
            IncompleteDetails(reason="max_output_tokens"),
        )
    return response
