"""Writes the structural tag for a model's calls, and edits the tags that vLLM's parsers write."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.common.marks import Schema

FormatJson: TypeAlias = dict[str, object]  # a part of a structural tag

ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}

_PLACEHOLDERS = {"~": r"[ \n]{0,8}", "#": "[0-9]{1,4}"}
_USUAL_NAME = r"[\w.-]*"
_PIECE = re.compile(r"(\(\(.*?\)\)\??|[~#]|NAME)")


class Turn(NamedTuple):
    """A turn is made of messages, each with a header. Its tag covers the reasoning too."""

    aside: str  # the header of reasoning or a remark, any number of which come first
    after_aside: str
    before_trigger: str
    before_answer: str
    after_answer: str = ""


class CallFormat(NamedTuple):
    """A model writes calls in blocks: a trigger, `opening`, one or more calls, and `closing`.

    In a template, `~` stands where the model may write white space, and `#` where it numbers the
    call. `((a OR b))` is a choice, and `((a))?` may be left out.
    """

    triggers: tuple[str, ...] = ()  # any one of them; these are plain text
    call: str = ""  # with the placeholders NAME and ARGUMENTS. Empty if all is left to vLLM.
    opening: str = ""
    closing: str = ""
    separator: str | None = None  # between the calls of a block; None if it has only one
    style: str = "json"  # of the arguments: one of those in `compiler/emit/arguments/`
    is_last: bool = False  # whether the parser reads nothing after the first block
    # The parser also reads a call that starts with one of these. It would escape the schema.
    bare_openers: tuple[str, ...] = ()
    # A regex for the start of a block that needs no trigger, with NAME for a tool's. With `^`, such
    # a block must be the whole output.
    untriggered: str = ""
    turn: Turn | None = None
    # "whole" if the parser garbles a stream, and "plugin" if it also misreads some whole calls.
    read_by: Literal["stream", "whole", "plugin"] = "stream"
    has_vllms_tag: bool = False  # then the templates are only for reading
    has_channels: bool = False  # whether the parser also takes reasoning out of the content
    markers: tuple[str, ...] = ()  # no value may hold these, since the parser would find them there
    id_length: int = 0  # if the chat template demands one of the ids that we make


def offered(call_format: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> FormatJson:
    """Return a format for free text, in which a trigger starts a block of calls."""
    block = _block(call_format, tools, only_one=only_one)
    if call_format.untriggered:
        text = _text_without(call_format, _any_name(tools))
        if not call_format.untriggered.startswith("^"):
            return sequence([text, _optional(block)])
        if not call_format.triggers:
            return one_of([block, text])
        return one_of(
            [block, sequence([text, _optional(sequence([_trigger(call_format), block]))])]
        )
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
    turn = call_format.turn
    lead = parts(turn.before_trigger if turn else "~", tools)
    if call_format.triggers:
        trigger = _trigger(call_format)
        lead.append(_optional(trigger) if call_format.untriggered else trigger)
    calls = sequence([*lead, _block(call_format, tools, only_one=only_one)])
    if not (only_one or call_format.is_last):
        calls = {"type": "plus", "content": calls}
    return sequence([_asides(call_format, turn), calls]) if turn else calls


def forbidden(call_format: CallFormat, names: Collection[str]) -> FormatJson:
    """Return a format for any text that opens no call."""
    if call_format.untriggered:
        return _text_without(call_format, rf"{_any_of(names)}(?=[^\w ])")
    return as_answer(call_format, _free_text(call_format))


def as_answer(call_format: CallFormat, answer: FormatJson) -> FormatJson:
    """Return the format of a turn that has this answer, and no call."""
    turn = call_format.turn
    if turn is None:
        return answer
    message = [*parts(turn.before_answer), answer, *parts(turn.after_answer)]
    return sequence([_asides(call_format, turn), *message])


def start_pattern(call_format: CallFormat, names: Collection[str]) -> str:
    """Return a regex that finds where `offered` starts a block."""
    patterns = [*map(re.escape, call_format.triggers), call_format.untriggered]
    return "|".join(filter(None, patterns)).replace("NAME", _any_name(names))


def name_pattern(call_format: CallFormat, names: Collection[str]) -> str:
    """Return a regex for all of a call that precedes its arguments. Its group is the name."""
    before_name, after_name, _ = _split(call_format)
    # The brace shows that the name and the white space after it are whole.
    ahead = "" if after_name.endswith("(") else "(?={)"
    return f"{_pattern(before_name)}({_any_of(names)}){_pattern(after_name)}{ahead}"


def end_pattern(call_format: CallFormat) -> str:
    """Return a regex for what follows the arguments of a block's last call."""
    *_, after_arguments = _split(call_format)
    return _pattern(after_arguments.removeprefix(")") + call_format.closing)  # that ends them


