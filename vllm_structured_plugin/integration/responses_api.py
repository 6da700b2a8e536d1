"""Marks a steered output in the Responses API, which has no `stop_reason`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from vllm_structured_plugin.integration import seams, verdicts

_PACKAGE = "vllm.entrypoints.openai.responses"


def install() -> None:
    seams.require(f"{_PACKAGE}.protocol:IncompleteDetails")
    seams.wrap(
        f"{_PACKAGE}.serving:OpenAIServingResponses.responses_full_generator",
        _respond,
        *("self", "request", "sampling_params", "result_generator", "context"),
    )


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
    response = await stock(
        serving, request, sampling_params, result_generator, context, *args, **kwargs
    )
    outputs = getattr(getattr(context, "last_output", None), "outputs", ())
    if hasattr(response, "status") and any(o.stop_reason == verdicts.STEERED for o in outputs):
        details = seams.require(f"{_PACKAGE}.protocol:IncompleteDetails")
        response.status, response.incomplete_details = (
            "incomplete",
            details(reason="max_output_tokens"),
        )
    return response
