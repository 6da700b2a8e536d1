"""Describe the numerals of a large step, such as the multiples of 1,048,576.

An automaton would have a state for each remainder, so a program keeps that in its register. It
first guesses the numeral's *pattern*: its sign, its length and the position of its point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema.lexical import numerals
from vllm_structured_plugin.compiler.schema.terms import Number
from vllm_structured_plugin.program.instructions import UNLIMITED

_MAX_REMAINDERS = 2000  # in an automaton
_MAX_DIGITS = 40  # of an integer, unless its bounds have more


class Pattern(NamedTuple):
    """Without the point, its digits are a multiple of `modulus` in `values`, and then zeros."""

    sign: str
    length: int  # in digits, without those zeros
    zeros: int
    places: int  # how many of all the digits follow the point
    modulus: int
    values: range


def is_large(shape: Number) -> bool:
    return not shape.avoided_steps and _modulus(shape) > _MAX_REMAINDERS


def is_beyond_register(shape: Number) -> bool:
    return is_large(shape) and _modulus(shape) >= UNLIMITED


def patterns(shape: Number) -> Iterator[Pattern]:
    """Yield the shape's patterns, each of which has at least one numeral."""
    assert shape.step is not None
    bounds = [len(numerals.spell(bound.value)) for bound in (shape.low, shape.high) if bound]
    max_length = max(_MAX_DIGITS, *bounds, 0) if shape.is_integer else numerals.MAX_EXACT_LENGTH
    # Allow one decimal place even for a whole step, as in 100003.0.
    max_places = 0 if shape.is_integer else max(numerals.decimal_places(shape.step), 1)
    for sign in ("", "-"):
        for places in range(max_places + 1):
            unit = (shape.step * 10**places).numerator
            zeros = len(str(unit)) - len(str(unit).rstrip("0"))
            modulus = unit // 10**zeros
            allowed = _magnitudes(shape, sign, Fraction(10**zeros, 10**places))
            for digits in range(places + 1, max_length - len(sign) - bool(places) + 1):
                spend(1)
                length = max(digits - zeros, 0)
                first = 0 if digits == places + 1 else max(10 ** (digits - 1) // 10**zeros, 1)
                values = range(max(first, allowed.start), min(10**length, allowed.stop))
                if -values.start % modulus < values.stop - values.start:
                    yield Pattern(sign, length, digits - length, places, modulus, values)


def _modulus(shape: Number) -> int:
    """Return the step's significant digits."""
    if shape.step is None:
        return 1
    return int(numerals.spell(shape.step).replace(".", "").strip("0"))


def _magnitudes(shape: Number, sign: str, unit: Fraction) -> range:
    """Return the magnitudes, in units, of the numbers with that sign within the bounds."""
    near, far = (shape.high, shape.low) if sign else (shape.low, shape.high)
    if sign:
        unit = -unit
    start = 1 if sign else 0
    if near:
        units = near.value / unit
        start = max(start, math.floor(units) + 1 if near.exclusive else math.ceil(units))
    stop = start + 10**_MAX_DIGITS
    if far:
        units = far.value / unit
        stop = math.ceil(units) if far.exclusive else math.floor(units) + 1
    return range(start, stop)
