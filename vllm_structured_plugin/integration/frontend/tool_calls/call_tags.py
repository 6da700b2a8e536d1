"""Writes the structural tag for a model's calls, and edits the tags that vLLM's parsers write."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.common.marks import Schema

FormatJson: TypeAlias = dict[str, object]  # a part of a structural tag

_PLACEHOLDERS: dict[str, FormatJson] = {
    "~": {"type": "regex", "pattern": r"[ \n]{0,8}"},
    "#": {"type": "regex", "pattern": "[0-9]{1,4}"},
}
_PLACEHOLDER = re.compile(f"([{''.join(_PLACEHOLDERS)}])")


class CallFormat(NamedTuple):
    """A model writes calls in blocks: a trigger, `opening`, one or more calls, and `closing`.

    In all but the triggers, `~` stands where the model may write white space, and `#` where it
    numbers the call.
    """

    triggers: tuple[str, ...]  # any one of them
    call: str  # with the placeholders NAME and ARGUMENTS
    opening: str = ""
    closing: str = ""
    separator: str | None = None  # between the calls of a block; None if it has only one
    style: str = "json"  # of the arguments: one of those in `compiler/emit/arguments/`
    is_last: bool = False  # whether the parser reads nothing after the first block


def offered(call_format: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> FormatJson:
    """Return a format for free text, in which a trigger starts a block of calls."""
    block = _block(call_format, tools, only_one=only_one)
    tags = [
        {"type": "tag", "begin": trigger, "content": block, "end": ""}
        for trigger in call_format.triggers
    ]
    return {
        "type": "triggered_tags",
        "triggers": list(call_format.triggers),
        "tags": tags,
        "stop_after_first": only_one or call_format.is_last,
    }


def demanded(call_format: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> FormatJson:
    """Return a format for blocks of calls, and nothing else."""
    triggers = one_of([_text(trigger) for trigger in call_format.triggers])
    block = sequence([*_parts("~"), triggers, _block(call_format, tools, only_one=only_one)])
    if only_one or call_format.is_last:
        return block
    return {"type": "plus", "content": block}


def excluding(tag_format: FormatJson, opener: str) -> FormatJson:
    """Return the format of a parser's tag, with `opener` forbidden in its free text."""
    match tag_format:
        case {"type": "triggered_tags", "excludes": list(excludes)}:
            return {**tag_format, "excludes": [*dict.fromkeys([*excludes, opener])]}
        case {"type": "triggered_tags"}:
            return {**tag_format, "excludes": [opener]}
        case {"type": "or", "elements": [dict(calls), *answer]}:
            return {**tag_format, "elements": [excluding(calls, opener), *answer]}
    return tag_format


def replacing_schemas(tag: str, replace: Callable[[FormatJson, Schema], FormatJson]) -> Json:
    """Parse a tag, with `replace(part, schema)` in place of each part that is a JSON Schema."""

    def visit(part: JsonObject) -> FormatJson:
        schema = part.get("json_schema")
        if part.get("type") == "json_schema" and isinstance(schema, dict):
            return replace(part, schema)
        return part

    return json.loads(tag, object_hook=visit)


def arguments(schema: Schema, style: str) -> FormatJson:
    return {"type": "json_schema", "json_schema": schema, "style": style}


def sequence(elements: Sequence[FormatJson]) -> FormatJson:
    return {"type": "sequence", "elements": elements}


def one_of(elements: Sequence[FormatJson]) -> FormatJson:
    return {"type": "or", "elements": elements}


def _block(call_format: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> FormatJson:
    """Return the format of what follows a trigger."""
    before_name, _, rest = call_format.call.partition("NAME")
    after_name, _, after_arguments = rest.partition("ARGUMENTS")
    choices = [
        sequence([_text(name), *_parts(after_name), arguments(schema, call_format.style)])
        for name, schema in tools.items()
    ]
    calls = sequence([*_parts(before_name), one_of(choices), *_parts(after_arguments)])
    if call_format.separator is not None and not only_one:
        another = sequence([*_parts(call_format.separator), calls])
        calls = sequence([calls, {"type": "star", "content": another}])
    return sequence([*_parts(call_format.opening), calls, *_parts(call_format.closing)])


def _parts(template: str) -> list[FormatJson]:
    """Return one format for each placeholder, and one for each text between them."""
    pieces = _PLACEHOLDER.split(template)
    return [_PLACEHOLDERS.get(piece) or _text(piece) for piece in pieces if piece]


def _text(value: str) -> FormatJson:
    return {"type": "const_string", "value": value}
