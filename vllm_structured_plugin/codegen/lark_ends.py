"""Finds the rules of a Lark grammar that can never end, which llguidance would run for ever."""

from __future__ import annotations

import re

from vllm_structured_plugin.codegen import gbnf, gbnf_syntax
from vllm_structured_plugin.errors import RefusalError, refusal

_LEXEME = re.compile(
    r"""(?P<skip>(?://|\#)[^\n]*|->[ \t]*\w+|\.\.|\s+)
      | (?P<leaf>"(?:\\.|[^"\\\n])*"i?|'(?:\\.|[^'\\\n])*'|/(?:\\.|[^/\\\n])+/[a-z]*|<[^<>\s]+>)
      | (?P<directive>%(?:import|ignore)[^\n]*)
      | [?!]?(?P<head>[A-Za-z_][\w-]*)(?:\[[^\n:]*?\])?[ \t]*:(?!:)
      | (?P<name>[A-Za-z_][\w-]*)
      | (?P<mark>[][()|*+?]|\{\d+(?:,\d*)?\})
      | (?P<other>.)""",
    re.VERBOSE,
)
_MARKS = {"[": "(", "]": ")?"}


def check(grammar: str) -> None:
    """The rules are respelled as GBNF. One that uses more of Lark than this is let through."""
    lexemes = [found for found in _LEXEME.finditer(grammar) if not found["skip"]]
    if any(found["other"] for found in lexemes):
        return
    defined = {found["head"] for found in lexemes if found["head"]}
    parts = ["root ::= _start"]
    for found in lexemes:
        if found["head"]:
            parts.append(f"_{found['head']} ::=")
        elif found["mark"]:
            parts.append(_MARKS.get(found[0], found[0]))
        elif not found["directive"]:
            parts.append(f"_{found[0]}" if found[0] in defined else '"x"')
    try:
        rules = gbnf_syntax.parse(" ".join(parts))
    except RefusalError:
        return  # llguidance will say what is wrong with it
    if endless := [name[1:] for name in gbnf.endless_rules(rules) if name != "root"]:
        raise refusal("unsatisfiable", f"has rules that can never end: {', '.join(endless[:10])}.")
