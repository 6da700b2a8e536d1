"""Intersect and complement number shapes, in exact arithmetic. `numerals` spells their values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema.terms import Bound, Number


def exact(value: float) -> Fraction:
    """Return the number as it was written: 0.1 is a tenth, not the nearest binary fraction."""
    return Fraction(value if isinstance(value, int) else repr(value))


def intersect(left: Number, right: Number) -> Number:
    lows = [bound for bound in (left.low, right.low) if bound]
    highs = [bound for bound in (left.high, right.high) if bound]
    step = left.step or right.step
    if left.step and right.step:  # their least common multiple
        step = Fraction(
            math.lcm(left.step.numerator, right.step.numerator),
            math.gcd(left.step.denominator, right.step.denominator),
        )
    return Number(
        # Of two bounds at one value, the exclusive one is the tighter.
        low=max(lows, key=lambda bound: (bound.value, bound.exclusive), default=None),
        high=min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None),
        step=step,
        avoided_steps=tuple(dict.fromkeys(left.avoided_steps + right.avoided_steps)),
        is_integer=left.is_integer or right.is_integer,
        origin=left.origin or right.origin,
    )


def complement(shape: Number) -> Iterator[Number]:
    """Yield one shape for each way to fail."""
    if shape.low:
        yield Number(high=Bound(shape.low.value, not shape.low.exclusive))
    if shape.high:
        yield Number(low=Bound(shape.high.value, not shape.high.exclusive))
    if shape.step:
        yield Number(avoided_steps=(shape.step,), origin=shape.origin)
    for step in shape.avoided_steps:
        yield Number(step=step, origin=shape.origin)


def is_empty(shape: Number) -> bool:
    if shape.step and _is_avoided(shape, shape.step):  # then so is each multiple of it
        return True
    return members(shape, max_count=1) == []


def members(shape: Number, max_count: int) -> list[Fraction] | None:
    """Return every number in the shape, or None if there are more than `max_count`."""
    low = shape.low
    high = shape.high
    if not low or not high:
        return None
    candidates: Iterable[Fraction]
    if step := shape.step:
        first = math.ceil(low.value / step)
        last = math.floor(high.value / step)
        candidates = (index * step for index in range(first, last + 1))
    elif low.value < high.value:
        return None
    else:
        candidates = [low.value] if low.value == high.value else []
    excluded = [bound.value for bound in (low, high) if bound.exclusive]
    found = []
    for value in candidates:
        spend(1)
        if value not in excluded and not _is_avoided(shape, value):
            found.append(value)
            if len(found) > max_count:
                return None
    return found


def holds(shape: Number, value: Fraction) -> bool:
    point = Bound(value)
    return not is_empty(intersect(shape, Number(low=point, high=point)))


def _is_avoided(shape: Number, value: Fraction) -> bool:
    return any(value % step == 0 for step in shape.avoided_steps)
