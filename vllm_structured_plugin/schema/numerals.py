"""The decimal spellings of the numbers in a shape."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, reduce

from vllm_structured_plugin.regular import charset, dfa, regex
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dfa import Dfa
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.graph import State, explore
from vllm_structured_plugin.regular.regex import Language
from vllm_structured_plugin.schema.numbers import exact
from vllm_structured_plugin.schema.terms import Bound, Number, tighter

_ANY_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_INTEGER = "0|-?[1-9][0-9]*"
_DECIMAL = r"(?!-[0.]*$)-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?"
_ALPHABET = {character: charset.of(character) for character in "-.0123456789"}
# Any longer, and a parser that reads doubles could round a numeral onto a multiple, or off it.
_LONGEST_EXACT = 16
_NEAREST_TO_ZERO = Fraction(1, 10**30)


def spell(value: Fraction) -> str:
    places = _places(value)
    digits = str(abs(int(value * 10**places))).rjust(places + 1, "0")
    unsigned = f"{digits[:-places]}.{digits[-places:]}" if places else digits
    return f"-{unsigned}" if value < 0 else unsigned


@lru_cache(maxsize=256)
def language(shape: Number) -> Language:
    if shape.longest is not None:
        texts = language(replace(shape, longest=None))
        return texts._replace(longest=tighter(texts.longest, shape.longest))
    if shape == Number():
        return Language(regex.automaton(_ANY_NUMBER, Dialect.PYTHON, whole=True))
    parts = [regex.automaton(_INTEGER if shape.whole else _DECIMAL, Dialect.PYTHON, whole=True)]
    for bound, side in ((shape.low, 1), (shape.high, -1)):
        if bound:
            parts.append(_beyond(bound if shape.whole else _inclusive(bound, side), side))
    if shape.step and not (shape.whole and shape.step == 1):
        parts.append(_multiples(shape.step))
    parts.extend(dfa.complement(_multiples(step)) for step in shape.avoided_steps)
    delicate = not shape.whole and (shape.step or shape.avoided_steps)
    return Language(reduce(dfa.intersect, parts), 0, _LONGEST_EXACT if delicate else None)


def _inclusive(bound: Bound, side: int) -> Bound:
    """2.999999999999999999 is below 3 but parses as 3, so stop at the neighbouring double."""
    if not bound.exclusive or abs(bound.value) >= sys.float_info.max:
        return bound
    if bound.value == 0:
        return Bound(side * _NEAREST_TO_ZERO)
    return Bound(exact(math.nextafter(float(bound.value), side * math.inf)))


def _beyond(bound: Bound, side: int) -> Dfa:
    """Numerals above the bound (side 1) or below it (side -1)."""
    whole, _, fraction = spell(abs(bound.value)).partition(".")

    # A state is (sign, past the point?, digits compared, how the magnitudes compare so far).
    def step(state: tuple[int, bool, int, int], character: str) -> tuple[int, bool, int, int]:
        sign, past, index, order = state
        if character == "-":
            return -1, False, 0, 0
        if character == ".":
            return sign, True, 0, order if past else _compare(index, len(whole)) or order
        if past and order:
            return sign, True, 0, order
        if not past and index >= len(whole):
            return sign, True, 0, 1
        digits = fraction if past else whole
        order = order or _compare(int(character), int(digits[index : index + 1] or 0))
        return sign, past, min(index + 1, len(digits)), order

    def accepts(state: tuple[int, bool, int, int]) -> bool:
        sign, _, index, order = state if state[1] else step(state, ".")
        order = order or _compare(index, len(fraction))
        order = sign * order if (sign < 0) == (bound.value < 0) else sign
        return order == side or (order == 0 and not bound.exclusive)

    return _machine((1, False, 0, 0), step, accepts)


def _multiples(of: Fraction) -> Dfa:
    places = _places(of)
    scaled = str(int(of * 10**places))
    # Counting the trailing zeros keeps a multiple of 1,000,000 to a few states.
    modulus, zeros = int(scaled.rstrip("0")), len(scaled) - len(scaled.rstrip("0"))

    # A state is (remainder, trailing zeros left out of it, decimal places read or None).
    def step(
        state: tuple[int, int, int | None], character: str
    ) -> tuple[int, int, int | None] | None:
        remainder, held, read = state
        if character in "-.":
            return remainder, held, 0 if character == "." else read
        if read == places:
            return state if character == "0" else None
        read = None if read is None else read + 1
        if character != "0":
            return (remainder * 10 ** (held + 1) + int(character)) % modulus, 0, read
        if held < zeros:
            return remainder, held + 1, read
        return remainder * 10 % modulus, held, read

    def accepts(state: tuple[int, int, int | None]) -> bool:
        remainder, held, read = state
        return held == zeros and not remainder * 10 ** (places - (read or 0)) % modulus

    start: tuple[int, int, int | None] = (0, zeros, None)
    return _machine(start, step, accepts)


def _machine(
    start: State, step: Callable[[State, str], State | None], accepts: Callable[[State], bool]
) -> Dfa:
    def successors(state: State) -> Iterator[tuple[CharSet, State]]:
        edges = ((chars, step(state, character)) for character, chars in _ALPHABET.items())
        return dfa.grouped((chars, target) for chars, target in edges if target is not None)

    return explore(start, successors, accepts)


def _places(value: Fraction) -> int:
    places = 0
    while 10**places % value.denominator:
        places += 1
    return places


def _compare(left: int, right: int) -> int:
    return (left > right) - (left < right)
