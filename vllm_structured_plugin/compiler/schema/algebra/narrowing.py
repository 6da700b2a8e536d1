"""Applies an intent to a shape: closes it, orders its keys and requires its discriminator.

What is negated is never narrowed. So a schema only ever loses instances, and nothing invalid gets
in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import objects
from vllm_structured_plugin.compiler.schema.algebra.objects import Judge
from vllm_structured_plugin.compiler.schema.intent import Intent
from vllm_structured_plugin.compiler.schema.logic import any_of, negate
from vllm_structured_plugin.compiler.schema.terms import NOTHING, Shape

_UNCHANGED: frozenset[Change] = frozenset()
_CLOSED = frozenset({Change.CLOSED})


class Narrowing(NamedTuple):
    shape: Shape
    changes: frozenset[Change]


def narrowings(
    shape: Shape, intent: Intent, judge: Judge, *, must_close: bool
) -> Iterator[Narrowing]:
    """The shape as it was meant, and then wider ones, in case that leaves no instance."""
    if isinstance(shape, terms.Object):
        yield from _of_object(shape, intent, judge, must_close=must_close)
        return
    if isinstance(shape, terms.Array) and intent.closes:
        longest = terms.tighter(shape.longest, len(shape.prefix))
        if longest != shape.longest:
            yield Narrowing(replace(shape, longest=longest), _CLOSED)
    yield Narrowing(shape, _UNCHANGED)


def _of_object(
    shape: terms.Object, intent: Intent, judge: Judge, *, must_close: bool
) -> Iterator[Narrowing]:
    if any(order != shape.order for order in intent.orders):
        shape = replace(shape, order=_ordered(shape.order, intent.orders))
    if intent.closes:
        closed = _closed(shape, intent, judge)
        if must_close or _has_enough_keys(closed, intent, judge):
            yield from _with_and_without_discriminator(closed, intent, _CLOSED)
        if must_close:
            return
    yield from _with_and_without_discriminator(shape, intent, _UNCHANGED)


def _ordered(names: tuple[str, ...], orders: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Each `properties` orders its own keys, and the outermost has the last word."""
    for order in reversed(orders):
        own_keys = frozenset(order)
        in_order = iter(order)
        names = tuple(next(in_order) if name in own_keys else name for name in names)
    return names


def _closed(shape: terms.Object, intent: Intent, judge: Judge) -> terms.Object:
    names = dict.fromkeys((*shape.names, *intent.names, *intent.discriminators))
    fields = objects.fields_for(shape, names, judge)
    no_other_keys = terms.Rule(keys=negate(any_of(intent.patterns)), value=NOTHING)
    return replace(shape, fields=fields, rules=(*shape.rules, no_other_keys))


def _has_enough_keys(closed: terms.Object, intent: Intent, judge: Judge) -> bool:
    """Whether the closed object can still reach its `minProperties`."""
    if intent.patterns or closed.fewest <= len(closed.required):
        return True
    possible = [field for field in closed.fields if not judge.is_void(field.value)]
    return len(possible) >= closed.fewest


def _with_and_without_discriminator(
    shape: terms.Object, intent: Intent, changes: frozenset[Change]
) -> Iterator[Narrowing]:
    required = tuple(dict.fromkeys((*shape.required, *intent.discriminators)))
    if required != shape.required:
        yield Narrowing(replace(shape, required=required), changes | {Change.DISCRIMINATOR})
    yield Narrowing(shape, changes)
