"""Build an automaton for the numerals with an exponent, such as 2.5e-7, that lie within bounds.

No automaton can compare 0.00…025e40 with a bound. So, as programs print them, they have one digit
before the point, which is not 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.compiler.regex import automata, charset
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.graph import explore
from vllm_structured_plugin.compiler.schema.terms import Bound

_MAX_DIGITS = 17  # as many as a double has; so a model that meant no exponent soon comes to one
_MAX_EXPONENT_DIGITS = 3
_MIN_MAGNITUDE = Fraction(1, 10**307)  # further out, a double loses digits or is infinite
_MAX_MAGNITUDE = Fraction(10**308)
_DIGITS = [charset.of(str(digit)) for digit in range(10)]


class _Edge(NamedTuple):
    """An edge is what the mantissa has yet to be compared with at one end of the range."""

    exponent: int  # the furthest that is allowed
    digits: str  # those still to come of its mantissa; none once that is settled


class _Mantissa(NamedTuple):
    low: _Edge
    high: _Edge
    may_exceed: bool = True  # whether it is level with the upper end so far
    length: int = 0
    expects: str = "digit"  # or "point", or "any"


class _Sign(NamedTuple):
    """This state comes right after the e."""

    exponents: range


class _Exponent(NamedTuple):
    by_length: tuple[range, ...]  # what the digits still to come may spell, by their number


_State: TypeAlias = _Mantissa | _Sign | _Exponent | None  # None is the start


def within(low: Bound | None, high: Bound | None) -> Automaton:
    """Return the numerals within the bounds, which count as inclusive. Zero is never one."""
    lowest = -_MAX_MAGNITUDE if low is None else low.value
    highest = _MAX_MAGNITUDE if high is None else high.value
    positive = _first_state(lowest, highest)
    negative = _first_state(-highest, -lowest)

    def successors(state: _State) -> Iterator[tuple[CharSet, _State]]:
        if state is None and negative:
            yield charset.of("-"), negative
        if state := state or positive:
            yield from automata.grouped(_moves(state))

    def accepts(state: _State) -> bool:
        return isinstance(state, _Exponent) and bool(state.by_length[0])

    return explore(None, successors, accepts).trimmed()


def _first_state(lowest: Fraction, highest: Fraction) -> _Mantissa | None:
    lowest = max(lowest, _MIN_MAGNITUDE)
    highest = min(highest, _MAX_MAGNITUDE)
    return _Mantissa(_edge(lowest), _edge(highest)) if lowest <= highest else None


def _edge(magnitude: Fraction) -> _Edge:
    places = len(bin(magnitude.denominator))  # enough to make a decimal fraction whole
    scaled = Decimal(int(magnitude * 10**places))
    digits = "".join(map(str, scaled.as_tuple().digits))
    return _Edge(scaled.adjusted() - places, digits.rstrip("0"))


def _moves(state: _Mantissa | _Sign | _Exponent) -> Iterator[tuple[CharSet, _State]]:
    if isinstance(state, _Exponent):
        yield from _exponent_digits(state.by_length)
    elif isinstance(state, _Sign):
        start = state.exponents.start
        stop = state.exponents.stop
        yield charset.of("-"), _Exponent(_by_length(range(1 - stop, 1 - start)))
        yield charset.of("+"), _Exponent(_by_length(state.exponents))
        yield from _exponent_digits(_by_length(state.exponents))
    else:
        if state.expects == "point":
            yield charset.of("."), state._replace(expects="digit")
        elif state.length < _MAX_DIGITS:
            for digit in range(1 if state.length == 0 else 0, 10):
                yield _DIGITS[digit], _after_digit(state, str(digit))
        if state.expects != "digit":
            # If the lower end has digits left, the mantissa has fallen short of it.
            min_exponent = state.low.exponent + bool(state.low.digits)
            yield charset.of("eE"), _Sign(range(min_exponent, state.high.exponent + 1))


def _after_digit(state: _Mantissa, digit: str) -> _Mantissa:
    low, high, may_exceed, length, _ = state
    if low.digits:
        rest = low.digits[1:] if digit == low.digits[0] else ""
        low = _Edge(low.exponent + (digit < low.digits[0]), rest)
    if may_exceed:
        own = high.digits[:1] or "0"
        may_exceed = digit == own
        high = _Edge(high.exponent - (digit > own), high.digits[1:] if may_exceed else "")
    return _Mantissa(low, high, may_exceed, length + 1, "any" if length else "point")


def _by_length(values: range) -> tuple[range, ...]:
    lengths = range(1, _MAX_EXPONENT_DIGITS + 1)
    return range(0), *(_clipped(values, length, less=0) for length in lengths)


def _exponent_digits(by_length: tuple[range, ...]) -> Iterator[tuple[CharSet, _State]]:
    for digit, chars in enumerate(_DIGITS):
        shorter = tuple(
            _clipped(values, length, less=digit * 10**length)
            for length, values in enumerate(by_length[1:])
        )
        if any(shorter):
            yield chars, _Exponent((*shorter, range(0)))


def _clipped(values: range, length: int, *, less: int) -> range:
    """Subtract `less` from the values, and keep those that have at most `length` digits."""
    return range(max(values.start - less, 0), min(values.stop - less, 10**length))
