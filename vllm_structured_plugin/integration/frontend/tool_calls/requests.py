"""Reads and sets the tools of a request, whether it came by the chat API or the Responses API."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from openai.types.responses import (
    CustomTool,
    FunctionTool,
    NamespaceTool,
    ToolChoiceAllowed,
    ToolChoiceCustom,
    ToolChoiceFunction,
)
from vllm.entrypoints.generate.base.protocol import FunctionDefinition
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionNamedToolChoiceParam,
    ChatCompletionRequest,
    ChatCompletionToolsParam,
)
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import Tool, get_function_tools

from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import FormatJson, Turn

Request: TypeAlias = ChatCompletionRequest | ResponsesRequest
AnyFunctionTool: TypeAlias = ChatCompletionToolsParam | FunctionTool


class Function(NamedTuple):
    name: str
    parameters: Schema
    is_enforced: bool


def definition(function: AnyFunctionTool) -> FunctionDefinition | FunctionTool:
    """Return a function's definition, which the chat API nests and the Responses API does not."""
    if isinstance(function, ChatCompletionToolsParam):
        return function.function
    return function


def redefined(
    function: AnyFunctionTool, *, parameters: Schema, strict: bool | None = None
) -> AnyFunctionTool:
    """Return a copy with other parameters. Without `strict`, it is as strict as the original."""
    changed = definition(function).model_copy()
    changed.parameters = parameters
    if strict is not None:
        changed.strict = strict
    if isinstance(changed, FunctionTool):
        return changed
    return function.model_copy(update={"function": changed})


def named_tool(request: Request) -> str | None:
    """Return the name in `tool_choice`, if there is one."""
    choice = request.tool_choice
    if isinstance(choice, ChatCompletionNamedToolChoiceParam):
        return choice.function.name
    if isinstance(choice, ToolChoiceFunction | ToolChoiceCustom):
        return choice.name
    return None


def is_call_demanded(request: Request) -> bool:
    """Return whether a function must be called. The server's own tools do not count."""
    return request.tool_choice == "required" or named_tool(request) is not None


def takes_one_call(request: Request) -> bool:
    return request.parallel_tool_calls is False or named_tool(request) is not None


def callable_functions(request: Request) -> list[Function]:
    """Return the functions that the model may call. Use it within `marking.marked_tools`."""
    chosen = named_tool(request)
    definitions = map(definition, get_function_tools(request.tools or ()))
    return [
        Function(function.name, function.parameters or {}, is_enforced=bool(function.strict))
        for function in definitions
        if chosen is None or function.name == chosen
    ]


def callable_names(request: Request) -> list[str]:
    return [function.name for function in callable_functions(request)]


def without_allowed_tools(request: Request) -> Request:
    """Return a request that offers only its `allowed_tools`, which vLLM's parsers do not read."""
    if not isinstance(request, ResponsesRequest):
        return request
    choice = request.tool_choice
    if not isinstance(choice, ToolChoiceAllowed):
        return request
    tools = _allowed_tools(request.tools, choice)
    mode = "none" if choice.mode == "auto" and not tools else choice.mode
    return request.model_copy(update={"tools": tools, "tool_choice": mode})


def _allowed_tools(tools: Sequence[Tool], choice: ToolChoiceAllowed) -> list[Tool]:
    """Return the tools and namespace members that are named. A nameless entry allows a type."""
    names = {reference["name"] for reference in choice.tools if "name" in reference}
    types = {reference.get("type") for reference in choice.tools if "name" not in reference}

    def is_allowed(tool: Tool) -> bool:
        if tool.type in types:
            return True
        return isinstance(tool, FunctionTool | CustomTool | NamespaceTool) and tool.name in names

    allowed = [tool for tool in tools if is_allowed(tool)]
    for tool in tools:
        if isinstance(tool, NamespaceTool) and not is_allowed(tool):
            members = [member for member in tool.tools if member.name in names]
            if members:
                allowed.append(tool.model_copy(update={"tools": members}))
    return allowed


def copy_tools(source: Request, target: Request) -> None:
    """Give a request the `tools` and `tool_choice` of a copy of it."""
    for field in ("tools", "tool_choice"):  # their types differ by API
        setattr(target, field, getattr(source, field))


@contextmanager
def with_tools_of(request: Request, stand_in: Request) -> Iterator[None]:
    """Give the request the `tools` and `tool_choice` of a changed copy, within the block."""
    if not request.tools:
        yield
        return
    original = request.model_copy()
    copy_tools(stand_in, request)
    try:
        yield
    finally:
        copy_tools(original, request)


def set_tag(request: Request, tag_format: FormatJson, turn: Turn | None = None) -> None:
    """Make a structural tag the request's only constraint. With a `turn`, it covers reasoning."""
    if turn is not None:
        request._grammar_from_parser = True
    tag = json.dumps({"type": "structural_tag", "format": tag_format})
    request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
    if isinstance(request, ResponsesRequest):
        request._parser_structured_outputs = None
        if request.text is not None and request.text.format is not None:
            request.text = None
    else:
        request.response_format = None
