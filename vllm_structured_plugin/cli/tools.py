"""Finds the schemas in a list of tools, in the form of OpenAI, Anthropic or MCP."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_structured_plugin.cli.files import InputError
from vllm_structured_plugin.cli.found import Found
from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.common.json_types import Json, JsonObject

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_GRAMMAR = Problem("unsupported", "A custom tool's grammar cannot be enforced.")


def is_tool(document: JsonObject) -> bool:
    if "type" in document:
        return bool(document["type"] == "function")
    return "name" in document and any(key in document for key in _SCHEMA_KEYS)


def within(tools: list[Json], tool_choice: Json = None) -> Iterator[Found]:
    """Yield each tool's schema. `tool_choice` is the request's, or None outside a request."""
    for index, tool in enumerate(tools):
        # The chat API nests what the others have flat.
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise InputError(f"item {index} is not a tool")
        namespace_members = function.get("tools")
        if isinstance(namespace_members, list):
            yield from within(namespace_members, tool_choice)
        elif _has_grammar(function) and tool_choice != "none":
            yield Found.of_fields({})._replace(label=str(function.get("name")), refusal=_GRAMMAR)
        elif "name" in function:
            yield _of_function(function, tool_choice)
        elif tool.get("type", "function") == "function":  # a built-in tool has no name or schema
            raise InputError(f'tool {index} has no "name"')


def _has_grammar(tool: JsonObject) -> bool:
    tool_format = tool.get("format")
    return isinstance(tool_format, dict) and tool_format.get("type") == "grammar"


def _of_function(function: JsonObject, tool_choice: Json) -> Found:
    name = str(function["name"])
    strict = function.get("strict")
    is_sent = _is_sent(name, strict, tool_choice)
    schema = next((function[key] for key in _SCHEMA_KEYS if function.get(key) is not None), None)
    if isinstance(schema, dict | None):
        # A tool that is not sent cannot get its request refused, so it is not read as strict.
        schema = marks.as_tool(schema, marks.Tool(name, strict is True and is_sent))
    return Found.of_schema(schema)._replace(label=name, is_only_offered=not is_sent)


def _is_sent(name: str, strict: Json, tool_choice: Json) -> bool:
    """Return whether the server would put the tool's schema into the request's constraint.

    The server decides that in `integration/frontend/tool_calls/marking.py`, from vLLM's request
    classes. `check` must not load those, so this says it again for plain JSON: change the two
    together. `--tool-strict-level` is applied by the caller.
    """
    mode = tool_choice
    if isinstance(tool_choice, dict):
        chosen = tool_choice.get("function", tool_choice)
        if isinstance(chosen, dict) and chosen.get("name", name) != name:
            return False  # the request names another tool
        mode = tool_choice.get("mode", tool_choice.get("type"))
    if mode is None:  # outside a request
        return True
    if mode == "none":
        return False
    if mode == "auto":
        return strict is True
    return strict is not False  # a call is demanded
