"""Finds the schemas in a list of tools, in the form of OpenAI, Anthropic or MCP."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_structured_plugin.cli.files import InputError
from vllm_structured_plugin.cli.found import Found, GivenTool
from vllm_structured_plugin.common.json_types import Json, JsonObject

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_TYPES = ("function", "custom")
_ANY_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def is_tool(document: JsonObject) -> bool:
    if "type" in document:
        return document["type"] in _TYPES
    return "name" in document and any(key in document for key in _SCHEMA_KEYS)


def within(tools: list[Json], tool_choice: Json = None) -> Iterator[Found]:
    """Yield each tool that may be called. `tool_choice` is None outside a request."""
    for index, tool in enumerate(tools):
        # The chat API nests what the others have flat.
        fields = tool.get("function", tool.get("custom", tool)) if isinstance(tool, dict) else None
        if not isinstance(fields, dict):
            raise InputError(f"item {index} is not a tool")
        namespace_members = fields.get("tools")
        if isinstance(namespace_members, list):
            is_whole = _may_be_called(str(fields.get("name")), tool_choice)
            yield from within(namespace_members, _mode(tool_choice) if is_whole else tool_choice)
        elif "name" in fields:
            name = str(fields["name"])
            if _may_be_called(name, tool_choice):
                given = GivenTool(
                    name,
                    parameters=_parameters(fields, is_custom=tool.get("type") == "custom"),
                    grammar=_grammar(fields),
                    strict=fields.get("strict"),
                    is_demanded=_mode(tool_choice) != "auto",
                    is_custom_in_chat="custom" in tool,
                )
                yield Found.of_fields({})._replace(label=name, tool=given)
        elif tool.get("type", "function") in _TYPES:  # a built-in tool has no name or schema
            raise InputError(f'tool {index} has no "name"')


def _parameters(fields: JsonObject, *, is_custom: bool) -> Json:
    given = (fields[key] for key in _SCHEMA_KEYS if fields.get(key) is not None)
    return next(given, _ANY_INPUT if is_custom else None)


def _grammar(fields: JsonObject) -> JsonObject | None:
    tool_format = fields.get("format")
    if isinstance(tool_format, dict) and tool_format.get("type") == "grammar":
        return tool_format
    return None


def _mode(tool_choice: Json) -> Json:
    if isinstance(tool_choice, dict):
        return tool_choice.get("mode", tool_choice.get("type"))
    return tool_choice


def _may_be_called(name: str, tool_choice: Json) -> bool:
    if not isinstance(tool_choice, dict):
        return bool(tool_choice != "none")
    chosen = tool_choice.get("tools", [tool_choice.get("function", tool_choice)])
    if not isinstance(chosen, list):
        raise InputError('has a "tool_choice" whose "tools" is not a list')
    is_named = any(isinstance(entry, dict) and entry.get("name", name) == name for entry in chosen)
    return is_named and _mode(tool_choice) != "none"
