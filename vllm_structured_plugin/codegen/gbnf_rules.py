"""Turns the parsed rules of a GBNF grammar into rules that a program can run without a dead end."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TypeAlias

from vllm_structured_plugin.codegen.gbnf_syntax import (
    Characters,
    Expression,
    Group,
    Reference,
    Repeat,
)
from vllm_structured_plugin.errors import refusal

Rules: TypeAlias = Mapping[str, Expression]
_Terminal: TypeAlias = bytes | Characters


def simplified(parsed: Mapping[str, Group]) -> Rules:
    """The rules, less whatever can never end, and with direct left recursion as a loop."""
    rules = {name: _looped(name, body) for name, body in parsed.items()}
    ending = _rules_that_end(rules, _is_readable)
    if "root" not in ending:
        reason = 'can never end: every alternative of "root" leads to a rule that needs itself.'
        raise refusal("unsatisfiable", reason)
    return {name: _pruned(body, ending) for name, body in rules.items() if name in ending}


def endless(rules: Rules) -> list[str]:
    """The names of those that can never end."""
    ending = _rules_that_end(rules, _is_readable)
    return [name for name in rules if name not in ending]


def is_left_recursive(rules: Rules) -> bool:
    """Whether a rule can come to call itself before it has read anything."""
    nullable = _rules_that_end(rules, _is_empty)
    first_calls = {name: set(_first_calls(body, nullable)) for name, body in rules.items()}
    try:
        graphlib.TopologicalSorter(first_calls).prepare()
    except graphlib.CycleError:
        return True
    return False


def _looped(name: str, body: Group) -> Expression:
    """`a ::= a x | y` is `a ::= y x*`."""
    itself = (Reference(name),)
    tails = tuple(option[1:] for option in body.options if option[:1] == itself)
    if not tails:
        return body
    heads = tuple(option for option in body.options if option[:1] != itself)
    only_option = (Group(heads), Repeat(Group(tails), least=0, most=None))
    return Group((only_option,))


def _is_readable(terminal: _Terminal) -> bool:
    """Any but an empty set of characters."""
    return isinstance(terminal, bytes) or bool(terminal.chars)


def _is_empty(terminal: _Terminal) -> bool:
    return terminal == b""


def _rules_that_end(rules: Rules, may_use: Callable[[_Terminal], bool]) -> set[str]:
    """The names of those that can end, with only the terminals that they may use."""
    ending: set[str] = set()
    names = list(rules)
    has_grown = True
    while has_grown:
        has_grown = False
        names.reverse()  # alternating directions gets through a long chain in two passes
        for name in names:
            if name not in ending and _can_end(rules[name], ending, may_use):
                ending.add(name)
                has_grown = True
    return ending


def _can_end(
    expression: Expression, ending: Container[str], may_use: Callable[[_Terminal], bool]
) -> bool:
    """`ending` has the rules that are known to."""
    match expression:
        case Reference(name):
            return name in ending
        case Repeat(body, least, _):
            return least == 0 or _can_end(body, ending, may_use)
        case Group(options):
            return any(all(_can_end(item, ending, may_use) for item in items) for items in options)
    return may_use(expression)


def _pruned(expression: Expression, ending: Container[str]) -> Expression:
    """Without the options and the optional repeats that can never end."""

    def can_end(item: Expression) -> bool:
        return _can_end(item, ending, _is_readable)

    match expression:
        case Repeat(body, least, most):
            return Repeat(_pruned(body, ending), least, most) if can_end(body) else b""
        case Group(options):
            kept = (items for items in options if all(map(can_end, items)))
            return Group(tuple(tuple(_pruned(item, ending) for item in items) for items in kept))
    return expression


def _first_calls(expression: Expression, nullable: Container[str]) -> Iterator[str]:
    """The rules that it may call before it has read anything."""
    match expression:
        case Reference(name):
            yield name
        case Repeat(body, _, _):
            yield from _first_calls(body, nullable)
        case Group(options):
            for items in options:
                for item in items:
                    yield from _first_calls(item, nullable)
                    if not _can_end(item, nullable, _is_empty):
                        break
