"""Lets a Lark literal such as "<think>" be matched by the one token that spells it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

_LEXEME = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*)
      | (?P<head>^[ \t]*[?!]?(?P<name>[A-Za-z_][\w-]*)(?:\.\d+)?
          [ \t]*(?P<flags>\[[^\n]*?\])?[ \t]*:)
      | (?P<directive>^[ \t]*%(?:ignore|import)\b)
      | (?P<embedded>%(?:json|regex|llguidance)\s*)(?=\{)
      | (?P<literal>"(?:\\.|[^"\\\n])*")(?P<suffix>i\b|\s*\.\.)?
      | '(?P<quoted>(?:\\.|[^'\\\n])*)'
      | ~[ \t]*(?P<least>\d+)(?:[ \t]*\.\.[ \t]*(?P<most>\d+))?
      | /(?:\\.|[^/\\\n])+/ | <[^<>\s]+>""",
    re.VERBOSE | re.MULTILINE,
)


def respell(grammar: str, markers: Mapping[str, int]) -> str:
    """llguidance keeps tokens like these apart from text. Lines keep their numbers."""
    parts, position, in_rule = [], 0, False
    while found := _LEXEME.search(grammar, position):
        text, end = found[0], found.end()
        if found["head"] or found["directive"]:
            # A terminal, or a rule that acts as one, can hold nothing but text.
            name = found["name"] or ""
            in_rule = name != name.upper() and not found["flags"]
        elif found["embedded"]:
            end = _end_of_json(grammar, end)
            text = grammar[found.start() : end]
        elif found["least"]:
            text = f"{{{found['least']},{found['most'] or found['least']}}}"
        elif found["quoted"] is not None:
            inner = re.sub(r"\\.|\"", _in_double_quotes, found["quoted"])
            text = _with_markers(f'"{inner}"', markers) if in_rule else f'"{inner}"'
        elif found["literal"] and in_rule and not found["suffix"]:
            text = _with_markers(text, markers)
        parts += [grammar[position : found.start()], text]
        position = end
    return "".join(parts) + grammar[position:]


def _in_double_quotes(found: re.Match[str]) -> str:
    return {"\\'": "'", '"': '\\"'}.get(found[0], found[0])


def _end_of_json(grammar: str, start: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(grammar, start)[1]
    except ValueError:
        return start  # llguidance will say what is wrong with it


def _with_markers(literal: str, markers: Mapping[str, int]) -> str:
    try:
        text = json.loads(literal)
    except ValueError:
        return literal
    present = sorted((name for name in markers if name in text), key=len, reverse=True)
    if not present:
        return literal
    pieces = filter(None, re.split(f"({'|'.join(map(re.escape, present))})", text))
    spelled = [(json.dumps(piece, ensure_ascii=False), markers.get(piece)) for piece in pieces]
    return f"({' '.join(s if token is None else f'({s} | <[{token}]>)' for s, token in spelled)})"
