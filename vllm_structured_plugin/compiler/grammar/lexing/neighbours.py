"""Find which terminals of a grammar can follow which."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar.tree import Expression, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat

Names: TypeAlias = frozenset[str]  # of terminals

_RETURN = ""  # among the names that can come next, for the end of the rule
_NAMES_PER_UNIT = 50


class _Use(NamedTuple):
    rule: str  # the one that it is in
    followers: Names  # within that rule


class Neighbours:
    def __init__(self, rules: Rules, terminals: Iterable[str], nullable: Container[str]) -> None:
        """The rules' only leaves are references. Nothing follows the rule "root"."""
        self._nullable = nullable
        self._first: dict[str, Names] = {name: frozenset({name}) for name in terminals}
        self._uses: dict[str, list[_Use]] = {name: [] for name in (*rules, *self._first)}

        starts: dict[str, list[str]] = {name: [] for name in self._uses}  # the rules that it starts
        for rule, body in rules.items():
            first_names: list[str] = []
            self._find_first(body, first_names)
            for name in first_names:
                starts[name].append(rule)
        self._first = _propagated(self._first, starts)

        for rule, body in rules.items():
            self._note_uses(rule, body, frozenset({_RETURN}))
        ends: dict[str, list[str]] = {name: [] for name in self._uses}  # the names that end it
        direct = {}
        for name, uses in self._uses.items():
            direct[name] = _union(use.followers for use in uses)
            for use in uses:
                if _RETURN in use.followers:
                    ends[use.rule].append(name)
        self._followers = _propagated(direct, ends)
        self._without_return: dict[Names, Names] = {}

    def followers(self, terminal: str) -> Names:
        """Equal sets are one object, so that comparing them is quick."""
        names = self._followers[terminal]
        if names not in self._without_return:
            self._without_return[names] = names - {_RETURN}
        return self._without_return[names]

    def _find_first(self, expression: Expression, found: list[str]) -> bool:
        """Add the names that the expression may start with, and return whether it is nullable."""
        match expression:
            case Reference(name):
                found.append(name)
                return name in self._nullable
            case Repeat(body, min_count, _):
                return self._find_first(body, found) or min_count == 0
            case Group(options):
                verdicts = [all(self._find_first(one, found) for one in items) for items in options]
                return any(verdicts)
        return True

    def _before(self, expression: Expression, after: Names) -> Names:
        """Return the terminals that can come first in the expression and what follows it."""
        names: list[str] = []
        is_nullable = self._find_first(expression, names)
        sets = [self._first[name] for name in names]
        return _union([*sets, after] if is_nullable else sets)

    def _note_uses(self, rule: str, expression: Expression, after: Names) -> None:
        match expression:
            case Reference(name):
                self._uses[name].append(_Use(rule, after))
            case Repeat(body, _, 1):
                self._note_uses(rule, body, after)
            case Repeat(body, _, _):
                self._note_uses(rule, body, _union([self._before(body, after), after]))
            case Group(options):
                for items in options:
                    following = after
                    for index in reversed(range(len(items))):
                        self._note_uses(rule, items[index], following)
                        if index:
                            following = self._before(items[index], following)


def _union(sets: Iterable[Names]) -> Names:
    distinct = {id(names): names for names in sets if names}.values()
    if len(distinct) == 1:
        return next(iter(distinct))
    spend(sum(map(len, distinct)) // _NAMES_PER_UNIT)
    return frozenset().union(*distinct)


def _propagated(given: Mapping[str, Names], edges: Mapping[str, list[str]]) -> dict[str, Names]:
    """Add each name's set to those of all the names that it leads to."""
    sets = {name: given.get(name, frozenset()) for name in edges}
    changed = list(given)
    while changed:
        arriving: dict[str, list[Names]] = {}
        for name in changed:
            spend(len(edges[name]) // _NAMES_PER_UNIT)
            for target in edges[name]:
                arriving.setdefault(target, [sets[target]]).append(sets[name])
        grown = {target: _union(parts) for target, parts in arriving.items()}
        changed = [name for name, names in grown.items() if len(names) > len(sets[name])]
        sets |= {name: grown[name] for name in changed}
    return sets