def amended(tag: str, call_format: CallFormat) -> str:
    """Return the tag, less the outputs that the calls' reader would get wrong."""

    def exclude_markers(part: FormatJson, schema: Schema) -> FormatJson:
        return {**part, "excludes": call_format.markers} if marks.tool_of(schema) else part

    if call_format.has_vllms_tag:  # there a tool that is not strict may take any JSON value
        tag = tag.replace('"json_schema": true', f'"json_schema": {json.dumps(ANY_ARGUMENTS)}')
    if call_format.markers:
        tag = json.dumps(replacing_schemas(tag, exclude_markers))
    if call_format.bare_openers:
        parsed = json.loads(tag)
        parsed["format"] = _excluding(parsed["format"], call_format.bare_openers)
        tag = json.dumps(parsed)
    return tag


def _excluding(tag_format: FormatJson, openers: Sequence[str]) -> FormatJson:
    """Return the format of a parser's tag, with the openers forbidden in its free text."""
    match tag_format:
        case {"type": "triggered_tags", "excludes": list(excludes)}:
            return {**tag_format, "excludes": [*dict.fromkeys([*excludes, *openers])]}
        case {"type": "triggered_tags"}:
            return {**tag_format, "excludes": list(openers)}
        case {"type": "or", "elements": [dict(calls), *answer]}:
            return {**tag_format, "elements": [_excluding(calls, openers), *answer]}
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


def parts(template: str, names: Collection[str] = ()) -> list[FormatJson]:
    """Return one format for each placeholder or choice, and one for each text between them."""
    found: list[FormatJson] = []
    for piece in filter(None, _PIECE.split(template)):
        if piece in _PLACEHOLDERS:
            found.append({"type": "regex", "pattern": _PLACEHOLDERS[piece]})
        elif piece == "NAME":
            found.append(one_of([_text(name) for name in names]))
        elif options := _options(piece):
            choice = one_of([sequence(parts(option, names)) for option in options])
            found.append(_optional(choice) if piece.endswith("?") else choice)
        else:
            found.append(_text(piece))
    return found


def _block(call_format: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> FormatJson:
    """Return the format of what follows a trigger."""
    before_name, after_name, after_arguments = _split(call_format)
    choices = [
        sequence([_text(name), *parts(after_name), arguments(schema, call_format.style)])
        for name, schema in tools.items()
    ]
    calls = sequence([*parts(before_name), one_of(choices), *parts(after_arguments)])
    if call_format.separator is not None and not only_one:
        another = sequence([*parts(call_format.separator), calls])
        calls = sequence([calls, {"type": "star", "content": another}])
    return sequence([*parts(call_format.opening), calls, *parts(call_format.closing)])


def _split(call_format: CallFormat) -> tuple[str, str, str]:
    """Return the templates before the name, between it and the arguments, and after those."""
    before_name, _, rest = call_format.call.partition("NAME")
    after_name, _, after_arguments = rest.partition("ARGUMENTS")
    return before_name, after_name, after_arguments


def _trigger(call_format: CallFormat) -> FormatJson:
    return one_of([_text(trigger) for trigger in call_format.triggers])


def _free_text(call_format: CallFormat, *excludes: str) -> FormatJson:
    openers = [*call_format.triggers, *call_format.bare_openers]
    return {"type": "any_text", "excludes": [*openers, *excludes]}


def _asides(call_format: CallFormat, turn: Turn) -> FormatJson:
    text = _free_text(call_format, turn.after_aside)
    aside = sequence([*parts(turn.aside), text, _text(turn.after_aside)])
    return {"type": "star", "content": aside}


def _text_without(call_format: CallFormat, name: str) -> FormatJson:
    """Return a format for text that holds no trigger, and starts no block that needs none."""
    start = call_format.untriggered.replace("NAME", name)
    starts = [start.removeprefix("^") if start.startswith("^") else f".*{start}"]
    starts += (f".*{re.escape(trigger)}" for trigger in call_format.triggers)
    return {"type": "any_text", "excludes": [], "pattern": f"(?s)(?!{'|'.join(starts)}).*"}


def _pattern(template: str) -> str:
    """Return a regex for the same texts as `parts`."""
    pattern = ""
    for piece in _PIECE.split(template):
        if options := _options(piece):
            pattern += f"(?:{'|'.join(map(_pattern, options))})" + "?" * piece.endswith("?")
        else:
            pattern += _PLACEHOLDERS.get(piece) or re.escape(piece)
    return pattern


def _options(piece: str) -> list[str]:
    """Return the options if a piece of a template is a choice, and otherwise nothing."""
    return piece.removesuffix("?")[2:-2].split(" OR ") if piece.startswith("((") else []


def _any_of(texts: Collection[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts))})"


def _any_name(names: Collection[str]) -> str:
    """Return a regex for these names, and for any that a model might make up."""
    unusual = [name for name in names if not re.fullmatch(_USUAL_NAME, name)]
    return f"(?:{'|'.join([_USUAL_NAME, *map(re.escape, unusual)])})"


def _optional(content: FormatJson) -> FormatJson:
    return {"type": "optional", "content": content}


def _text(value: str) -> FormatJson:
    return {"type": "const_string", "value": value}
