"""Mark a schema as a tool's or as the answer's, so that it is still known inside a constraint.

vLLM's parsers embed schemas in one tag, list or grammar, and only that text reaches the compiler.
The mark is a `$comment`, which every parser passes on and every other reader ignores.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

Schema: TypeAlias = dict[str, object]

_STRICT = "structured_plugin strict tool: "
_NOT_STRICT = "structured_plugin tool: "
_ANSWER = "structured_plugin answer"
_CUSTOM = "structured_plugin custom tool: "
_MARK_IN_JSON = re.compile(r'(?<!\\)"structured_plugin (?:[^"\\]|\\.)*+"')


class Tool(NamedTuple):
    name: str
    strict: bool  # whether the client asked for it; if not, its schema is never refused


class CustomTool(NamedTuple):
    """A custom tool has one argument, `input`, which must match its grammar."""

    name: str
    syntax: Literal["lark", "regex"]
    grammar: str


def as_custom_tool(tool: CustomTool) -> Schema:
    """Return the parameters that vLLM gives a custom tool, with the grammar in their mark."""
    return {
        "type": "object",
        "properties": {"input": {"type": "string"}},
        "required": ["input"],
        "additionalProperties": False,
        "$comment": _CUSTOM + json.dumps(tool),
    }


def custom_tool_of(schema: object) -> CustomTool | None:
    comment = _comment(schema)
    if comment.startswith(_CUSTOM):
        with suppress(ValueError, RecursionError):  # a client's own comment may look like a mark
            match json.loads(comment.removeprefix(_CUSTOM)):
                case [str(name), "lark" | "regex" as syntax, str(grammar)]:
                    return CustomTool(name, syntax, grammar)
    return None


def as_tool(parameters: Schema | None, tool: Tool) -> Schema:
    """Return a marked copy. A tool without parameters takes an empty object."""
    schema = parameters or {"type": "object", "properties": {}}
    prefix = _STRICT if tool.strict else _NOT_STRICT
    return {**schema, "$comment": prefix + tool.name}


def as_answer(schema: Schema) -> Schema:
    """Return a marked copy. Unmarked, a schema in a tag is taken for a tool's arguments."""
    return {**schema, "$comment": _ANSWER}


def tool_of(schema: object) -> Tool | None:
    """Return the tool that the schema is marked with, if any."""
    comment = _comment(schema)
    if custom := custom_tool_of(schema):
        return Tool(custom.name, strict=True)
    if comment.startswith(_STRICT):
        return Tool(comment.removeprefix(_STRICT), strict=True)
    if comment.startswith(_NOT_STRICT):
        return Tool(comment.removeprefix(_NOT_STRICT), strict=False)
    return None


def is_answer(schema: object) -> bool:
    return _comment(schema) == _ANSWER


def has_non_strict_tool(text: str) -> bool:
    """Return whether the text of a constraint holds a marked tool that is not strict."""
    return _NOT_STRICT in text


def tools_in(text: str) -> set[str]:
    """Return the names of the tools whose marks a constraint's text holds."""
    tools = []
    for string in _MARK_IN_JSON.findall(text):
        with suppress(ValueError):  # in a client's grammar, it need not be JSON
            tools.append(tool_of({"$comment": json.loads(string)}))
    return {tool.name for tool in tools if tool}


def _comment(schema: object) -> str:
    comment = schema.get("$comment") if isinstance(schema, dict) else None
    return comment if isinstance(comment, str) else ""
