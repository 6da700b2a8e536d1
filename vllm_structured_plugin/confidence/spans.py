"""Parses JSON, and keeps where each value stands in the text. The text may be cut off."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from vllm_structured_plugin.common.json_types import Json

# A "word" is a number or a literal. "text" is a value that is not written in JSON.
Form = Literal["object", "array", "string", "word", "text"]

_BLANKS = re.compile(r"\s*")
# The second alternative is for a text that ends within the string, perhaps within an escape.
_STRING = re.compile(
    r'"((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*+)(?:(")|(?:\\(?:u.{0,3})?)?\Z)'
)
_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CUT_WORD = re.compile(r"(?:tr?u?|fa?l?s?|nu?l?|-|-?[0-9.]+(?:[eE][-+]?[0-9]*)?)?\Z")


@dataclass
class Span:
    """A value, and the part of the text that spells it."""

    form: Form
    value: Json
    start: int
    end: int
    lead_start: int  # where the syntax before it begins: after the key, or the previous item
    is_whole: bool = True  # false if the text ends within it
    members: list[tuple[str | int, Span]] = field(default_factory=list)  # repeats included


class _NotJsonError(Exception):
    pass


class _CutOffError(Exception):
    pass


def parse(text: str, start: int = 0) -> Span | None:
    """Parse the value that begins there, whatever follows it. Return None if there is none."""
    try:
        return _value(text, start, start, is_root=True)
    except (_NotJsonError, _CutOffError, RecursionError, ValueError):  # Python limits digits
        return None


def before_blanks(text: str, position: int) -> int:
    while position and text[position - 1].isspace():
        position -= 1
    return position


def _value(text: str, position: int, lead_start: int, *, is_root: bool = False) -> Span:
    start = _after_blanks(text, position)
    if text.startswith(("{", "["), start):
        return _container(text, start, lead_start)
    if string := _STRING.match(text, start):
        value = json.loads(f'"{string[1]}"', strict=False)
        return Span("string", value, start, string.end(), lead_start, is_whole=bool(string[2]))
    if not is_root and _CUT_WORD.match(text, start):
        raise _CutOffError
    if word := _WORD.match(text, start):
        return Span("word", json.loads(word[0]), start, word.end(), lead_start)
    raise _NotJsonError


def _container(text: str, start: int, lead_start: int) -> Span:
    is_object = text[start] == "{"
    members: list[tuple[str | int, Span]] = []
    position = start + 1
    try:
        while _next_character(text, position) != ("}" if is_object else "]"):
            member_start = _after(",", text, position) if members else position
            if is_object:
                members.append(_member(text, member_start))
            else:
                # The token that opens an array may also close it, so it leads to the first item.
                item = _value(text, member_start, position if members else start)
                members.append((len(members), item))
            position = members[-1][1].end
        end, is_whole = _after_blanks(text, position) + 1, True
    except _CutOffError:
        end, is_whole = len(text), False
    if is_object:
        values = {key: member.value for key, member in members}
        return Span("object", values, start, end, lead_start, is_whole, members)
    items = [member.value for _, member in members]
    return Span("array", items, start, end, lead_start, is_whole, members)


def _member(text: str, position: int) -> tuple[str, Span]:
    key = _value(text, position, position)
    if key.form != "string":
        raise _NotJsonError
    return key.value, _value(text, _after(":", text, key.end), key.end)


def _after(mark: str, text: str, position: int) -> int:
    if _next_character(text, position) != mark:
        raise _NotJsonError
    return _after_blanks(text, position) + 1


def _next_character(text: str, position: int) -> str:
    position = _after_blanks(text, position)
    if position == len(text):
        raise _CutOffError
    return text[position]


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    return blanks.end() if blanks else position
