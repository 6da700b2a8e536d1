"""`unevaluatedProperties` and `unevaluatedItems`, as a union over the branches that may hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema.assertions import Assertions
from vllm_structured_plugin.schema.document import Place
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    Array,
    Object,
    Rule,
    Term,
    all_of,
    any_of,
    both,
    if_same_type,
    negate,
)


class Branch(NamedTuple):
    term: Term
    places: tuple[Place, ...]  # the subschemas that have evaluated the instance if `term` holds


class Choice(NamedTuple):
    """At least one of the branches holds."""

    branches: list[Branch]
    overlapping: bool = False

    @property
    def term(self) -> Term:
        return any_of(branch.term for branch in self.branches)


class Source(Protocol):
    def assertions(self, place: Place) -> Assertions: ...
    def choices(self, place: Place, own: Assertions) -> Iterator[Choice]: ...


class _Case(NamedTuple):
    """Where `condition` holds, this much of the instance has been evaluated."""

    condition: Term = ANYTHING
    names: tuple[str, ...] = ()
    prefix: int = 0
    matched: tuple[Term, ...] = ()  # keys of an object, or items of an array

    def join(self, other: _Case) -> _Case:
        spend(8)
        return _Case(
            both(self.condition, other.condition),
            tuple(dict.fromkeys(self.names + other.names)),
            max(self.prefix, other.prefix),
            self.matched + other.matched,
        )


def term(source: Source, place: Place, keyword: str) -> Term:
    own = source.assertions(place)
    rest = own.read(own.keywords[keyword])

    def remainder(case: _Case) -> Object | Array:
        if keyword == "unevaluatedItems":
            return Array((ANYTHING,) * case.prefix, any_of((*case.matched, rest)))
        fields = tuple((name, ANYTHING) for name in case.names)
        return Object(fields, (Rule(negate(any_of(case.matched)), rest),))

    cases = _cases(source, place, keyword, ())
    return any_of(both(case.condition, if_same_type(remainder(case))) for case in cases)


def _cases(source: Source, place: Place, keyword: str, within: tuple[int, ...]) -> list[_Case]:
    own = source.assertions(place)
    if own.node in within:
        raise refusal("unsatisfiable", "depends on a reference that leads back to itself.")
    if within and keyword in own.keywords:
        return [_Case(matched=(ANYTHING,))]
    cases = [_evaluated_by(own, keyword)]
    for choice in source.choices(place, own):
        options = []
        for branches in _holding(choice):
            joined = [_Case(all_of(branch.term for branch in branches))]
            for inner in (inner for branch in branches for inner in branch.places):
                joined = _product(joined, _cases(source, inner, keyword, (*within, own.node)))
            options.extend(joined)
        if any(option[1:] != _Case()[1:] for option in options):
            cases = _product(cases, options)
    return cases


def _holding(choice: Choice) -> Iterator[tuple[Branch, ...]]:
    """Every set of branches that can hold together."""
    most = len(choice.branches) if choice.overlapping else 1
    for count in range(1, most + 1):
        yield from itertools.combinations(choice.branches, count)


def _product(lefts: list[_Case], rights: list[_Case]) -> list[_Case]:
    return [left.join(right) for left in lefts for right in rights]


def _evaluated_by(own: Assertions, keyword: str) -> _Case:
    if own.is_partial:  # what was dropped might have evaluated anything
        return _Case(matched=(ANYTHING,))
    if keyword == "unevaluatedProperties":
        if "additionalProperties" in own.keywords:
            return _Case(matched=(ANYTHING,))
        names = tuple(own.keywords.get("properties", ()))
        return _Case(names=names, matched=tuple(own.key_patterns()))
    prefix, rest = own.tuple_items()
    if rest is not None:
        return _Case(matched=(ANYTHING,))
    matched = (own.read(own.keywords["contains"]),) if "contains" in own.keywords else ()
    return _Case(prefix=len(prefix), matched=matched)
