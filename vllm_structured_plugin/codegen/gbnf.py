"""The program for a GBNF grammar."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Container, Iterator
from functools import lru_cache, partial

from vllm_structured_plugin.codegen import gbnf_syntax, regular
from vllm_structured_plugin.codegen.gbnf_syntax import (
    Characters,
    Expression,
    Group,
    Reference,
    Repeat,
)
from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Program


def is_supported(grammar: str) -> bool:
    """Not if rules call each other before reading anything: that needs a chart parser."""
    if gbnf_syntax.uses_extensions(grammar):
        return False
    rules = _rules(grammar)
    nullable = _rules_that(rules, lambda leaf: leaf == b"")
    first_calls = {name: set(_first_calls(body, nullable)) for name, body in rules.items()}
    try:
        graphlib.TopologicalSorter(first_calls).prepare()
    except graphlib.CycleError:
        return False
    return True


def for_grammar(grammar: str) -> Program:
    rules, asm = _rules(grammar), Assembler()
    labels = {name: asm.label() for name in rules}

    def write(expression: Expression, then: int) -> int:
        match expression:
            case bytes():
                # Single characters must not add up to a special token that the grammar never names.
                return asm.literal(op.MARKUP if len(expression) > 1 else op.VALUE, expression, then)
            case Characters(chars):
                return regular.characters(asm, [(chars, then)], op.VALUE, in_json=False)
            case Reference(name):
                return asm.call(labels[name], then)
            case Repeat(body, least, most):
                return asm.repeat(partial(write, body), least, most, then)
        entries = []
        for option in expression.options:
            entries.append(then)
            for item in reversed(option):
                entries[-1] = write(item, entries[-1])
        return asm.fork(entries)

    for name, body in rules.items():
        asm.bind(labels[name], write(body, asm.done))
    return asm.finish(labels["root"])


def endless_rules(rules: dict[str, Group]) -> list[str]:
    ending = _rules_that(dict(rules), _is_readable)
    return [name for name in rules if name not in ending]


@lru_cache(maxsize=1)
def _rules(grammar: str) -> dict[str, Expression]:
    """The rules, less whatever can never end, and with direct left recursion as a loop."""
    parsed = {name: _looped(name, body) for name, body in gbnf_syntax.parse(grammar).items()}
    ending = _rules_that(parsed, _is_readable)
    if "root" not in ending:
        reason = 'can never end: every alternative of "root" leads to a rule that needs itself.'
        raise refusal("unsatisfiable", reason)
    return {name: _pruned(body, ending) for name, body in parsed.items() if name in ending}


def _looped(name: str, body: Group) -> Expression:
    """`a ::= a x | y` is `a ::= y x*`."""
    itself = (Reference(name),)
    tails = tuple(option[1:] for option in body.options if option[:1] == itself)
    heads = tuple(option for option in body.options if option[:1] != itself)
    return Group(((Group(heads), Repeat(Group(tails), 0, None)),)) if tails else body


def _is_readable(leaf: bytes | Characters) -> bool:
    return isinstance(leaf, bytes) or bool(leaf.chars)


def _rules_that(
    rules: dict[str, Expression], counts: Callable[[bytes | Characters], bool]
) -> set[str]:
    """The rules that can be finished with only the leaves that count."""
    found: set[str] = set()
    names, before = list(rules), -1
    while len(found) > before:
        before = len(found)
        names.reverse()  # alternating directions settles a long chain in two passes
        for name in names:
            if name not in found and _finishes(rules[name], found, counts):
                found.add(name)
    return found


def _finishes(
    expression: Expression, rules: Container[str], counts: Callable[[bytes | Characters], bool]
) -> bool:
    match expression:
        case Reference(name):
            return name in rules
        case Repeat(body, least, _):
            return not least or _finishes(body, rules, counts)
        case Group(options):
            return any(all(_finishes(item, rules, counts) for item in items) for items in options)
    return counts(expression)


def _pruned(expression: Expression, ending: Container[str]) -> Expression:
    def ends(item: Expression) -> bool:
        return _finishes(item, ending, _is_readable)

    match expression:
        case Repeat(body, least, most):
            return Repeat(_pruned(body, ending), least, most) if ends(body) else b""
        case Group(options):
            kept = (items for items in options if all(map(ends, items)))
            return Group(tuple(tuple(_pruned(item, ending) for item in items) for items in kept))
    return expression


def _first_calls(expression: Expression, nullable: Container[str]) -> Iterator[str]:
    match expression:
        case Reference(name):
            yield name
        case Repeat(body, _, _):
            yield from _first_calls(body, nullable)
        case Group(options):
            for items in options:
                for item in items:
                    yield from _first_calls(item, nullable)
                    if not _finishes(item, nullable, lambda leaf: leaf == b""):
                        break
