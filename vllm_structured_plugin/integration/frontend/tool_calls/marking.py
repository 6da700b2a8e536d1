"""Marks the schemas that a parser sees while it writes a constraint, and sets their `strict`.

The client's own are restored afterwards, so that no prompt, echo or parse sees a mark.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from openai.types.responses import (
    CustomTool,
    NamespaceTool,
    ResponseToolSearchOutputItem,
    ToolChoiceCustom,
    ToolChoiceFunction,
)
from openai.types.shared.custom_tool_input_format import Grammar
from vllm.entrypoints.generate.base.protocol import AnyResponseFormat, ResponseFormat
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import Tool, get_function_tools

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags, requests
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.requests import AnyFunctionTool, Request


def marked_tools(
    request: Request, level: ToolStrictLevel, tag_model: str | None
) -> AbstractContextManager[None]:
    """Mark each function within the block, and make it `strict` if it is to be enforced.

    `tag_model` is vLLM's name for the tag that the parser writes, if it writes one.
    """
    plain = requests.without_allowed_tools(request)
    is_demanded = requests.is_call_demanded(plain)

    def is_enforced(function: AnyFunctionTool) -> bool:
        if level >= ToolStrictLevel.PARAMETER:
            return True
        strict = requests.definition(function).strict
        return is_demanded if strict is None else strict

    shown: list[Tool] = []
    for tool in plain.tools or ():
        functions = get_function_tools([tool])
        if not functions:
            shown.append(tool)
        # vLLM makes one function of each member of a namespace.
        members = tool.tools if isinstance(tool, NamespaceTool) else [tool]
        for function, member in zip(functions, members, strict=False):
            if isinstance(member, CustomTool) and (grammar := _grammar_of(member, request)):
                shown.append(_with_grammar(function, grammar))
            else:
                shown.append(_marked_tool(function, tag_model, is_enforced=is_enforced(function)))
    choice = plain.tool_choice or "auto"
    if isinstance(choice, ToolChoiceCustom):  # the tool is a function by now
        choice = ToolChoiceFunction(type="function", name=choice.name)
    marked = plain.model_copy(update={"tools": shown, "tool_choice": choice})
    return requests.with_tools_of(request, marked)


def _grammar_of(tool: CustomTool, request: Request) -> Grammar | None:
    """A deferred tool may get its grammar only when it is loaded, which vLLM does not note."""
    definitions = [tool]
    if tool.defer_loading and isinstance(request, ResponsesRequest):
        for item in request.input:
            if isinstance(item, ResponseToolSearchOutputItem):
                definitions += (
                    loaded
                    for loaded in item.tools
                    if isinstance(loaded, CustomTool) and loaded.name == tool.name
                )
    formats = (definition.format for definition in reversed(definitions))
    return next((given for given in formats if isinstance(given, Grammar)), None)


def _with_grammar(function: AnyFunctionTool, grammar: Grammar) -> AnyFunctionTool:
    """Make a custom tool strict, whatever the `tool_choice`, since a grammar is a demand."""
    tool = marks.CustomTool(requests.definition(function).name, grammar.syntax, grammar.definition)
    return requests.redefined(function, parameters=marks.as_custom_tool(tool), strict=True)


def _marked_tool(
    function: AnyFunctionTool, tag_model: str | None, *, is_enforced: bool
) -> AnyFunctionTool:
    given = requests.definition(function)
    parameters = given.parameters
    if tag_model == "glm_4_7" and not is_enforced and not _has_plain_properties(parameters):
        parameters = None
    marked = marks.as_tool(parameters, marks.Tool(given.name, strict=given.strict is True))
    return requests.redefined(function, parameters=marked, strict=is_enforced)


def _has_plain_properties(parameters: Schema | None) -> bool:
    """Return whether GLM's builder, which checks nothing, can read the types and enums."""
    properties = (parameters or {}).get("properties")
    return isinstance(properties, dict) and all(map(_is_plain_property, properties.values()))


def _is_plain_property(schema: Json) -> bool:
    if not isinstance(schema, dict):
        return False
    if "enum" in schema and not (isinstance(schema["enum"], list) and schema["enum"]):
        return False
    declared = schema.get("type")
    types = declared if isinstance(declared, list) else [declared]
    return all(isinstance(name, str | None) for name in types)


@contextmanager
def marked_answer(request: ChatCompletionRequest) -> Iterator[None]:
    """Mark the answer's schema within the block, for a parser that writes a grammar."""
    own_constraint = request.structured_outputs
    own_format = request.response_format
    marked_constraint = _marked_constraint(own_constraint)
    marked_format = _marked_response_format(own_format)
    request.structured_outputs = marked_constraint
    request.response_format = marked_format
    try:
        yield
    finally:
        # A field that the parser has replaced holds its grammar, and stays.
        if request.structured_outputs is marked_constraint:
            request.structured_outputs = own_constraint
        if request.response_format is marked_format:
            request.response_format = own_format


def _marked_constraint(
    constraint: StructuredOutputsParams | None,
) -> StructuredOutputsParams | None:
    schema = _schema_of(constraint)
    if constraint is None or schema is None:
        return constraint
    marked = copy.copy(constraint)
    marked.json = marks.as_answer(schema)
    return marked


def _marked_response_format(given: AnyResponseFormat | None) -> AnyResponseFormat | None:
    if not isinstance(given, ResponseFormat) or given.json_schema is None:
        return given
    schema = given.json_schema.json_schema
    if not schema:
        return given
    wrapper = given.json_schema.model_copy()
    wrapper.json_schema = marks.as_answer(schema)
    wrapper.strict = True  # or else Mistral's parser would ask for any object or array instead
    return given.model_copy(update={"json_schema": wrapper})


def with_marked_answer(tag: str, asked: StructuredOutputsParams | None) -> str:
    """Return the tag, with a mark wherever a parser has put the client's own schema."""
    answer = _schema_of(asked)
    if answer is None:
        return tag

    def mark(part: FormatJson, schema: Schema) -> FormatJson:
        if schema != answer:
            return part
        return {**part, "json_schema": marks.as_answer(schema)}

    return json.dumps(call_tags.replacing_schemas(tag, mark))


def _schema_of(constraint: StructuredOutputsParams | None) -> Schema | None:
    """Return the constraint's JSON Schema, if it has one that is an object and not empty."""
    if constraint is None:
        return None
    schema = constraint.json
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):  # then no parser can read it either
            schema = json.loads(schema)
    return schema if isinstance(schema, dict) and schema else None
