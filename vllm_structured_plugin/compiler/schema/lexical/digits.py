"""Bound the runs of digits, so that a model that loops in a number reaches its end.

They are part of the intended reading. A bound that would leave no value is not applied.
"""

from __future__ import annotations

from dataclasses import replace

from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.lexical import multiples, numerals
from vllm_structured_plugin.compiler.schema.terms import Number, String, TextTest

_MAX_NUMBER_LENGTH = 40  # characters: a signed 128-bit integer fits
_SPARE_DIGITS = 20  # beyond a bound that is itself long; a double has 17
_TIME_FORMATS = frozenset(TextTest("format", name) for name in ("time", "date-time", "duration"))
_NO_LONG_RUN = String(tests=(TextTest("pattern", "[0-9]{19}", wanted=False),))  # attoseconds fit


def bounded_number(shape: Number) -> Number:
    if multiples.is_large(shape):  # those have a bound of their own
        return shape
    named = [bound.value for bound in (shape.low, shape.high) if bound]
    if shape.step:
        named.append(shape.step)
    needed = (len(numerals.spell(value)) + _SPARE_DIGITS for value in named)
    bounded = replace(shape, max_length=max((_MAX_NUMBER_LENGTH, *needed)))
    return shape if numerals.language(bounded).is_empty() else bounded


def bounded_string(shape: String) -> String:
    if _TIME_FORMATS.isdisjoint(shape.tests):
        return shape
    bounded = strings.intersect(shape, _NO_LONG_RUN)
    return shape if strings.is_empty(bounded) else bounded
