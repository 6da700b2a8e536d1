"""The one view that Python has of a state: the bytes that it can read, and in which roles."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import StateId

WHITESPACE_BYTES = op.WHITESPACE.encode()
_RANGE_BITS = 24  # a packed range has a byte each for its role, low and high, below its address


class ByteRange(NamedTuple):
    role: int
    low: int
    high: int


@dataclass(frozen=True, eq=False, slots=True)
class StateView:
    """States that read alike share one view, so it is a cheap key for whatever follows from it."""

    ranges: tuple[ByteRange, ...]  # in the order in which the constraint declares them
    readable: frozenset[int]
    syntax: frozenset[int]  # the bytes that some thread reads as JSON's syntax
    values: frozenset[int]  # and as data that the model chooses
    whitespace: frozenset[int]  # the white space that is insignificant, and could be left out


def view_of(
    ranges_of: Callable[[StateId], list[int]],
    step: Callable[[StateId, int], StateId],
    state: StateId,
) -> StateView:
    ranges = _in_order(ranges_of(state))
    view = _view(ranges, frozenset())
    # No key holds all four kinds of white space. Fewer may be a part of one, like that of "a b".
    if view.whitespace and len(view.whitespace) < len(WHITESPACE_BYTES):
        significant = set()
        for byte in view.whitespace:
            after = _view(_in_order(ranges_of(step(state, byte))), frozenset())
            if not after.readable.difference(WHITESPACE_BYTES) <= view.readable:
                significant.add(byte)
        return _view(ranges, frozenset(significant))
    return view


def _in_order(packed_ranges: list[int]) -> tuple[int, ...]:
    # A program is written backwards, so what is declared first has the highest address.
    in_order = sorted(packed_ranges, reverse=True)
    return tuple(dict.fromkeys([packed % 2**_RANGE_BITS for packed in in_order]))


@lru_cache(maxsize=2048)
def _view(packed_ranges: tuple[int, ...], significant: frozenset[int]) -> StateView:
    ranges = tuple(ByteRange(*packed.to_bytes(_RANGE_BITS // 8)) for packed in packed_ranges)

    def read_as(*roles: int) -> frozenset[int]:
        spans = (range(low, high + 1) for role, low, high in ranges if role in roles)
        return frozenset(itertools.chain(*spans))

    syntax = read_as(op.SYNTAX)
    others = read_as(op.VALUE, op.MARKUP, op.PROSE, op.TEXT)
    whitespace = syntax.intersection(WHITESPACE_BYTES) - others - significant
    return StateView(ranges, syntax | others, syntax, read_as(op.VALUE), whitespace)
