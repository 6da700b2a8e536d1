"""What a state can read next, and which of that is likeliest."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.drafts.spacing import BLANKS
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import INCOMPLETE, TooComplexError
from vllm_structured_plugin.runtime.table.table import ByteRange, Table

QUOTE = ord('"')
_COMMA = ord(",")
_BACKSLASH = ord("\\")
_CLOSING_BRACE = ord("}")
_PLAIN_TEXT = ord("0")  # no marker is likely to have it
_FIRST_NON_ASCII = 0x80
_MAX_GUESSABLE_BYTES = 16  # data with more first bytes than this is not guessed at
_MIN_TEXT_BYTES = 96  # more than printable ASCII has
_MIN_RANGE_BYTES = 10  # the digits
_MIN_WIDE_CHOICE = 3
_MAX_RANGES = 2048  # of one state
_MAX_KEPT = 50_000  # outlooks: a string with a limit has a state for each length

# What Python's share of the work is worth.
_FUEL_PER_STEP = 150
_FUEL_PER_OUTLOOK = 900
_FUEL_PER_RANGE = 120


class Span(NamedTuple):
    """Bytes that all lead to one state."""

    low: int
    high: int
    role: int  # SYNTAX, MARKUP or VALUE
    is_blank: bool  # whether it is white space between JSON's tokens
    is_detail: bool  # if so, the map takes them to change nothing

    @property
    def stays(self) -> bool:
        """Whether its edge leads back to its own node, until another target is drawn."""
        return self.is_blank or self.is_detail


@dataclass(frozen=True, eq=False, slots=True)
class Options:
    """All that a state can read. Many states share one."""

    spans: tuple[Span, ...]  # rising
    index_of: dict[int, int]  # by byte: that of its span
    data_bytes: int
    is_open: bool  # whether the model has data or free text to choose
    is_text: bool  # whether that is nearly any character
    has_one_way: bool  # white space aside
    has_blanks: bool
    has_markup: bool
    has_a_range: bool  # of data, as a number or a pattern has, and an enum has not
    is_wide_choice: bool  # among several single bytes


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
        outlook = self._known.get(state)
        if outlook is None:
            if len(self._known) >= _MAX_KEPT:
                self._known.clear()
            outlook = self._within_literal(state) or self._look(state)
            self._known[state] = outlook
        return outlook

    def _within_literal(self, state: StateId) -> Outlook | None:
        """Most states are within a key or another fixed text, and need no closer look."""
        table = self._table
        address = table.only_range(state)
        if address == op.NO_ADDRESS or table.status(state) != INCOMPLETE:
            return None
        pool = table.pool
        return _of_one_byte(pool[address + op.OP], pool[address + op.A], pool[address + op.B])

    def _ranges(self, state: StateId) -> list[ByteRange]:
        ranges = list(itertools.islice(self._table.byte_ranges(state), _MAX_RANGES))
        if len(ranges) == _MAX_RANGES:
            raise TooComplexError
        self.fuel_spent += _FUEL_PER_OUTLOOK + _FUEL_PER_RANGE * len(ranges)
        return ranges

    def _look(self, state: StateId) -> Outlook:
        # A program is written backwards, so the key that is declared first has the last address.
        ranges = sorted(self._ranges(state), reverse=True)
        options = _options(frozenset(byte_range[1:] for byte_range in ranges))
        if self._table.status(state) != INCOMPLETE:
            return Outlook(options, None, is_syntax=False, is_forced=False)
        blanks = {span.low for span in options.spans if span.is_blank}
        syntax = [low for _, role, low, _ in ranges if role == op.SYNTAX and low not in blanks]
        markup = [low for _, role, low, _ in ranges if role == op.MARKUP]
        byte = None
        if syntax:
            byte = self._likeliest_syntax(state, syntax)
        elif options.is_text and len(set(markup)) > 1:
            byte = self._likeliest_in_text(state, ranges)
        elif markup:
            byte = markup[0]
        elif 0 < options.data_bytes <= _MAX_GUESSABLE_BYTES:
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
def _of_one_byte(role: int, low: int, high: int) -> Outlook | None:
    if low != high or low in BLANKS:
        return None
    options = _options(frozenset({(role, low, high)}))
    return Outlook(options, low, is_syntax=role == op.SYNTAX, is_forced=True)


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
    is_text = data_bytes >= _MIN_TEXT_BYTES and max(roles) >= _FIRST_NON_ASCII
    has_exit = any(role in (op.SYNTAX, op.MARKUP) for role, _, _ in ranges)
    if is_text:
        firsts = {first for first in firsts if first < _FIRST_NON_ASCII} | {_FIRST_NON_ASCII, 256}
        roles[_FIRST_NON_ASCII] = {op.VALUE}

    blanks = _blanks_among(roles, is_text=is_text)

    spans = []
    for low, end in itertools.pairwise(sorted(firsts)):
        if low in roles:
            role = next((role for role in (op.SYNTAX, op.MARKUP) if role in roles[low]), op.VALUE)
            # Escapes, the bytes of a character and the lengths of a text are many nodes, which
            # tell nothing new.
            is_minor = has_exit or low == _FIRST_NON_ASCII or low == end - 1 == _BACKSLASH
            is_detail = is_text and role == op.VALUE and is_minor
            spans.append(Span(low, end - 1, role, low in blanks, is_detail))
    index_of = {
        byte: index for index, span in enumerate(spans) for byte in range(span.low, span.high + 1)
    }
    widths = [span.high - span.low + 1 for span in spans if not span.is_blank]
    return Options(
        tuple(spans),
        index_of,
        data_bytes,
        is_open=data_bytes > 1 or markup_bytes > 1,
        is_text=is_text,
        has_one_way=widths == [1],
        has_blanks=bool(blanks),
        has_markup=markup_bytes > 0,
        has_a_range=max(widths, default=0) >= _MIN_RANGE_BYTES,
        is_wide_choice=widths.count(1) >= _MIN_WIDE_CHOICE,
    )


def _blanks_among(roles: dict[int, set[int]], *, is_text: bool) -> set[int]:
    """A space within a named key is syntax too, but is no gap."""
    blanks = {byte for byte in BLANKS if op.SYNTAX in roles.get(byte, ())}
    others = (byte for byte in roles if byte not in blanks)
    is_in_key = is_text or all(chr(byte).isalpha() and op.SYNTAX in roles[byte] for byte in others)
    return set() if blanks == {ord(" ")} and is_in_key else blanks
