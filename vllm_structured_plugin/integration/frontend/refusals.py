"""Refuses a request over HTTP that would be served with a part of its constraint ignored.

That is so where a feature is lost, or there is no tool parser. This must work whatever else has
changed in vLLM, so it knows a request only by the fields of the public API.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.errors import excerpt
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.shared import metrics
from vllm_structured_plugin.integration.shared.messages import MARKS

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.protocol import ErrorResponse
    from vllm.entrypoints.serve.engine.serving import BaseServing

# Each key is a word in the name of the handler's module.
_MARKS_BY_ROUTE = {
    "responses": features.RESPONSES_MARKS,
    "anthropic": features.ANTHROPIC_MARKS,
}


def may_be_constrained(request: object) -> bool:
    return _has_constraint(request) or _offers_tools(request)


@patching.replaces(patch_points.CHECK_MODEL)
async def _check_request(
    stock: Callable[[BaseServing, object], Awaitable[ErrorResponse | None]],
    serving: BaseServing,
    request: object,
) -> ErrorResponse | None:
    if error := await stock(serving, request):
        return error
    route = type(serving).__module__
    if "tokenize" in route:  # it takes tools, but generates nothing
        return None
    reason = (
        _lost_tools(request)
        or _missing_tool_parser(serving, request)
        or _lost_beam_search(request)
        or _lost_derender(route, request)
        or _lost_marks(route, request)
    )
    if reason is None:
        _keep_schema_without_tool_calls(request)
        return None
    stats = Stats()
    stats.count("refusals/unsupported")
    metrics.publish(stats.drain(), metrics.FRONT_END)
    return serving.create_error_response(f"Structured output refused. {reason}")


def _lost_tools(request: object) -> str | None:
    if not _offers_tools(request):
        return None
    for feature in (features.TOOL_CALLS, *features.PARSERS):
        if loss := installation.loss_if_in_use(feature):
            return f"Tool calls cannot be enforced, since {loss}."
    return None


def _missing_tool_parser(serving: object, request: object) -> str | None:
    """Return why a tool's demand is refused on /v1/responses, which vLLM serves with no parser."""
    if "responses" not in type(serving).__module__ or not _offers_tools(request):
        return None
    parser = getattr(serving, "parser", serving)  # if vLLM renames either, nothing is refused
    if parser is not None and getattr(parser, "tool_parser_cls", parser) is not None:
        return None
    # Otherwise no call is returned, so none can break its schema.
    is_call_expected = getattr(request, "tool_choice", None) not in (None, "auto")
    is_call_expected |= getattr(serving, "use_harmony", False)
    for entry in getattr(request, "tools", ()):
        for tool in getattr(entry, "tools", None) or [entry]:  # a namespace has members
            has_grammar = getattr(getattr(tool, "format", None), "type", None) == "grammar"
            if has_grammar or (is_call_expected and getattr(tool, "strict", False)):
                return (
                    f'The tool "{excerpt(tool.name)}" cannot be enforced, since the server runs '
                    "without --enable-auto-tool-choice and --tool-call-parser."
                )
    return None


def _keep_schema_without_tool_calls(request: object) -> None:
    """Make the schema strict, or Mistral's unpatched parser would accept any JSON instead."""
    schema = getattr(getattr(request, "response_format", None), "json_schema", None)
    if schema is not None and installation.loss_of(features.TOOL_CALLS):
        schema.strict = True


def _lost_beam_search(request: object) -> str | None:
    if not (getattr(request, "use_beam_search", False) and may_be_constrained(request)):
        return None
    loss = installation.loss_of(features.ONLINE_BEAM_SEARCH)
    return loss and f"A beam search cannot be constrained, since {loss}."


def _lost_derender(route: str, request: object) -> str | None:
    if "derender" not in route:
        return None
    chat = getattr(request, "chat_request", None)
    original = chat or getattr(request, "completion_request", None)
    if original is not None and not may_be_constrained(original):
        return None
    loss = installation.loss_of(features.DERENDER)
    return loss and f"An output that may be constrained cannot be derendered, since {loss}."


def _lost_marks(route: str, request: object) -> str | None:
    """Return why an option is refused on a route that cannot mark a shortened answer.

    If the request sets neither option, turn the server's defaults off for it.
    """
    feature = next((_MARKS_BY_ROUTE[word] for word in _MARKS_BY_ROUTE if word in route), None)
    loss = feature and installation.loss_of(feature)
    if not loss:
        return None
    given = getattr(request, "vllm_xargs", None) or {}
    for option in MARKS:
        if given.get(option):
            return f'"{option}" does not work on this route, since {loss}.'
    request.vllm_xargs = given | dict.fromkeys(MARKS, False)  # type: ignore[attr-defined]
    return None


def _offers_tools(request: object) -> bool:
    return bool(getattr(request, "tools", None)) and getattr(request, "tool_choice", "") != "none"


def _has_constraint(request: object) -> bool:
    format_type = getattr(getattr(request, "response_format", None), "type", "text")
    return format_type != "text" or getattr(request, "structured_outputs", None) is not None
