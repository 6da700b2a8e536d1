"""Turns a GBNF grammar into a program: each rule becomes a rule, and each reference a call."""

from __future__ import annotations

from functools import lru_cache, partial

from vllm_structured_plugin.codegen import gbnf_rules, gbnf_syntax, regular
from vllm_structured_plugin.codegen.gbnf_syntax import Characters, Expression, Reference, Repeat
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


def is_supported(grammar: str) -> bool:
    """Not if rules call each other before reading anything: that needs a chart parser."""
    if gbnf_syntax.uses_extensions(grammar):
        return False
    return not gbnf_rules.is_left_recursive(_rules(grammar))


def for_grammar(grammar: str) -> Program:
    rules = _rules(grammar)
    asm = Assembler()
    labels = {name: asm.label() for name in rules}

    def write(expression: Expression, then: Address) -> Address:
        match expression:
            case bytes():
                # Single characters must not add up to a special token that the grammar never names.
                role = op.MARKUP if len(expression) > 1 else op.VALUE
                return asm.literal(role, expression, then)
            case Characters(chars):
                return regular.characters(asm, [(chars, then)], op.VALUE, in_json=False)
            case Reference(name):
                return asm.call(labels[name], then)
            case Repeat(body, least, most):
                return asm.repeat(partial(write, body), least, most, then)
        entries = []
        for option in expression.options:
            entry = then
            for item in reversed(option):
                entry = write(item, entry)
            entries.append(entry)
        return asm.fork(entries)

    for name, body in rules.items():
        asm.bind(labels[name], write(body, asm.done))
    return asm.finish(labels["root"])


@lru_cache(maxsize=1)  # `for_grammar` follows `is_supported`
def _rules(grammar: str) -> gbnf_rules.Rules:
    return gbnf_rules.simplified(gbnf_syntax.parse(grammar))
