"""Set operations on object shapes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    NOTHING,
    Object,
    Origin,
    Term,
    Witness,
    all_of,
    both,
    negate,
    tighter,
)


class Judge(Protocol):
    """The questions about terms that these operations ask of the algebra."""

    def is_void(self, term: Term) -> bool: ...
    def allows_text(self, term: Term, text: str) -> bool: ...
    def refuses_text(self, term: Term, text: str) -> bool: ...


def value_of(shape: Object, name: str, judge: Judge) -> Term:
    if term := shape.by_name.get(name):
        return term
    if not shape.rules:
        return ANYTHING
    return all_of(
        value
        for keys, value in shape.rules
        if keys is ANYTHING or not judge.refuses_text(keys, name)
    )


def intersect(left: Object, right: Object, judge: Judge) -> Object:
    names = left.by_name | right.by_name
    spend(len(names) // 4)
    return Object(
        tuple((n, both(value_of(left, n, judge), value_of(right, n, judge))) for n in names),
        tuple(dict.fromkeys(left.rules + right.rules)),
        tuple(dict.fromkeys(left.required + right.required)),
        tuple(dict.fromkeys(left.order + right.order)),
        max(left.fewest, right.fewest),
        tighter(left.most, right.most),
        tuple(dict.fromkeys(left.witnesses + right.witnesses)),
        left.origin if left.fewest >= right.fewest else right.origin,
    )


def complement(shape: Object, origin: Origin | None) -> Iterator[Object]:
    """Of a shape as read from a schema: those have no witnesses."""
    for name in shape.required:
        yield Object(fields=((name, NOTHING),))
    for name, value in shape.fields:
        yield having(name, negate(value))
    for keys, value in shape.rules:
        yield Object(witnesses=(Witness(keys, negate(value), tuple(shape.by_name), origin),))
    if shape.fewest:
        yield Object(most=shape.fewest - 1)
    if shape.most is not None:
        yield Object(fewest=shape.most + 1, origin=origin)


def having(name: str, value: Term) -> Object:
    return Object(fields=((name, value),), required=(name,))


def is_empty(shape: Object, judge: Judge) -> bool:
    if shape.most is not None and max(shape.fewest, len(shape.required)) > shape.most:
        return True
    if any(judge.is_void(value_of(shape, name, judge)) for name in shape.required):
        return True
    return any(
        not _may_be_unnamed(shape, witness, judge) and not named_witnesses(shape, witness, judge)
        for witness in shape.witnesses
    )


def named_witnesses(shape: Object, witness: Witness, judge: Judge) -> list[str]:
    """The keys, of those that the shape mentions, that could be the witness."""
    return [
        name
        for name in shape.names
        if name not in witness.other_than
        and judge.allows_text(witness.keys, name)
        and not judge.is_void(both(value_of(shape, name, judge), witness.value))
    ]


def _may_be_unnamed(shape: Object, witness: Witness, judge: Judge) -> bool:
    values = (value for keys, value in shape.rules if keys in (ANYTHING, witness.keys))
    return not judge.is_void(all_of((*values, witness.value)))
