"""Split a Lark grammar, in llguidance's dialect, into lexemes.

The lexer never fails, and the lexemes' texts add up to the grammar again. So a caller may change
some and join them all.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    HEAD = auto()  # all of `%extend ?name{parameters}.2[attributes]:`, at the start of a line
    DIRECTIVE = auto()  # %import, %ignore or %declare, at the start of a line
    LINE_END = auto()
    BLANK = auto()
    COMMENT = auto()
    ALIAS = auto()  # -> name
    EMBEDDING = auto()  # %json, %regex or %llguidance, with the blanks before its object
    JSON = auto()  # that object, if it is valid
    STRING = auto()  # "text", with an `i` or a range's `..` if one follows
    SINGLE_QUOTED = auto()  # 'text'
    REGEX = auto()
    TOKEN = auto()  # <name> or <[ids]>
    NAME = auto()
    RANGE = auto()  # the `..` after a single-quoted character
    TILDE_REPEAT = auto()  # ~2 or ~2..5
    OPERATOR = auto()  # a bracket, `|`, or any other repeat
    TEMPLATE_SYNTAX = auto()  # a brace or a comma, as in `name{a, b}`
    UNKNOWN = auto()  # one character


class Lexeme(NamedTuple):
    kind: Kind
    text: str
    line: int  # on which it starts, counted from 1


class Head(NamedTuple):
    name: str
    has_priority: bool
    has_attributes: bool
    parameters: tuple[str, ...]  # of a template
    directive: str | None  # "override" or "extend"


_NAME = r"[A-Za-z_][\w-]*"
_HEAD = re.compile(
    r"^[ \t]*(?:%(?P<directive>override|extend)[ \t]+)?"
    rf"[?!]{{0,2}}(?P<name>{_NAME})(?:[ \t]*\{{(?P<parameters>[\w, \t]+)\}})?"
    r"(?P<priority>[ \t]*\.[-+]?\d+)?"
    r"[ \t]*(?P<attributes>\[[^\n]*?\])?[ \t]*:"
)
# The first that matches wins.
_PATTERNS = {
    Kind.HEAD: _HEAD.pattern,
    Kind.DIRECTIVE: r"^[ \t]*%(?:ignore|import|declare)\b",
    Kind.LINE_END: r"\n",
    Kind.BLANK: r"[^\S\n]+|\\[^\S\n]*\n[^\S\n]*",  # or a continued line
    Kind.COMMENT: r"(?://|#)[^\n]*",
    Kind.ALIAS: r"->[ \t]*\w+",
    Kind.EMBEDDING: r"%(?:json|regex|llguidance)\s*(?=\{)",
    Kind.STRING: r'"(?:\\.|[^"\\\n])*"(?:i\b|\s*\.\.)?',
    Kind.SINGLE_QUOTED: r"'(?:\\.|[^'\\\n])*'",
    Kind.REGEX: r"/(?:\\.|[^/\\\n])+/[a-z]*|/(?:\\.|[^/\\])+/[a-z]*x[a-z]*",
    Kind.TOKEN: r"<(?:\[[-0-9,^ ]+\]|[^<>\s]+)>",
    Kind.NAME: _NAME,
    Kind.RANGE: r"\.\.",
    Kind.TILDE_REPEAT: r"~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?",
    Kind.OPERATOR: r"[][()|*+?]|\{ *(?:\d+ *(?:, *\d* *)?|, *\d+ *)\}",
    Kind.TEMPLATE_SYNTAX: r"[{},]",
    Kind.UNKNOWN: r".",
}
_LEXEME = re.compile(
    "|".join(f"(?P<{kind.name}>{pattern})" for kind, pattern in _PATTERNS.items()), re.MULTILINE
)
_KINDS: dict[str | None, Kind] = {kind.name: kind for kind in Kind}


def lexemes(grammar: str) -> Iterator[Lexeme]:
    line = 1
    for kind, text in _split(grammar):
        yield Lexeme(kind, text, line)
        line += text.count("\n")


def _split(grammar: str) -> Iterator[tuple[Kind, str]]:
    position = 0
    while found := _LEXEME.match(grammar, position):
        kind = _KINDS[found.lastgroup]
        position = found.end()
        yield kind, found[0]
        if kind is Kind.EMBEDDING:
            with suppress(ValueError):
                start = position
                _, position = json.JSONDecoder().raw_decode(grammar, start)
                yield Kind.JSON, grammar[start:position]


def read_head(lexeme: Lexeme) -> Head:
    found = _HEAD.match(lexeme.text)
    assert found is not None, "the lexeme is a head"
    return Head(
        found["name"],
        has_priority=found["priority"] is not None,
        has_attributes=found["attributes"] is not None,
        parameters=tuple((found["parameters"] or "").replace(",", " ").split()),
        directive=found["directive"],
    )
