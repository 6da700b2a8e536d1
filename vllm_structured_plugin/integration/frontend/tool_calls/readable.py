"""Rewrites the tools that a parser sees while it reads calls.

Parsers look up an argument's type without checks. They follow no `$ref`, and repair no mistake.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from openai.types.responses import FunctionTool, NamespaceTool, ToolSearchTool
from openai.types.responses.namespace_tool import ToolFunction
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.tool_parsers.utils import Tool

from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.compiler.schema.read import argument_types
from vllm_structured_plugin.integration.frontend.tool_calls import requests
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

_Rewrite = Callable[[Schema], Schema]
_Flat = TypeVar("_Flat", ToolFunction, ToolSearchTool)


def request_for_parser(request: Request, *, with_types: bool) -> Request:
    request = requests.without_allowed_tools(request)
    if not request.tools:
        return request
    tools = tools_for_parser(request.tools, with_types=with_types)
    return request.model_copy(update={"tools": tools})


def tools_for_parser(tools: Sequence[Tool], *, with_types: bool) -> list[Tool]:
    """Return tools whose `properties` are safe to read. `with_types` also spells out each type."""
    rewrite = argument_types.spelled_out if with_types else _with_readable_properties
    return [_rewritten(tool, rewrite) for tool in tools]


def _rewritten(tool: Tool, rewrite: _Rewrite) -> Tool:
    if isinstance(tool, ChatCompletionToolsParam | FunctionTool):
        parameters = requests.definition(tool).parameters
        if parameters is None:
            return tool
        return requests.redefined(tool, parameters=rewrite(parameters))
    if isinstance(tool, NamespaceTool):
        members = [
            _rewritten_if_object(member, rewrite) if isinstance(member, ToolFunction) else member
            for member in tool.tools
        ]
        return tool.model_copy(update={"tools": members})
    if isinstance(tool, ToolSearchTool):
        return _rewritten_if_object(tool, rewrite)
    return tool


def _rewritten_if_object(tool: _Flat, rewrite: _Rewrite) -> _Flat:
    """Rewrite a tool's parameters, unless they are another JSON value, as its API allows."""
    if not isinstance(tool.parameters, dict):
        return tool
    return tool.model_copy(update={"parameters": rewrite(tool.parameters)})


def _with_readable_properties(parameters: Schema) -> Schema:
    """Return the schema with `properties` as an object of objects."""
    given = parameters.get("properties", {})
    if not isinstance(given, dict):
        return {**parameters, "properties": {}}
    properties = {key: schema if isinstance(schema, dict) else {} for key, schema in given.items()}
    if properties == given:
        return parameters
    return {**parameters, "properties": properties}
