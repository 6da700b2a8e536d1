"""Find the productive and the nullable rules of a grammar, and prune what is unproductive."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar import tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat


@dataclass(slots=True)
class _Goal:
    """A goal is a part of a rule. It is productive once `missing` more of its parts are."""

    missing: int
    parents: list[_Goal] = field(default_factory=list)


def pruned(rules: Rules, start: str = "root") -> Rules:
    """Remove every rule and option that is unproductive, and so can never end."""
    productive = _productive_rules(rules, _is_readable)
    if start not in productive:
        raise never_ends(start)
    bodies = ((name, _pruned(body, productive)) for name, body in rules.items())
    return {name: body for name, body in bodies if body is not None}


def never_ends(start: str) -> RefusalError:
    reason = (
        f'can never end: every alternative of "{start}" leads to a rule that needs itself. '
        "Give that rule an alternative that is not recursive."
    )
    return refusal("unsatisfiable", reason)


def unproductive(rules: Rules) -> list[str]:
    """Return the names of the rules that can never end."""
    productive = _productive_rules(rules, _is_readable)
    return [name for name in rules if name not in productive]


def nullable(rules: Rules) -> set[str]:
    """Return the names of the rules that match the empty text."""
    return _productive_rules(rules, lambda terminal: terminal == b"")


def _is_readable(terminal: tree.Terminal) -> bool:
    """Return whether the terminal matches anything, which an empty set does not."""
    return not isinstance(terminal, Characters) or bool(terminal.chars)


def _productive_rules(rules: Rules, may_use: Callable[[tree.Terminal], bool]) -> set[str]:
    """Return the rules that can end with only the terminals that they may use, in linear time."""
    goals = {name: _Goal(missing=1) for name in rules}
    ready: list[_Goal] = []  # a goal is here once for each part of it that is found to end

    def attach(expression: Expression, parent: _Goal) -> None:
        match expression:
            case Reference(name):
                goals[name].parents.append(parent)
            case Repeat(_, min_count=0):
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


def _pruned(expression: Expression, productive: Container[str]) -> Expression | None:
    """Remove the unproductive options and optional repeats. Return None if nothing is left."""
    match expression:
        case Reference(name):
            return expression if name in productive else None
        case Repeat(body, min_count, max_count):
            repeated = None if max_count == 0 else _pruned(body, productive)
            if repeated is None:
                return b"" if min_count == 0 else None
            return Repeat(repeated, min_count, max_count)
        case Group(options):
            kept = []
            for items in options:
                left = [rest for item in items if (rest := _pruned(item, productive)) is not None]
                if len(left) == len(items):
                    kept.append(tuple(left))
            return Group(tuple(kept)) if kept else None
    return expression if _is_readable(expression) else None
