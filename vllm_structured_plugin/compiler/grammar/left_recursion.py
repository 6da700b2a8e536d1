"""Remove left recursion from a grammar, since a program must read before it calls itself.

This is the left-corner transform, applied to each *cycle*: a largest set of rules that can all call
each other before they have read anything. Every text of a rule in a cycle, but the empty one, is
either a *head*, which does not start with such a call, or one such call and then a *tail*:

    sum     ::= product | sum "+" product       no head; tails after `product` and `sum`
    product ::= [0-9] | sum "!"                 a head, and a tail after `sum`

The new rule reads a head, and then tails, each of which makes what has been read into another rule
of the cycle. It may stop when that is the rule that was asked for:

    sum           ::= [0-9] after-product
    after-product ::= after-sum
    after-sum     ::= "" | "+" product after-sum | "!" after-product

Heads and tails are written once. What links them is written for each rule of the cycle that is
still called, so the size is at most the cycle's rules times its tails.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar import rule_analysis, tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat


@dataclass
class _Split:
    """A split groups the texts of an expression by what they start with."""

    is_nullable: bool = False
    heads: list[Items] = field(default_factory=list)  # none matches the empty text
    tails: dict[str, list[Items]] = field(default_factory=dict)  # after a rule that is not empty

    def add(self, first: _Split, rest: Items) -> None:
        """Add the texts of `first` that are not empty, each followed by the rest."""
        spend(1 + len(first.tails))
        if first.heads:
            self.heads.append((Group(tuple(first.heads)), *rest))
        for name, tails in first.tails.items():
            self.tails.setdefault(name, []).append((Group(tuple(tails)), *rest))


class _Cycle(NamedTuple):
    """A cycle holds its heads and tails, each by the name of a rule."""

    heads: dict[str, Reference]
    tails: dict[str, list[tuple[Reference, str]]]  # after that rule, each with the rule it ends


def without_left_recursion(rules: Rules) -> Rules:
    """Return equivalent rules with no left recursion. The given ones must be pruned."""
    nullable = rule_analysis.nullable(rules)
    first_calls: dict[str, list[str]] = {name: [] for name in rules}
    for name, body in rules.items():
        _find_first_calls(body, nullable, first_calls[name])
    cycles = [
        names
        for names in _strongly_connected(first_calls)
        if len(names) > 1 or names[0] in first_calls[names[0]]
    ]
    if not cycles:
        return rules
    return rule_analysis.pruned(_Transform(rules, nullable, cycles).rules())


def _find_first_calls(expression: Expression, nullable: Container[str], found: list[str]) -> bool:
    """Add the rules that may be called before any input, and return whether it is nullable."""
    match expression:
        case Reference(name):
            found.append(name)
            return name in nullable
        case Repeat(body, min_count, _):
            return _find_first_calls(body, nullable, found) or min_count == 0
        case Group(options):
            is_nullable = False
            for items in options:
                if all(_find_first_calls(item, nullable, found) for item in items):
                    is_nullable = True
            return is_nullable
    return expression == b""


def _strongly_connected(edges: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Yield the components by Gabow's search, without recursion, since a chain may be long."""
    positions: dict[str, int] = {}  # in `unfinished`, of each name that has been reached
    unfinished: list[str] = []
    finished: set[str] = set()
    starts: list[int] = []  # the positions at which a component may begin
    path = [("", iter(edges))]  # the first stands for a node with an edge to every other
    while path:
        name, targets = path[-1]
        target = next(targets, None)
        if target is None:
            path.pop()
            if path and starts[-1] == positions[name]:
                component = unfinished[starts.pop() :]
                del unfinished[positions[name] :]
                finished.update(component)
                yield component
        elif target not in positions:
            positions[target] = len(unfinished)
            starts.append(len(unfinished))
            unfinished.append(target)
            path.append((target, iter(edges[target])))
        elif target not in finished:
            while starts[-1] > positions[target]:
                starts.pop()


