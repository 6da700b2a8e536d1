"""Marks a schema as a tool's or as the answer's, so that it is still known inside a constraint.

vLLM's parsers embed schemas in one tag, list or grammar, and only that text reaches the compiler.
The mark is a `$comment`, which every parser passes on and every other reader ignores.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.config import BACKEND

Schema = dict[str, object]

_STRICT = f"{BACKEND} strict tool: "
_LENIENT = f"{BACKEND} tool: "
_ANSWER = f"{BACKEND} answer"


class Tool(NamedTuple):
    name: str
    strict: bool  # whether the client asked for it; if not, its schema is never refused


def as_tool(parameters: Schema | None, tool: Tool) -> Schema:
    """A marked copy. A tool without parameters takes an empty object."""
    schema = parameters or {"type": "object", "properties": {}}
    return {**schema, "$comment": (_STRICT if tool.strict else _LENIENT) + tool.name}


def as_answer(schema: Schema) -> Schema:
    """A marked copy. Unmarked, a schema in a tag is taken for a tool's arguments."""
    return {**schema, "$comment": _ANSWER}


def tool_of(schema: object) -> Tool | None:
    comment = _comment(schema)
    for prefix, strict in ((_STRICT, True), (_LENIENT, False)):
        if comment.startswith(prefix):
            return Tool(comment.removeprefix(prefix), strict)
    return None


def has_mark(text: str) -> bool:
    """Whether the text of a constraint holds a marked tool or answer."""
    return _STRICT in text or _LENIENT in text or _ANSWER in text


def has_lenient_tool(text: str) -> bool:
    return _LENIENT in text


def is_answer(schema: object) -> bool:
    return _comment(schema) == _ANSWER


def _comment(schema: object) -> str:
    comment = schema.get("$comment") if isinstance(schema, dict) else None
    return comment if isinstance(comment, str) else ""
