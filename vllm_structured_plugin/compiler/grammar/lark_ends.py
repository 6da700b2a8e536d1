"""Find the unproductive rules of a Lark grammar, which llguidance would run for ever.

The rules are rewritten as GBNF, with one placeholder for every terminal, for `rule_analysis`.
"""

from __future__ import annotations

from collections.abc import Container

from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.compiler.grammar import gbnf_syntax, lark_lexer, rule_analysis
from vllm_structured_plugin.compiler.grammar.lark_lexer import Kind, Lexeme

_IGNORED = (Kind.BLANK, Kind.COMMENT, Kind.ALIAS, Kind.RANGE)
_NOT_UNDERSTOOD = (Kind.EMBEDDING, Kind.TILDE_REPEAT, Kind.TEMPLATE_SYNTAX, Kind.UNKNOWN)
_OPTIONAL_IN_GBNF = {"[": "(", "]": ")?"}
_ANY_TERMINAL = '"x"'
_PREFIX = "_"  # for the name of each rule, so that none is called "root"
_ADVICE = "Give each an alternative that is not recursive."
_MAX_NAMED = 10  # rules in a refusal


def check(grammar: str) -> None:
    """Refuse unproductive rules. A grammar with syntax that is not understood here passes."""
    lexemes = _lexemes_of_rules(grammar)
    if lexemes is None:
        return
    defined = {lark_lexer.read_head(lexeme).name for lexeme in lexemes if lexeme.kind is Kind.HEAD}
    parts = [f"root ::= {_PREFIX}start", *(_in_gbnf(lexeme, defined) for lexeme in lexemes)]
    try:
        rules = gbnf_syntax.parse(" ".join(parts))
    except RefusalError:
        return  # llguidance will say what is wrong with it
    unproductive = [
        name.removeprefix(_PREFIX) for name in rule_analysis.unproductive(rules) if name != "root"
    ]
    if unproductive:
        names = ", ".join(unproductive[:_MAX_NAMED])
        raise refusal("unsatisfiable", f"has rules that can never end: {names}. {_ADVICE}")


def _lexemes_of_rules(grammar: str) -> list[Lexeme] | None:
    """Return the lexemes outside directives, or None if one of them is not understood."""
    kept = []
    in_directive = False
    for lexeme in lark_lexer.lexemes(grammar):
        if lexeme.kind is Kind.DIRECTIVE:
            in_directive = True
        elif lexeme.kind is Kind.LINE_END:
            in_directive = False
        elif not in_directive and lexeme.kind not in _IGNORED:
            has_priority = lexeme.kind is Kind.HEAD and lark_lexer.read_head(lexeme).has_priority
            if has_priority or lexeme.kind in _NOT_UNDERSTOOD:
                return None
            kept.append(lexeme)
    return kept


def _in_gbnf(lexeme: Lexeme, defined: Container[str]) -> str:
    if lexeme.kind is Kind.HEAD:
        return f"{_PREFIX}{lark_lexer.read_head(lexeme).name} ::="
    if lexeme.kind is Kind.OPERATOR:
        return _OPTIONAL_IN_GBNF.get(lexeme.text, lexeme.text)
    if lexeme.text in defined:
        return _PREFIX + lexeme.text
    return _ANY_TERMINAL  # an imported name is one too
