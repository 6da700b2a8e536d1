"""Mark a schema as a tool's or as the answer's, so that it is still known inside a constraint.

vLLM's parsers embed schemas in one tag, list or grammar, and only that text reaches the compiler.
The mark is a `$comment`, which every parser passes on and every other reader ignores.
"""

from __future__ import annotations

import json
from typing import NamedTuple, TypeAlias

Schema: TypeAlias = dict[str, object]

_STRICT = "structured_plugin strict tool: "
_NOT_STRICT = "structured_plugin tool: "
_ANSWER = "structured_plugin answer"


class Tool(NamedTuple):
    name: str
    strict: bool  # whether the client asked for it; if not, its schema is never refused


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


def has_mark_of(schema: Schema, text: str) -> bool:
    """Return whether a constraint's text holds this schema's mark, with or without escapes."""
    mark = _comment(schema)
    if not mark:
        return False
    return json.dumps(mark) in text or json.dumps(mark, ensure_ascii=False) in text


def _comment(schema: object) -> str:
    comment = schema.get("$comment") if isinstance(schema, dict) else None
    return comment if isinstance(comment, str) else ""
