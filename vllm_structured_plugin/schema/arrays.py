"""Set operations on array shapes, and the sequences of items that a shape allows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.regular.graph import Graph, explore
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    Array,
    Contains,
    Term,
    all_of,
    both,
    negate,
    tighter,
)

_Progress = tuple[int, tuple[int, ...]]  # the index of the next item; matches for each `contains`


def intersect(left: Array, right: Array) -> Array:
    listed = range(max(len(left.prefix), len(right.prefix)))
    return Array(
        tuple(both(left.item(index), right.item(index)) for index in listed),
        both(left.rest, right.rest),
        max(left.shortest, right.shortest),
        tighter(left.longest, right.longest),
        tuple(dict.fromkeys(left.contains + right.contains)),
        left.unique or right.unique,
    )


def complement(shape: Array, within: Array) -> Iterator[Array]:
    if shape.unique and not within.unique and tighter(within.longest, 2) == 2:
        with blamed(shape.unique):
            reason = 'cannot be negated by "not", "oneOf" or "if". Move it outside of them.'
            raise refusal("unsupported", reason)
    if shape.shortest:
        yield Array(longest=shape.shortest - 1)
    if shape.longest is not None:
        yield Array(shortest=shape.longest + 1)
    for index, item in enumerate(shape.prefix):
        yield Array((ANYTHING,) * index + (negate(item),), shortest=index + 1)
    if shape.rest is not ANYTHING:
        yield Array(contains=(Contains(negate(shape.rest), start=len(shape.prefix)),))
    for wanted in shape.contains:
        if wanted.least:
            yield Array(contains=(wanted._replace(least=0, most=wanted.least - 1),))
        if wanted.most is not None:
            yield Array(contains=(wanted._replace(least=wanted.most + 1, most=None),))


def is_empty(shape: Array, is_void: Callable[[Term], bool]) -> bool:
    if shape.longest is not None and shape.shortest > shape.longest:
        return True
    items = (*shape.prefix, shape.rest)
    if any(map(is_void, items[: shape.shortest])):
        return True
    return any(
        wanted.least and all(is_void(both(item, wanted.item)) for item in items)
        for wanted in shape.contains
    )


def sequences(shape: Array) -> Graph[Term]:
    """Every path spells an array, one edge an item. Only the first item leaves node 0."""
    last = max(1, len(shape.prefix), *(wanted.start for wanted in shape.contains))

    def successors(progress: _Progress) -> Iterator[tuple[Term, _Progress]]:
        index, counts = progress
        pairs = zip(shape.contains, counts, strict=True)
        for choice in itertools.product(*(_tally(wanted, index, n) for wanted, n in pairs)):
            item = all_of((shape.item(index), *(term for term, _ in choice)))
            yield item, (min(index + 1, last), tuple(count for _, count in choice))

    def accepts(progress: _Progress) -> bool:
        return all(n >= wanted.least for wanted, n in zip(shape.contains, progress[1], strict=True))

    start: _Progress = (0, (0,) * len(shape.contains))
    return explore(start, successors, accepts).at_least(shape.shortest)


def _tally(wanted: Contains, index: int, count: int) -> list[tuple[Term, int]]:
    """What the next item may be, and the count of matches after it."""
    if index < wanted.start:
        return [(ANYTHING, count)]
    ceiling = wanted.least if wanted.most is None else wanted.most
    uncounted = (ANYTHING if wanted.most is None else negate(wanted.item), count)
    return [uncounted, (wanted.item, count + 1)] if count < ceiling else [uncounted]
