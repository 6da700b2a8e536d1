"""A state's FIRST set is the bytes that it can read next. This file also picks the likeliest."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table import StateId, TooComplexError, Walker
from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES, StateView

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
_MAX_FUEL_PER_VIEW = 50_000  # a state with thousands of threads is not worth drafting for
_FUEL_PER_CHOICE = 300


class ByteClass(NamedTuple):
    """A range of bytes that all lead to one state."""

    low: int
    high: int
    role: int  # SYNTAX, MARKUP or VALUE
    is_whitespace: bool  # whether it is white space between JSON's tokens
    is_ignored: bool  # if so, the automaton takes them to change nothing

    @property
    def stays(self) -> bool:
        """Whether its edge leads back to its own node, until another target is set."""
        return self.is_whitespace or self.is_ignored


@dataclass(frozen=True, eq=False, slots=True)
class ByteClasses:
    """All that a state can read, with a class for each of its node's edges."""

    members: tuple[ByteClass, ...]  # rising
    index_of: dict[int, int]  # by byte: that of its class
    # The next two are in the order in which the constraint declares them, without white space.
    syntax: tuple[int, ...]
    markup: tuple[int, ...]
    data_bytes: int
    is_open: bool  # whether the model has data or free text to choose
    is_text: bool  # whether that is nearly any character
    has_one_way: bool  # white space aside
    has_whitespace: bool
    has_a_range: bool  # of data, as a number or a pattern has, and an enum has not
    is_wide_choice: bool  # among several single bytes


class FirstSet(NamedTuple):
    classes: ByteClasses
    byte: int | None  # the likeliest next one that is not white space
    is_syntax: bool  # of that byte
    is_forced: bool  # whether it is the only one


def first_set_of(walker: Walker, state: StateId) -> FirstSet:
    spent = walker.fuel_spent
    view = walker.view(state)
    if walker.fuel_spent - spent > _MAX_FUEL_PER_VIEW:
        raise TooComplexError
    classes = _classes_of(view)
    if walker.table.is_complete(state):
        return FirstSet(classes, None, is_syntax=False, is_forced=False)

    byte = None
    if classes.syntax:
        byte = _likeliest_syntax(walker, state, classes.syntax)
    elif classes.is_text and len(classes.markup) > 1:
        byte = _likeliest_in_text(walker, state, classes)
    elif classes.markup:
        byte = classes.markup[0]
    elif 0 < classes.data_bytes <= _MAX_GUESSABLE_BYTES:
        byte = max(low for role, low, _ in view.ranges if role != op.SYNTAX)
    if not classes.has_one_way:
        walker.spend(_FUEL_PER_CHOICE)
    return FirstSet(classes, byte, bool(classes.syntax), classes.has_one_way)


def _likeliest_syntax(walker: Walker, state: StateId, syntax: tuple[int, ...]) -> int:
    if _COMMA not in syntax:
        return next((byte for byte in syntax if byte != QUOTE), QUOTE)
    if _CLOSING_BRACE not in syntax:
        return _COMMA
    # The object goes on if the schema names another key.
    in_key = walker.step(walker.step(state, _COMMA), QUOTE)
    return _COMMA if walker.view(in_key).syntax - {QUOTE} else _CLOSING_BRACE


def _likeliest_in_text(walker: Walker, state: StateId, classes: ByteClasses) -> int:
    """A text's closing marker can begin anew at any byte, but is likelier to go on."""
    after_plain_text = _classes_of(walker.view(walker.step(state, _PLAIN_TEXT)))
    if after_plain_text is classes:
        return min(classes.markup)  # a line end, if that may come before the marker
    return max(set(classes.markup).difference(after_plain_text.markup) or classes.markup)


@lru_cache(maxsize=2048)
def _classes_of(view: StateView) -> ByteClasses:
    ranges = view.ranges
    roles: dict[int, set[int]] = {}  # by byte
    firsts = set(WHITESPACE_BYTES)  # of the classes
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

    members = []
    for low, end in itertools.pairwise(sorted(firsts)):
        if low in roles:
            role = next((role for role in (op.SYNTAX, op.MARKUP) if role in roles[low]), op.VALUE)
            # Escapes, the bytes of a character and the lengths of a text are many nodes, which
            # tell nothing new.
            is_minor = has_exit or low == _FIRST_NON_ASCII or low == end - 1 == _BACKSLASH
            is_ignored = is_text and role == op.VALUE and is_minor
            members.append(ByteClass(low, end - 1, role, low in view.whitespace, is_ignored))
    index_of = {
        byte: index
        for index, byte_class in enumerate(members)
        for byte in range(byte_class.low, byte_class.high + 1)
    }
    widths = [
        byte_class.high - byte_class.low + 1
        for byte_class in members
        if not byte_class.is_whitespace
    ]
    syntax = (low for role, low, _ in ranges if role == op.SYNTAX and low not in view.whitespace)
    markup = (low for role, low, _ in ranges if role == op.MARKUP)
    return ByteClasses(
        tuple(members),
        index_of,
        tuple(dict.fromkeys(syntax)),
        tuple(dict.fromkeys(markup)),
        data_bytes,
        is_open=data_bytes > 1 or markup_bytes > 1,
        is_text=is_text,
        has_one_way=widths == [1],
        has_whitespace=bool(view.whitespace),
        has_a_range=max(widths, default=0) >= _MIN_RANGE_BYTES,
        is_wide_choice=widths.count(1) >= _MIN_WIDE_CHOICE,
    )
