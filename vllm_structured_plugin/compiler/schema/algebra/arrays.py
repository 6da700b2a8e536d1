"""Set operations on array shapes, and the sequences of items that a shape allows."""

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
    """How far an array has got."""

    position: int  # the index of the next item, counted no higher than it matters
    matches: tuple[int, ...]  # for each `contains`


class _NextItem(NamedTuple):
    """What one `contains` lets the next item be, and its matches after that item."""

    term: Term
    matches: int


def intersect(left: Array, right: Array) -> Array:
    listed = range(max(len(left.prefix), len(right.prefix)))
    return Array(
        prefix=tuple(both(left.item(index), right.item(index)) for index in listed),
        rest=both(left.rest, right.rest),
        shortest=max(left.shortest, right.shortest),
        longest=tighter(left.longest, right.longest),
        contains=tuple(dict.fromkeys(left.contains + right.contains)),
        unique=left.unique or right.unique,
    )


def complement(shape: Array, within: Array, origin: Origin | None) -> Iterator[Array]:
    """One shape for each way to fail. `origin` is the keyword that negates.

    No shape can say "has two equal items". A `oneOf` does without the arrays that only a repeat
    keeps out of a branch. Any other keyword is refused, if an array `within` could have one.
    """
    may_repeat = not within.unique and within.may_have_two_items
    if shape.unique and may_repeat and not (origin and origin.keyword == "oneOf"):
        with blamed(shape.unique):
            reason = 'cannot be negated by "not" or "if". Move it outside of them.'
            raise refusal("unsupported", reason)
    if shape.shortest:
        yield Array(longest=shape.shortest - 1)
    if shape.longest is not None:
        yield Array(shortest=shape.longest + 1)
    for index, item in enumerate(shape.prefix):
        yield Array(prefix=(ANYTHING,) * index + (negate(item),), shortest=index + 1)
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
        wanted.least > 0 and all(is_void(both(item, wanted.item)) for item in items)
        for wanted in shape.contains
    )


def sequences(shape: Array) -> Graph[Term]:
    """Every path spells an array, one edge an item. `longest` and `unique` are not built in.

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
        return all(matches >= wanted.least for wanted, matches in pairs)

    start = _Progress(position=0, matches=(0,) * len(shape.contains))
    return explore(start, successors, accepts).at_least(shape.shortest)


def _next_items(wanted: Contains, position: int, matches: int) -> list[_NextItem]:
    if position < wanted.start:
        return [_NextItem(ANYTHING, matches)]
    if wanted.most is None:  # a match may go uncounted, which spares a negation
        options = [_NextItem(ANYTHING, matches)]
        ceiling = wanted.least
    else:
        options = [_NextItem(negate(wanted.item), matches)]
        ceiling = wanted.most
    if matches < ceiling:
        options.append(_NextItem(wanted.item, matches + 1))
    return options
