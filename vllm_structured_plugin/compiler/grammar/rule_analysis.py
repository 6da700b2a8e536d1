"""Finds which rules of a GBNF grammar can end or be empty, and removes its dead ends."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar import tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat


@dataclass(slots=True)
class _Goal:
    """A part of a rule, which can end once so many more of its own parts are known to."""

    missing: int
    parents: list[_Goal] = field(default_factory=list)


def pruned(rules: Rules) -> Rules:
    """The rules, less whatever can never end."""
    ending = _rules_that_end(rules, _is_readable)
    if "root" not in ending:
        reason = 'can never end: every alternative of "root" leads to a rule that needs itself.'
        raise refusal("unsatisfiable", reason)
    bodies = ((name, _pruned(body, ending)) for name, body in rules.items())
    return {name: body for name, body in bodies if body is not None}


def endless(rules: Rules) -> list[str]:
    """The names of those that can never end."""
    ending = _rules_that_end(rules, _is_readable)
    return [name for name in rules if name not in ending]


def nullable(rules: Rules) -> set[str]:
    """The names of those that match the empty text."""
    return _rules_that_end(rules, lambda terminal: terminal == b"")


def _is_readable(terminal: tree.Terminal) -> bool:
    """Any but an empty set of characters."""
    return not isinstance(terminal, Characters) or bool(terminal.chars)


def _rules_that_end(rules: Rules, may_use: Callable[[tree.Terminal], bool]) -> set[str]:
    """The names of those that can end with only the terminals that they may use. In linear time."""
    goals = {name: _Goal(missing=1) for name in rules}
    ready: list[_Goal] = []  # a goal is here once for each part of it that is found to end

    def attach(expression: Expression, parent: _Goal) -> None:
        match expression:
            case Reference(name):
                goals[name].parents.append(parent)
            case Repeat(_, least=0):
                ready.append(parent)
            case Repeat(body):
                attach(body, parent)
            case Group(options):
                spend(len(options))
                any_option = _Goal(missing=1, parents=[parent])
                for items in options:
                    all_items = _Goal(missing=len(items), parents=[any_option])
                    for item in items:
                        attach(item, all_items)
                    if not items:
                        ready.append(any_option)
            case _ if may_use(expression):
                ready.append(parent)

    for name, body in rules.items():
        attach(body, goals[name])
    while ready:
        goal = ready.pop()
        goal.missing -= 1
        if goal.missing == 0:
            ready += goal.parents
    return {name for name, goal in goals.items() if goal.missing <= 0}


def _pruned(expression: Expression, ending: Container[str]) -> Expression | None:
    """Without the options and the optional repeats that can never end. None if it cannot."""
    match expression:
        case Reference(name):
            return expression if name in ending else None
        case Repeat(body, least, most):
            repeated = None if most == 0 else _pruned(body, ending)
            if repeated is None:
                return b"" if least == 0 else None
            return Repeat(repeated, least, most)
        case Group(options):
            kept = []
            for items in options:
                left = [rest for item in items if (rest := _pruned(item, ending)) is not None]
                if len(left) == len(items):
                    kept.append(tuple(left))
            return Group(tuple(kept)) if kept else None
    return expression if _is_readable(expression) else None
