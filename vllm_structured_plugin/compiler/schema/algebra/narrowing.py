"""Apply an intent to a shape: close it, order its keys and require its discriminator.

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
from vllm_structured_plugin.compiler.schema.algebra.objects import Oracle
from vllm_structured_plugin.compiler.schema.intent import Intent
from vllm_structured_plugin.compiler.schema.logic import any_of, negate
from vllm_structured_plugin.compiler.schema.terms import NOTHING, Shape

_UNCHANGED: frozenset[Change] = frozenset()
_CLOSED = frozenset({Change.CLOSED})


class Narrowing(NamedTuple):
    shape: Shape
    changes: frozenset[Change]


def narrowings(
    shape: Shape, intent: Intent, oracle: Oracle, *, must_close: bool
) -> Iterator[Narrowing]:
    """Yield the shape as it was intended, and then wider ones in case that has no instance."""
    if isinstance(shape, terms.Object):
        yield from _of_object(shape, intent, oracle, must_close=must_close)
        return
    if isinstance(shape, terms.Array) and intent.closes:
        max_length = terms.tighter(shape.max_length, len(shape.prefix))
        if max_length != shape.max_length:
            yield Narrowing(replace(shape, max_length=max_length), _CLOSED)
    yield Narrowing(shape, _UNCHANGED)


def _of_object(
    shape: terms.Object, intent: Intent, oracle: Oracle, *, must_close: bool
) -> Iterator[Narrowing]:
    if any(order != shape.order for order in intent.orders):
        shape = replace(shape, order=_ordered(shape.order, intent.orders))
    if intent.closes:
        closed = _closed(shape, intent, oracle)
        if must_close or _has_enough_keys(closed, intent, oracle):
            yield from _with_and_without_discriminator(closed, intent, _CLOSED)
        if must_close:
            return
    yield from _with_and_without_discriminator(shape, intent, _UNCHANGED)


def _ordered(names: tuple[str, ...], orders: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Let each `properties` order its own keys. The outermost one takes precedence."""
    for order in reversed(orders):
        own_keys = frozenset(order)
        in_order = iter(order)
        names = tuple(next(in_order) if name in own_keys else name for name in names)
    return names


def _closed(shape: terms.Object, intent: Intent, oracle: Oracle) -> terms.Object:
    names = dict.fromkeys((*shape.names, *intent.names, *intent.discriminators))
    fields = objects.fields_for(shape, names, oracle)
    no_other_keys = terms.Rule(keys=negate(any_of(intent.patterns)), value=NOTHING)
    return replace(shape, fields=fields, rules=(*shape.rules, no_other_keys))


def _has_enough_keys(closed: terms.Object, intent: Intent, oracle: Oracle) -> bool:
    """Return whether the closed object can still reach its `minProperties`."""
    if intent.patterns or closed.min_properties <= len(closed.required):
        return True
    possible = [field for field in closed.fields if not oracle.is_unsatisfiable(field.value)]
    return len(possible) >= closed.min_properties


def _with_and_without_discriminator(
    shape: terms.Object, intent: Intent, changes: frozenset[Change]
) -> Iterator[Narrowing]:
    required = tuple(dict.fromkeys((*shape.required, *intent.discriminators)))
    if required != shape.required:
        yield Narrowing(replace(shape, required=required), changes | {Change.DISCRIMINATOR})
    yield Narrowing(shape, changes)
