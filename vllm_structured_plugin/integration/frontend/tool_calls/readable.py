"""Rewrites the tools that a parser sees while it reads calls.

Parsers look up an argument's type without checks. They follow no `$ref`, and repair no mistake.
"""

from __future__ import annotations

from collections.abc import Sequence

from openai.types.responses import FunctionTool
from vllm.entrypoints.generate.base.protocol import FunctionDefinition
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.tool_parsers.utils import Tool, get_function_tools

from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.frontend.tool_calls import requests
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request
from vllm_structured_plugin.integration.frontend.tool_calls.unions import Unions

# These parsers fail on a tool in the form of the Responses API.
_ONLY_FOR_CHAT = ("dots", "hy_v3", "hy_v4", "step3")


def request_for_parser(request: Request, name: str | None, unions: Unions | None) -> Request:
    request = requests.without_allowed_tools(request)
    if not request.tools:
        return request
    return request.model_copy(update={"tools": tools_for_parser(request.tools, name, unions)})


def tools_for_parser(tools: Sequence[Tool], name: str | None, unions: Unions | None) -> list[Tool]:
    """Return tools whose `properties` are safe to read. `unions` also spells out each type.

    Custom tools and the members of namespaces become functions, since some parsers skip them.
    """
    shown: list[Tool] = []
    for tool in tools:
        functions = get_function_tools([tool])
        if not functions:
            shown.append(tool)
        for function in functions:
            given = requests.definition(function)
            if given.parameters is None:
                shown.append(function)
                continue
            if unions:
                parameters = unions.for_parser(given.name, given.parameters)
            else:
                parameters = _with_readable_properties(given.parameters)
            shown.append(requests.redefined(function, parameters=parameters))
    if name in _ONLY_FOR_CHAT:
        return list(map(_as_in_chat, get_function_tools(shown)))
    return shown


def _as_in_chat(tool: Tool) -> Tool:
    if not isinstance(tool, FunctionTool):
        return tool
    function = FunctionDefinition(name=tool.name, parameters=tool.parameters)
    return ChatCompletionToolsParam(function=function)


def _with_readable_properties(parameters: Schema) -> Schema:
    """Return the schema with `properties` as an object of objects."""
    given = parameters.get("properties", {})
    if not isinstance(given, dict):
        return {**parameters, "properties": {}}
    properties = {key: schema if isinstance(schema, dict) else {} for key, schema in given.items()}
    if properties == given:
        return parameters
    return {**parameters, "properties": properties}
