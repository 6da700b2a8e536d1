"""Build an automaton for the *numerals* of a number shape: the decimal spellings of its values.

The automaton is the intersection of one for the syntax, one for each bound and one for each step.
Only that for the syntax checks it; the others may do anything with a malformed numeral.
The numerals with an exponent are added by `scientific`, and those of a large step are `multiples`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import automata, charset, regex
from vllm_structured_plugin.compiler.regex.automata import Automaton, Dfa
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.graph import State, explore
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.schema.algebra.numbers import exact
from vllm_structured_plugin.compiler.schema.lexical import scientific
from vllm_structured_plugin.compiler.schema.terms import Bound, Number, tighter

_ANY_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
# These have no exponent and no -0, so that numerals can be compared digit by digit.
_INTEGER = "0|-?[1-9][0-9]*"
_DECIMAL = r"(?!-[0.]*$)-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?"
_FRACTION = r"(?!-[0.]*$)-?(?:0|[1-9][0-9]*)\.[0-9]+"
_ALPHABET = {character: charset.of(character) for character in "-.0123456789"}
# Any longer, and a parser that reads doubles could round a numeral onto a multiple, or off it.
MAX_EXACT_LENGTH = 16
_EXACT_INTEGERS = 2**53  # a double holds every integer up to here
_NEAREST_TO_ZERO = Fraction(1, 10**30)  # the double next to zero has over 300 decimal places

# How a numeral compares with a bound. Times -1, an order is reversed.
_BELOW, _EQUAL, _ABOVE = -1, 0, 1


class _Comparison(NamedTuple):
    """This state says how the numeral so far compares with a bound."""

    is_negative: bool = False
    in_fraction: bool = False  # also set once the whole part is longer than the bound's
    compared: int = 0  # digits of the bound's whole part, or of its fraction
    order: int = _EQUAL  # of the magnitudes, by the first digit that differs


class _Division(NamedTuple):
    """This state is the numeral so far, as an integer divided by a step's significant digits."""

    remainder: int
    held_zeros: int  # trailing zeros, which are not yet in the remainder
    places_read: int | None  # None before the point


def spell(value: Fraction) -> str:
    """Spell the value without an exponent. It must have a finite decimal expansion."""
    places = decimal_places(value)
    digits = str(abs(int(value * 10**places))).rjust(places + 1, "0")
    unsigned = f"{digits[:-places]}.{digits[-places:]}" if places else digits
    return f"-{unsigned}" if value < 0 else unsigned


@cached(automata.CACHE_BYTES)
def language(shape: Number) -> Language:
    if shape.max_length is not None:  # share the cached automaton of the shape without it
        texts = language(replace(shape, max_length=None))
        return texts._replace(max_length=tighter(texts.max_length, shape.max_length))
    if shape in (Number(), Number(low=Bound(Fraction(0)))):  # only the sign is constrained
        pattern = _ANY_NUMBER.removeprefix("-?") if shape.low else _ANY_NUMBER
        return Language(regex.automaton(pattern, Dialect.PYTHON, fullmatch=True))
    if shape.is_integer:
        return Language(_without_exponent(for_integers(shape), _INTEGER))

    fractions = for_fractions(shape)
    if any(bound and abs(bound.value) > _EXACT_INTEGERS for bound in (shape.low, shape.high)):
        parts = [
            _without_exponent(for_integers(shape), _INTEGER),
            _without_exponent(fractions, _FRACTION),
        ]
    else:
        parts = [_without_exponent(fractions, _DECIMAL)]
    if shape.step or shape.avoided_steps:
        return Language(automata.union(parts), max_length=MAX_EXACT_LENGTH)
    return Language(automata.union([*parts, scientific.within(*_signed(shape, fractions))]))


def for_integers(shape: Number) -> Number:
    """Adjust the bounds for a numeral that a parser may read exactly."""
    low = shape.low and _as_either_type(shape.low, _ABOVE)
    high = shape.high and _as_either_type(shape.high, _BELOW)
    return replace(shape, low=low, high=high)


def for_fractions(shape: Number) -> Number:
    """Adjust the bounds for a numeral that a parser rounds to a double. They become inclusive."""
    low = shape.low and _at_a_double(shape.low, _ABOVE)
    high = shape.high and _at_a_double(shape.high, _BELOW)
    return replace(shape, low=low, high=high)


def _signed(shape: Number, fractions: Number) -> tuple[Bound | None, Bound | None]:
    """Return the bounds of the fractions, but keep one at zero, which an exponent can approach."""
    low = shape.low if shape.low and shape.low.value == 0 else fractions.low
    high = shape.high if shape.high and shape.high.value == 0 else fractions.high
    return low, high


def _as_either_type(bound: Bound, side: int) -> Bound:
    """Tighten a bound such as 1e23, which may have been read as a slightly smaller double."""
    if not _EXACT_INTEGERS < abs(bound.value) < sys.float_info.max:
        return bound
    double = float(bound.value)
    is_tighter = side * (Fraction(double) - bound.value) > 0
    if is_tighter and exact(double) == bound.value:
        return Bound(Fraction(double), bound.exclusive)
    return bound