class _Transform:
    """The transform rewrites only the rules that are still reachable from `root`."""

    def __init__(self, given: Rules, nullable: Container[str], cycles: list[list[str]]) -> None:
        self._given = given
        self._nullable = nullable
        self._rules = dict(given)  # grows by the new ones
        self._filled: dict[str, Reference] = {}  # each rule without its empty text
        self._unwritten: dict[str, str] = {}  # the names of those, with what they are made from
        self._cycles: dict[str, _Cycle] = {}
        for names in cycles:
            self._cycles |= dict.fromkeys(names, self._cycle(names))

    def rules(self) -> Rules:
        reached: dict[str, Expression] = {}
        pending = ["root"]
        while pending:
            name = pending.pop()
            if name not in reached:
                reached[name] = self._body(name)
                pending += tree.references(reached[name])
        return reached

    def _body(self, name: str) -> Expression:
        if name in self._cycles and name in self._nullable:
            return Repeat(self._without_empty(name), min_count=0, max_count=1)
        if name in self._cycles:
            return self._from_left_corners(name)
        if name not in self._unwritten:
            return self._rules[name]
        original = self._unwritten[name]
        if original in self._cycles:
            return self._from_left_corners(original)
        return Group(tuple(self._split(self._given[original], cycle=()).heads))

    def _without_empty(self, name: str) -> Reference:
        if name not in self._nullable:
            return Reference(name)
        if name not in self._filled:
            self._filled[name] = tree.add_rule(self._rules)
            self._unwritten[self._filled[name].name] = name
        return self._filled[name]

    def _cycle(self, names: list[str]) -> _Cycle:
        cycle = _Cycle(heads={}, tails={name: [] for name in names})
        for name in names:
            split = self._split(self._given[name], cycle.tails)
            if split.heads:
                cycle.heads[name] = tree.add_rule(self._rules, Group(tuple(split.heads)))
            for first, tails in split.tails.items():
                cycle.tails[first].append((tree.add_rule(self._rules, Group(tuple(tails))), name))
        return cycle

    def _from_left_corners(self, goal: str) -> Expression:
        """Return an expression for the rule's texts, except the empty one."""
        cycle = self._cycles[goal]
        spend(sum(map(len, cycle.tails.values())))
        after = {name: tree.add_rule(self._rules) for name in cycle.tails}
        for name, tails in cycle.tails.items():
            options: list[Items] = [(tail, after[ended]) for tail, ended in tails]
            if name == goal:
                options.append(())
            self._rules[after[name].name] = Group(tuple(options))
        return Group(tuple((head, after[name]) for name, head in cycle.heads.items()))

    def _split(self, expression: Expression, cycle: Container[str]) -> _Split:
        split = _Split()
        match expression:
            case b"":
                split.is_nullable = True
            case Reference(name):
                split.is_nullable = name in self._nullable
                if name in cycle:
                    split.tails[name] = [()]
                else:
                    split.heads.append((self._without_empty(name),))
            case Repeat(body, min_count, max_count):
                first = self._split(body, cycle)
                split.is_nullable = first.is_nullable or min_count == 0
                min_left = 0 if split.is_nullable else min_count - 1
                max_left = None if max_count is None else max_count - 1
                split.add(first, self._shared((Repeat(body, min_left, max_left),)))
            case Group(options):
                for items in options:
                    self._add_sequence(split, items, cycle)
            case _:
                split.heads.append((expression,))
        return split

    def _add_sequence(self, split: _Split, items: Items, cycle: Container[str]) -> None:
        """Add a sequence, in which any item may read first if those before it are nullable."""
        firsts = []
        for item in items:
            firsts.append(self._split(item, cycle))
            if not firsts[-1].is_nullable:
                break
        else:
            split.is_nullable = True
        if len(firsts) == 1 and not firsts[0].is_nullable and not firsts[0].tails:
            split.heads.append(items)
            return
        rest = items[len(firsts) :]
        for index in reversed(range(len(firsts))):
            rest = self._shared(rest)
            split.add(firsts[index], rest)
            rest = (items[index], *rest)

    def _shared(self, items: Items) -> Items:
        """Make a rule of the items, so that they are written once however they are reached."""
        if not items:
            return items
        return (tree.add_rule(self._rules, Group((items,))),)
