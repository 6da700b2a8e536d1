"""Respells a Lark grammar for llguidance.

llguidance keeps a marker such as "<think>" apart from text: a literal never matches the one token
that spells it. So each marker in a literal becomes a choice of its text or its token. Single quotes
and `~` repeats are respelled on the way.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from vllm_structured_plugin.compiler.grammar import lark_lexer
from vllm_structured_plugin.compiler.grammar.lark_lexer import Head, Kind

_ESCAPE_OR_QUOTE = re.compile(r'\\.|"')
_IN_DOUBLE_QUOTES = {"\\'": "'", '"': '\\"'}


def respell(grammar: str, markers: Mapping[str, int]) -> str:
    """`markers` has the token of each marker. Lines keep their numbers."""
    parts = []
    may_hold_tokens = False
    for lexeme in lark_lexer.lexemes(grammar):
        text = lexeme.text
        if lexeme.kind is Kind.HEAD:
            may_hold_tokens = not _is_terminal(lark_lexer.read_head(lexeme))
        elif lexeme.kind is Kind.DIRECTIVE:
            may_hold_tokens = False
        elif lexeme.kind is Kind.TILDE_REPEAT:
            text = _in_braces(text)
        elif lexeme.kind is Kind.SINGLE_QUOTED:
            text = _in_double_quotes(text)
        if may_hold_tokens and lexeme.kind in (Kind.STRING, Kind.SINGLE_QUOTED):
            text = _with_tokens(text, markers)
        parts.append(text)
    return "".join(parts)


def _is_terminal(head: Head) -> bool:
    """A terminal, or a rule that acts as one, can hold nothing but text."""
    return head.name == head.name.upper() or head.has_attributes


def _in_braces(repeat: str) -> str:
    """`~2..5` is `{2,5}`, and `~2` is `{2,2}`."""
    bounds = re.findall(r"\d+", repeat)
    return f"{{{bounds[0]},{bounds[-1]}}}"


def _in_double_quotes(literal: str) -> str:
    inner = _ESCAPE_OR_QUOTE.sub(
        lambda found: _IN_DOUBLE_QUOTES.get(found[0], found[0]), literal[1:-1]
    )
    return f'"{inner}"'


def _with_tokens(literal: str, markers: Mapping[str, int]) -> str:
    """`"a<think>"` becomes `("a" ("<think>" | <[7]>))`, if 7 is that marker's token."""
    try:
        text = json.loads(literal)
    except ValueError:  # also for a literal that ignores case or begins a range
        return literal
    present = [marker for marker in markers if marker in text]
    if not present:
        return literal
    present.sort(key=len, reverse=True)  # of two that start at one place, the longer wins
    any_marker = "|".join(map(re.escape, present))
    pieces = [piece for piece in re.split(f"({any_marker})", text) if piece]
    spelled = " ".join(_text_or_token(piece, markers) for piece in pieces)
    return f"({spelled})"


def _text_or_token(piece: str, markers: Mapping[str, int]) -> str:
    literal = json.dumps(piece, ensure_ascii=False)
    if piece in markers:
        return f"({literal} | <[{markers[piece]}]>)"
    return literal
