"""Intersect and complement array shapes, and find the sequences of items that a shape allows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.regex.graph import Graph, explore
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, blamed
from vllm_structured_plugin.compiler.schema.logic import all_of, both, negate
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Array, Contains, Term, tighter


class _Progress(NamedTuple):
    position: int  # the index of the next item, counted no higher than it matters
    matches: tuple[int, ...]  # for each `contains`


class _NextItem(NamedTuple):
    """This says what one `contains` lets the next item be, and its matches after that item."""

    term: Term
    matches: int


def intersect(left: Array, right: Array) -> Array:
    listed = range(max(len(left.prefix), len(right.prefix)))
    return Array(
        prefix=tuple(both(left.item(index), right.item(index)) for index in listed),
        rest=both(left.rest, right.rest),
        min_length=max(left.min_length, right.min_length),
        max_length=tighter(left.max_length, right.max_length),
        contains=tuple(dict.fromkeys(left.contains + right.contains)),
        unique=left.unique or right.unique,
    )


def complement(shape: Array, within: Array, origin: Origin | None) -> Iterator[Array]:
    """Yield one shape for each way to fail. `origin` is the keyword that negates.

    No shape can say "has two equal items". A `oneOf` does without the arrays that only a duplicate
    keeps out of a branch. Any other keyword is refused, if an array `within` could have one.
    """
    may_repeat = not within.unique and within.may_have_two_items
    if shape.unique and may_repeat and not (origin and origin.keyword == "oneOf"):
        with blamed(shape.unique):
            reason = 'cannot be negated by "not" or "if". Move it outside of them.'
            raise refusal("unsupported", reason)
    if shape.min_length:
        yield Array(max_length=shape.min_length - 1)
    if shape.max_length is not None:
        yield Array(min_length=shape.max_length + 1)
    for index, item in enumerate(shape.prefix):
        yield Array(prefix=(ANYTHING,) * index + (negate(item),), min_length=index + 1)
    if shape.rest is not ANYTHING:
        yield Array(contains=(Contains(negate(shape.rest), start=len(shape.prefix)),))
    for wanted in shape.contains:
        if wanted.min_count:
            yield Array(contains=(wanted._replace(min_count=0, max_count=wanted.min_count - 1),))
        if wanted.max_count is not None:
            yield Array(contains=(wanted._replace(min_count=wanted.max_count + 1, max_count=None),))


def is_empty(shape: Array, is_unsatisfiable: Callable[[Term], bool]) -> bool:
    if shape.max_length is not None and shape.min_length > shape.max_length:
        return True
    items = (*shape.prefix, shape.rest)
    if any(map(is_unsatisfiable, items[: shape.min_length])):
        return True
    return any(
        wanted.min_count > 0 and all(is_unsatisfiable(both(item, wanted.item)) for item in items)
        for wanted in shape.contains
    )


def sequences(shape: Array) -> Graph[Term]:
    """Return a graph with an edge for each item. It ignores `max_length` and `unique`.

    No edge leads back to the start, so the item that needs no comma before it is known.
    """
    last_position = max(1, len(shape.prefix), *(wanted.start for wanted in shape.contains))

    def successors(progress: _Progress) -> Iterator[tuple[Term, _Progress]]:
        options = [
            _next_items(wanted, progress.position, matches)
            for wanted, matches in zip(shape.contains, progress.matches, strict=True)
        ]
        position = min(progress.position + 1, last_position)
        for chosen in itertools.product(*options):
            item = all_of((shape.item(progress.position), *(option.term for option in chosen)))
            yield item, _Progress(position, tuple(option.matches for option in chosen))

    def accepts(progress: _Progress) -> bool:
        pairs = zip(shape.contains, progress.matches, strict=True)
        return all(matches >= wanted.min_count for wanted, matches in pairs)

    start = _Progress(position=0, matches=(0,) * len(shape.contains))
    return explore(start, successors, accepts).with_min_length(shape.min_length)


def _next_items(wanted: Contains, position: int, matches: int) -> list[_NextItem]:
    if position < wanted.start:
        return [_NextItem(ANYTHING, matches)]
    if wanted.max_count is None:  # a match may go uncounted, which spares a negation
        options = [_NextItem(ANYTHING, matches)]
        ceiling = wanted.min_count
    else:
        options = [_NextItem(negate(wanted.item), matches)]
        ceiling = wanted.max_count
    if matches < ceiling:
        options.append(_NextItem(wanted.item, matches + 1))
    return options
