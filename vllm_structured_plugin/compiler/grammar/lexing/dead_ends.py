"""Refuse a grammar in which look-around leaves an output no way to its end."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import TypeAlias

from vllm_structured_plugin.common.errors import RefusalError, excerpt, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar.lexing.boundaries import Boundaries
from vllm_structured_plugin.compiler.grammar.lexing.endings import NO_DEMAND
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat

_Endings: TypeAlias = frozenset[int]

_MAX_COPIES = 3  # of a repeat's body; after so many, the endings mostly repeat


def check(rules: Rules, root: str, nullable: Container[str], boundaries: Boundaries) -> None:
    """The rules' only leaves are references. Those that are to no rule are terminals."""
    if boundaries.barred:
        _Search(rules, nullable, boundaries).check(root)


class _Search:
    def __init__(self, rules: Rules, nullable: Container[str], boundaries: Boundaries) -> None:
        self._rules = rules
        self._nullable = nullable
        self._boundaries = boundaries
        known = (ending for variants in boundaries.variants.values() for ending in variants)
        self._all = frozenset(known)
        # For each rule and each ending before it, the endings that it can have.
        self._after = {(name, ending): _Endings() for name in rules for ending in self._all}
        has_grown = True
        while has_grown:
            has_grown = False
            for name, ending in reversed(self._after):
                found = self._forward(rules[name], frozenset({ending}))
                has_grown |= found != self._after[name, ending]
                self._after[name, ending] = found

    def check(self, root: str) -> None:
        pending = [(root, frozenset({NO_DEMAND}), self._all)]
        seen = set(pending)
        while pending:
            name, before, good = pending.pop()
            for use in self._uses(self._rules[name], before, good):
                if use not in seen:
                    seen.add(use)
                    pending.append(use)

    def _uses(
        self, expression: Expression, before: _Endings, good: _Endings
    ) -> Iterator[tuple[str, _Endings, _Endings]]:
        """Check each terminal, and yield each rule. After a `good` ending, the rest can follow."""
        match expression:
            case Reference(name) if name in self._rules:
                yield name, before, good
            case Reference(name):
                for ending in before:
                    if not self._boundaries.endings_after(name, ending) <= good:
                        raise self._refusal()
            case Repeat(body, 0, None):
                inside = self._forward(expression, before)
                yield from self._uses(body, inside, self._backward(expression, good))
            case Repeat():
                yield from self._uses(_unrolled(expression), before, good)
            case Group(options):
                for items in options:
                    goods = [good]
                    for item in reversed(items[1:]):
                        goods.append(self._backward(item, goods[-1]))
                    reached = before
                    for item in items:
                        yield from self._uses(item, reached, goods.pop())
                        reached = self._forward(item, reached)

    def _refusal(self) -> RefusalError:
        barred = excerpt(", ".join(self._boundaries.barred))
        reason = f"has outputs that can never end, since look-around keeps {barred} from following."
        return refusal("unsatisfiable", reason)

    def _backward(self, expression: Expression, good: _Endings) -> _Endings:
        return frozenset(
            ending for ending in self._all if self._forward(expression, frozenset({ending})) & good
        )

    def _forward(self, expression: Expression, before: _Endings) -> _Endings:
        spend(1)
        match expression:
            case Reference(name) if name in self._rules:
                return _Endings().union(*(self._after[name, ending] for ending in before))
            case Reference(name):
                skipped = before if name in self._nullable else _Endings()
                return skipped.union(*(self._boundaries.endings_after(name, one) for one in before))
            case Repeat(body, 0, None):
                while (reached := before | self._forward(body, before)) != before:
                    before = reached
            case Repeat():
                return self._forward(_unrolled(expression), before)
            case Group(options):
                return _Endings().union(*(self._along(items, before) for items in options))
        return before

    def _along(self, items: Items, before: _Endings) -> _Endings:
        for item in items:
            before = before and self._forward(item, before)
        return before


def _unrolled(repeat: Repeat[Expression]) -> Expression:
    needed = (repeat.body,) * min(repeat.min_count, _MAX_COPIES)
    if repeat.max_count == repeat.min_count:
        return Group((needed,))
    if repeat.max_count == repeat.min_count + 1:
        return Group((needed, (*needed, repeat.body)))
    return Group(((*needed, Repeat(repeat.body, 0, None)),))
