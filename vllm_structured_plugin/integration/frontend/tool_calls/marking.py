"""The tools that a parser is shown while it writes a constraint: marked, with `strict` pinned."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeAlias

from openai.types.responses import ToolChoiceAllowed, ToolChoiceCustom, ToolChoiceFunction
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionNamedToolChoiceParam,
    ChatCompletionRequest,
)
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import Tool as VllmTool
from vllm.tool_parsers.utils import get_function_tools

from vllm_structured_plugin import marks
from vllm_structured_plugin.marks import Schema
from vllm_structured_plugin.schema import argument_types

Request: TypeAlias = ChatCompletionRequest | ResponsesRequest


class Function(NamedTuple):
    name: str
    parameters: Schema
    is_enforced: bool


def is_call_demanded(request: Request) -> bool:
    """Of a function, that is. A choice of one of the server's own tools is not ours to enforce."""
    return request.tool_choice == "required" or named_tool(request) is not None


def named_tool(request: Request) -> str | None:
    choice = request.tool_choice
    if isinstance(choice, ChatCompletionNamedToolChoiceParam):
        return str(choice.function.name)
    return choice.name if isinstance(choice, ToolChoiceFunction | ToolChoiceCustom) else None


def callable_functions(request: Request) -> list[Function]:
    """Of a request whose tools are marked."""
    definitions = map(_definition, get_function_tools(request.tools or ()))
    return [
        Function(definition.name, definition.parameters, bool(definition.strict))
        for definition in definitions
        if named_tool(request) in (None, definition.name)
    ]


def with_plain_choice(request: Request) -> Request:
    """vLLM's parsers know no `allowed_tools`. It means the same as offering only those."""
    choice = request.tool_choice
    if not isinstance(choice, ToolChoiceAllowed):
        return request
    names = {reference.get("name") for reference in choice.tools}
    types = {reference.get("type") for reference in choice.tools if "name" not in reference}
    tools = [
        tool
        for tool in request.tools
        if tool.type in types or getattr(tool, "name", None) in names - {None}
    ]
    for namespace in request.tools:
        if namespace.type == "namespace" and namespace not in tools:
            members = [member for member in namespace.tools if member.name in names]
            tools += [namespace.model_copy(update={"tools": members})] if members else []
    mode = "none" if choice.mode == "auto" and not tools else choice.mode
    return request.model_copy(update={"tools": tools, "tool_choice": mode})


def for_parsing(request: Request, *, with_types: bool) -> Request:
    request = with_plain_choice(request)
    if not request.tools:
        return request
    return request.model_copy(update={"tools": readable(request.tools, with_types=with_types)})


def readable(tools: list[VllmTool], *, with_types: bool) -> list[VllmTool]:
    """Parsers look up an argument's type without checks, and follow no `$ref` or slip."""
    mend = argument_types.spelled_out if with_types else _with_readable_properties

    def mended(tool: VllmTool) -> VllmTool:
        if tool.type == "namespace":
            return tool.model_copy(update={"tools": [*map(mended, tool.tools)]})
        parameters = getattr(_definition(tool), "parameters", None)
        return _updated(tool, parameters=mend(parameters)) if isinstance(parameters, dict) else tool

    return [*map(mended, tools)]


@contextmanager
def marked_tools(request: Request, level: ToolStrictLevel, tag_model: str | None) -> Iterator[None]:
    """The client's own come back afterwards, so that no prompt, echo or parse sees a mark."""
    tools, choice = request.tools, request.tool_choice
    plain = with_plain_choice(request)
    is_demanded = is_call_demanded(plain)
    shown = []
    for tool in plain.tools or ():
        # Harmony shows the model no namespaces.
        is_hidden = tag_model == "harmony" and tool.type == "namespace"
        functions = [] if is_hidden else get_function_tools([tool])
        for function in functions:
            strict = _definition(function).strict
            is_enforced = (
                strict is True
                or (strict is None and is_demanded)
                or level >= ToolStrictLevel.PARAMETER
            )
            shown.append(_marked(function, is_enforced, tag_model))
        if not functions:
            shown.append(tool)
    if tools:
        request.tools, request.tool_choice = shown, plain.tool_choice or "auto"
    try:
        yield
    finally:
        if tools:
            request.tools, request.tool_choice = tools, choice


@contextmanager
def marked_answer(request: ChatCompletionRequest) -> Iterator[None]:
    """For a parser that writes a grammar. What it leaves in the request loses the mark again."""
    own, form = request.structured_outputs, request.response_format
    marked_own, marked_form = own, form
    if isinstance(schema := schema_of(own), dict) and schema:
        marked_own = copy.copy(own)
        marked_own.json = marks.as_answer(schema)
    if (wrapper := getattr(form, "json_schema", None)) and wrapper.json_schema:
        # Unless it is strict, Mistral's parser would ask for any object or array instead.
        fields = {"json_schema": marks.as_answer(wrapper.json_schema), "strict": True}
        wrapper = wrapper.model_copy(update=fields)
        marked_form = form.model_copy(update={"json_schema": wrapper})
    request.structured_outputs, request.response_format = marked_own, marked_form
    try:
        yield
    finally:
        if request.structured_outputs is marked_own:
            request.structured_outputs = own
        if request.response_format is marked_form:
            request.response_format = form


def schema_of(constraint: StructuredOutputsParams | None) -> object:
    schema = constraint and constraint.json
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):  # then no parser can read it either
            return json.loads(schema)
    return schema


def with_marked_answer(tag: str, answer: object) -> str:
    """The tag, with a mark wherever a parser has put the answer's schema in it."""

    def mark(node: Schema) -> Schema:
        schema = node.get("json_schema")
        if node.get("type") == "json_schema" and isinstance(schema, dict) and schema == answer:
            return {**node, "json_schema": marks.as_answer(schema)}
        return node

    return json.dumps(json.loads(tag, object_hook=mark))


def _definition(function: VllmTool) -> VllmTool:
    """The chat API nests what the Responses API has flat."""
    return getattr(function, "function", function)


def _marked(function: VllmTool, is_enforced: bool, tag_model: str | None) -> VllmTool:
    given = _definition(function)
    parameters = given.parameters
    if tag_model == "glm_4_7" and not is_enforced and not _has_plain_properties(parameters):
        parameters = None
    parameters = marks.as_tool(parameters, marks.Tool(given.name, given.strict is True))
    return _updated(function, parameters=parameters, strict=is_enforced)


def _with_readable_properties(parameters: Schema) -> Schema:
    given = parameters.get("properties", {})
    pairs = given.items() if isinstance(given, dict) else ()
    properties = {key: schema if isinstance(schema, dict) else {} for key, schema in pairs}
    return parameters if properties == given else {**parameters, "properties": properties}


def _updated(function: VllmTool, **fields: object) -> VllmTool:
    given = _definition(function)
    definition = given.model_copy(update=fields)
    if given is function:
        return definition
    return function.model_copy(update={"function": definition})


def _has_plain_properties(parameters: Schema | None) -> bool:
    """GLM's builder reads the types and enums of a tool that is not enforced, without checks."""
    properties = (parameters or {}).get("properties")
    if not isinstance(properties, dict):
        return False
    for schema in properties.values():
        if not isinstance(schema, dict):
            return False
        values, types = schema.get("enum", [None]), schema.get("type")
        if not (values and isinstance(values, list)):
            return False
        types = types if isinstance(types, list) else [types]
        if not all(isinstance(name, str | None) for name in types):
            return False
    return True