def _at_a_double(bound: Bound, side: int) -> Bound:
    """2.999999999999999999 is below 3 but parses as 3, so stop at the neighbouring double.

    Likewise 9223372036854775806.5 is below 2**63 - 1, but parses as 2**63.
    """
    if abs(bound.value) >= sys.float_info.max:
        return Bound(bound.value + side) if bound.exclusive else bound
    if bound.value == 0:
        return Bound(side * _NEAREST_TO_ZERO) if bound.exclusive else bound
    double = float(bound.value)
    rounds_outwards = abs(double) > _EXACT_INTEGERS and side * (bound.value - Fraction(double)) > 0
    if bound.exclusive or rounds_outwards:
        return Bound(exact(math.nextafter(double, side * math.inf)))
    return bound


@cached(automata.CACHE_BYTES)
def _without_exponent(shape: Number, syntax: str) -> Automaton:
    if shape.low and shape.high:  # many ranges start at the same bound, which is then cached
        above = _without_exponent(replace(shape, high=None), syntax)
        return automata.intersect(above, _beyond(shape.high, _BELOW))
    parts: list[Automaton] = [regex.automaton(syntax, Dialect.PYTHON, fullmatch=True)]
    for bound, side in ((shape.low, _ABOVE), (shape.high, _BELOW)):
        if bound:
            parts.append(_beyond(bound, side))
    if shape.step and not (shape.is_integer and shape.step == 1):
        parts.append(_multiples(shape.step))
    parts.extend(automata.complement(_multiples(step)) for step in shape.avoided_steps)
    return reduce(automata.intersect, parts)


def _beyond(bound: Bound, side: int) -> Dfa:
    """Return a DFA for the numerals on that side of the bound: _ABOVE or _BELOW."""
    whole, _, fraction = spell(abs(bound.value)).partition(".")

    def advance(state: _Comparison, character: str) -> _Comparison:
        is_negative, in_fraction, compared, order = state
        if character == "-":
            return _Comparison(is_negative=True)
        if character == ".":
            if not in_fraction and compared < len(whole):
                order = _BELOW  # a shorter whole part, whatever its digits
            return _Comparison(is_negative, in_fraction=True, order=order)
        if in_fraction and order != _EQUAL:
            return _Comparison(is_negative, in_fraction=True, order=order)
        if not in_fraction and compared == len(whole):  # a longer one
            return _Comparison(is_negative, in_fraction=True, order=_ABOVE)
        digits = fraction if in_fraction else whole
        if order == _EQUAL:
            digit = digits[compared] if compared < len(digits) else "0"
            if character != digit:
                order = _ABOVE if character > digit else _BELOW
        return _Comparison(is_negative, in_fraction, min(compared + 1, len(digits)), order)

    def accepts(state: _Comparison) -> bool:
        if not state.in_fraction:
            state = advance(state, ".")
        order = state.order
        if order == _EQUAL and state.compared < len(fraction):
            order = _BELOW  # the bound has more digits, and its last is not 0
        if state.is_negative != (bound.value < 0):
            order = _BELOW if state.is_negative else _ABOVE
        elif state.is_negative:
            order = -order
        return order == side or (order == _EQUAL and not bound.exclusive)

    return _machine(_Comparison(), advance, accepts)


def _multiples(step: Fraction) -> Dfa:
    """Return a DFA that does long division, with step and numeral both scaled to integers."""
    places = decimal_places(step)
    scaled = str(int(step * 10**places))
    # Counting the trailing zeros apart keeps a multiple of 1,000,000 to a few states.
    significant = scaled.rstrip("0")
    modulus = int(significant)
    zeros = len(scaled) - len(significant)

    def advance(state: _Division, character: str) -> _Division | None:
        remainder, held_zeros, places_read = state
        if character == "-":
            return state
        if character == ".":
            return _Division(remainder, held_zeros, places_read=0)
        if places_read == places:  # finer than the step
            return state if character == "0" else None
        if places_read is not None:
            places_read += 1
        if character != "0":
            remainder = remainder * 10 ** (held_zeros + 1) + int(character)
            held_zeros = 0
        elif held_zeros < zeros:
            held_zeros += 1
        else:
            remainder *= 10
        return _Division(remainder % modulus, held_zeros, places_read)

    def accepts(state: _Division) -> bool:
        unwritten_places = places - (state.places_read or 0)
        remainder: int = state.remainder * 10**unwritten_places % modulus
        return state.held_zeros == zeros and remainder == 0

    # Zero is a multiple of every step, so the start counts as having all its zeros.
    return _machine(_Division(remainder=0, held_zeros=zeros, places_read=None), advance, accepts)


def _machine(
    start: State, advance: Callable[[State, str], State | None], accepts: Callable[[State], bool]
) -> Dfa:
    """Build a DFA. `advance` gives the state after a character, or None for a dead end."""

    def successors(state: State) -> Iterator[tuple[CharSet, State]]:
        edges = ((chars, advance(state, character)) for character, chars in _ALPHABET.items())
        return automata.grouped((chars, target) for chars, target in edges if target is not None)

    return Dfa(explore(start, successors, accepts))


def decimal_places(value: Fraction) -> int:
    places = 0
    while 10**places % value.denominator != 0:
        places += 1
    return places
