"""What a state can read next, and which of that is likeliest."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.drafts.spacing import BLANKS
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.ids import DEAD, StateId
from vllm_structured_plugin.table.kernels.arena import INCOMPLETE, TooComplexError
from vllm_structured_plugin.table.table import ByteRange, Table

QUOTE = ord('"')
_COMMA = ord(",")
_BACKSLASH = ord("\\")
_CLOSING_BRACE = ord("}")
_PLAIN_TEXT = ord("0")  # no marker is likely to have it
_FIRST_NON_ASCII = 0x80
_MOST_GUESSABLE_BYTES = 16  # data with more first bytes than this is not guessed at
_LEAST_TEXT_BYTES = 96  # more than printable ASCII has
_MOST_RANGES = 4096  # of one state. Python takes about 1 µs for each.
_MOST_KEPT = 50_000  # outlooks: a string with a limit has a state for each length

# What Python's share of the work is worth.
_FUEL_PER_STEP = 150
_FUEL_PER_OUTLOOK = 900
_FUEL_PER_RANGE = 60


class Span(NamedTuple):
    """Bytes that all lead to one state."""

    low: int
    high: int
    role: int  # SYNTAX, MARKUP or VALUE
    is_detail: bool  # if so, the map takes them to change nothing

    @property
    def is_blank(self) -> bool:
        return self.role == op.SYNTAX and self.low in BLANKS


class Options(NamedTuple):
    """All that a state can read."""

    spans: tuple[Span, ...]  # rising
    index_of: dict[int, int]  # by byte: that of its span
    data_bytes: int
    is_open: bool  # whether the model has data or free text to choose
    is_text: bool  # whether that is nearly any character
    has_one_way: bool  # white space aside
    has_markup: bool


class Outlook(NamedTuple):
    options: Options
    byte: int | None  # the likeliest next one that is not white space
    is_syntax: bool  # of that byte
    is_forced: bool  # whether it is the only one


class Outlooks:
    """Reads the mask table, and counts the work. Valid until the table is cleared."""

    def __init__(self, table: Table) -> None:
        self.fuel_spent = 0
        self._table = table
        self._known: dict[StateId, Outlook] = {}

    def step(self, state: StateId, byte: int) -> StateId:
        target = self._table.step(state, byte)
        self.fuel_spent += _FUEL_PER_STEP + self._table.fuel_spent
        return target

    def of(self, state: StateId) -> Outlook:
        if state not in self._known:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            self._known[state] = self._look(state)
        return self._known[state]

    def _ranges(self, state: StateId) -> list[ByteRange]:
        ranges = list(itertools.islice(self._table.byte_ranges(state), _MOST_RANGES))
        if len(ranges) == _MOST_RANGES:
            raise TooComplexError
        self.fuel_spent += _FUEL_PER_OUTLOOK + _FUEL_PER_RANGE * len(ranges)
        return ranges

    def _look(self, state: StateId) -> Outlook:
        # A program is written backwards, so the key that is declared first has the last address.
        ranges = sorted(self._ranges(state), reverse=True)
        options = _options(frozenset(byte_range[1:] for byte_range in ranges))
        if self._table.status(state) != INCOMPLETE:
            return Outlook(options, None, is_syntax=False, is_forced=False)
        syntax = [low for _, role, low, _ in ranges if role == op.SYNTAX and low not in BLANKS]
        markup = [low for _, role, low, _ in ranges if role == op.MARKUP]
        byte = None
        if syntax:
            byte = self._likeliest_syntax(state, syntax)
        elif options.is_text and len(set(markup)) > 1:
            byte = self._likeliest_in_text(state, ranges)
        elif markup:
            byte = markup[0]
        elif 0 < options.data_bytes <= _MOST_GUESSABLE_BYTES:
            byte = max(low for _, role, low, _ in ranges if role != op.SYNTAX)
        return Outlook(options, byte, bool(syntax), options.has_one_way)

    def _likeliest_syntax(self, state: StateId, options: list[int]) -> int:
        if _COMMA in options:
            is_done = _CLOSING_BRACE in options and not self._names_another_key(state)
            return _CLOSING_BRACE if is_done else _COMMA
        return next((byte for byte in options if byte != QUOTE), QUOTE)

    def _likeliest_in_text(self, state: StateId, ranges: list[ByteRange]) -> int:
        """A text's closing marker can begin anew at any byte, but is likelier to go on."""
        markup = {low for _, role, low, _ in ranges if role == op.MARKUP}
        plain = self.step(state, _PLAIN_TEXT)
        beginnings = [] if plain == DEAD else sorted(self._ranges(plain), reverse=True)
        if beginnings == ranges:
            return min(markup)  # a line end, if that may come before the marker
        onward = markup - {low for _, role, low, _ in beginnings if role == op.MARKUP}
        return max(onward or markup)

    def _names_another_key(self, state: StateId) -> bool:
        in_key = self.step(self.step(state, _COMMA), QUOTE)
        if in_key == DEAD:
            return False
        return any(role == op.SYNTAX and low != QUOTE for _, role, low, _ in self._ranges(in_key))


@lru_cache(maxsize=1024)
def _options(ranges: frozenset[tuple[int, int, int]]) -> Options:
    """Each range is a role, and its lowest and highest byte."""
    roles: dict[int, set[int]] = {}  # by byte
    firsts = set(BLANKS)  # of the spans
    for role, low, high in ranges:
        firsts |= {low, high + 1}
        for byte in range(low, high + 1):
            roles.setdefault(byte, set()).add(role)
    data_bytes = sum(bool(of_byte - {op.SYNTAX, op.MARKUP}) for of_byte in roles.values())
    markup_bytes = sum(op.MARKUP in of_byte for of_byte in roles.values())
    is_text = data_bytes >= _LEAST_TEXT_BYTES and max(roles) >= _FIRST_NON_ASCII
    has_exit = any(role in (op.SYNTAX, op.MARKUP) for role, _, _ in ranges)
    if is_text:
        firsts = {first for first in firsts if first < _FIRST_NON_ASCII} | {_FIRST_NON_ASCII, 256}
        roles[_FIRST_NON_ASCII] = {op.VALUE}

    spans = []
    for low, end in itertools.pairwise(sorted(firsts)):
        if low in roles:
            role = next((role for role in (op.SYNTAX, op.MARKUP) if role in roles[low]), op.VALUE)
            # Escapes, the bytes of a character and the lengths of a text are many places, which
            # tell nothing new.
            is_minor = has_exit or low == _FIRST_NON_ASCII or low == end - 1 == _BACKSLASH
            spans.append(Span(low, end - 1, role, is_text and role == op.VALUE and is_minor))
    index_of = {
        byte: index for index, span in enumerate(spans) for byte in range(span.low, span.high + 1)
    }
    ways = sum(span.high - span.low + 1 for span in spans if not span.is_blank)
    is_open = data_bytes > 1 or markup_bytes > 1
    return Options(
        tuple(spans), index_of, data_bytes, is_open, is_text, ways == 1, markup_bytes > 0
    )
