"""The search for an *escape*: a text after which no open entry is bound to be a repeat.

A place that has none is a dead end, though the mask table sees a way on. After `[1, 2,` that is so
if the items are integers from 1 to 2. The search stays among texts that are at risk, so it ends.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import re
import zlib
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.filters.unique.configurations import Follower, Place, Risk
from vllm_structured_plugin.runtime.filters.unique.search_cache import Findings
from vllm_structured_plugin.runtime.scopes.seen import Entry
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import INCOMPLETE, TooComplexError
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.token_trie import BLANKS

_FUEL_PER_STEP = 480  # one byte and the risks after it take about 8 µs
_FUEL_PER_BYTE = 16  # of an entry, where all of it is read
_FUEL_PER_STATE = 1200  # to find what a new one can read
_READ_IN_PARTS = (entries.JSON, entries.GEMMA, entries.BARE_KEY)
_MAX_TOKEN_LENGTH = 24  # in bytes, of those that are worth looking for
_MAX_STATES = 2**15  # about which anything is remembered
_FURTHEST_FREE_STRING = 64  # states, in the search for one
# Closers come first, so that the search tries short values before long ones.
_PREFERRED = b'"]}<:>,1234567890abcdefghijklmnopqrstuvwxyz'
_RANKS = [_PREFERRED.index(byte) if byte in _PREFERRED else 256 + byte for byte in range(256)]
_RANKS[: ord("!")] = range(512, 512 + ord("!"))  # blanks and control characters come last
_DIGITS = b"0123456789"
_COMMA = ord(",")
_ZERO_WITH_EXPONENT = re.compile(rb"(?<![0-9.eE+-])-?0(?:\.0+)?[eE][+-]?(?P<digits>[0-9]*)\Z")
_MAX_ZERO_LENGTH = 64  # in bytes, of those that are looked for


class Wanted(Enum):
    PROOF = auto()  # only whether there is an escape
    ANY = auto()
    SHORTEST = auto()  # the program needs its distances


class Escape(NamedTuple):
    text: bytes
    state: StateId  # after it, unless only a proof was wanted


class NextBytes(NamedTuple):
    """What a state can read."""

    all: frozenset[int]
    gap: frozenset[int]  # the white space that could as well be left out
    in_order: bytes  # the others, as the search tries them


class _Node(NamedTuple):
    place: Place
    text: bytes
    untried: bytes
    skips: int = 0  # how many places the search had passed over when it came here


class Search:
    def __init__(self, table: Table, follower: Follower) -> None:
        self.fuel = 0  # left for this call
        self._table = table
        self._follower = follower
        self._findings = Findings(table, follower.views)
        self._next_bytes: dict[StateId, NextBytes] = {}
        self._before_free_string: dict[int, bool] = {}  # by the number of a state

    def step(self, place: Place, byte: int) -> Place | None:
        onward = self._follower.after_symbol(place, byte)
        view = self._follower.views[(onward or place)[0]]
        self.fuel -= _FUEL_PER_STEP
        if not onward or view.ending or (view.open and view.open[0][1] not in _READ_IN_PARTS):
            self.fuel -= _FUEL_PER_BYTE * len(place[1])
        if self.fuel < 0:
            raise TooComplexError
        return onward

    def next_bytes(self, state: StateId) -> NextBytes:
        if state not in self._next_bytes:
            if len(self._next_bytes) > _MAX_STATES:
                self._next_bytes.clear()
            self.fuel -= _FUEL_PER_STATE
            self._next_bytes[state] = self._find_next_bytes(state)
        return self._next_bytes[state]

    def escape(self, start: Place, risks: list[Risk], wanted: Wanted) -> Escape | None:
        """`risks` are those of the place."""
        is_proof = wanted is Wanted.PROOF
        if self._is_safe(start, risks) or (is_proof and self.is_before_free_string(start[0])):
            return Escape(b"", start[0])
        if self._findings.is_dead_end(start):
            return None
        if wanted is not Wanted.SHORTEST and (text := self._findings.escape(start)):
            state = start[0] if is_proof else functools.reduce(self._table.step, text, start[0])
            return Escape(text, state)
        found = self._search(start, risks, shortest=wanted is Wanted.SHORTEST)
        if found is None:
            self._findings.note_dead_end(start)
        return found

    def _search(self, start: Place, risks: list[Risk], *, shortest: bool) -> Escape | None:
        """Depth first, unless it is for the shortest."""
        has_turned_back = False
        longest = 0
        skips = 0
        visited: set[Hashable] = set()
        newest_first = itertools.count(step=-1)
        queue: list[tuple[int, int, _Node]] = []

        def push(node: _Node) -> None:
            if node.untried or not shortest:
                length = self._least_length(node) if shortest else 0
                heapq.heappush(queue, (length, next(newest_first), node))

        push(_Node(start, b"", self._bytes_to_try(start, risks, shortest=shortest)))
        while queue:
            *_, (source, text, untried, earlier_skips) = heapq.heappop(queue)
            if not untried:
                if skips == earlier_skips:  # else it leads to a place that may yet have an escape
                    self._findings.note_dead_end(source)
                continue
            push(_Node(source, text, untried[1:], earlier_skips))
            has_turned_back |= len(text) < longest
            longest = max(longest, len(text))
            place = self.step(source, untried[0])
            if place is None or self._findings.is_dead_end(place):
                continue
            text += untried[:1]
            risks = list(self._follower.risks(place))
            if self._is_safe(place, risks):
                self._findings.note_escape(start, text, place)
                return Escape(text, place[0])
            # Different texts may mean the same: 1.0 and 1.00, or members in another order.
            is_in_number = untried[0] in _DIGITS and risks[0].lexeme[1] != entries.GROWING
            if is_in_number or (untried[0] == _COMMA and has_turned_back):
                self.fuel -= _FUEL_PER_BYTE * len(place[1])
                meaning = _meaning(place, risks)
                if meaning in visited:
                    skips += 1
                    continue
                visited.add(meaning)
            push(_Node(place, text, self._bytes_to_try(place, risks, shortest=shortest), skips))
        return None

    def way_out(self, place: Place) -> bytes:
        """The start of the shortest way to the end of the output, as far as any token reaches."""
        text = b""
        while len(text) < _MAX_TOKEN_LENGTH and self._table.status(place[0]) == INCOMPLETE:
            escape = self.escape(place, list(self._follower.risks(place)), Wanted.SHORTEST)
            if escape is None:
                break
            for byte in escape.text or self._bytes_to_try(place, [], shortest=True)[:1]:
                onward = self.step(place, byte)
                if onward is None:
                    return text
                place = onward
                text += bytes([byte])
        return text

    def is_before_free_string(self, start: StateId) -> bool:
        """Whether a free string can come before any entry ends, and so make them all new."""
        number = self._findings.number_of(start)
        if number not in self._before_free_string:
            if len(self._before_free_string) > _MAX_STATES:
                self._before_free_string.clear()
            queue = [start]
            is_found = False
            for state in queue:  # breadth first: the queue grows as it is read
                is_found = self._table.free_characters(state) > 0
                if is_found:
                    break
                if len(queue) < _FURTHEST_FREE_STRING and not self._follower.views[state].ending:
                    readable = self.next_bytes(state).in_order
                    targets = dict.fromkeys(self._table.step(state, byte) for byte in readable)
                    queue += (target for target in targets if target not in (DEAD, *queue))
            self._before_free_string[number] = is_found
        return self._before_free_string[number]

    def _is_safe(self, place: Place, risks: list[Risk]) -> bool:
        """An entry that may end here is no repeat, or its threads would have been dropped."""
        if not risks:
            return True
        ending = [index for index, _, _ in self._follower.views[place[0]].ending]
        return all(risk.scope in ending for risk in risks)

    def _bytes_to_try(self, place: Place, risks: list[Risk], *, shortest: bool) -> bytes:
        table = self._table
        state = place[0]
        in_order = self.next_bytes(state).in_order
        if risks and risks[0].notation == entries.JSON and risks[0].lexeme[0] == entries.ZERO:
            in_order = _less_exponents_of_zero(place[1], in_order)
        if shortest:
            return bytes(sorted(in_order, key=lambda byte: table.distance(table.step(state, byte))))
        _, notation, seen, (spelling, known) = risks[0]
        if known == entries.GROWING:  # mostly one new character is all that it takes
            for byte in in_order:
                longer = spelling + bytes([byte])
                is_new = not (seen.first_from(longer) or b"").startswith(longer)
                if is_new and byte not in entries.SPECIAL[notation]:
                    return bytes([byte]) + in_order.replace(bytes([byte]), b"")
        if len(in_order) > 1 and in_order.isalnum():
            # With a fixed choice, such as always `false`, it could follow one entry to its end.
            first = zlib.crc32(place[1]) % len(in_order)
            return in_order[first:] + in_order[:first]
        return in_order

    def _least_length(self, node: _Node) -> int:
        """Of the rest of the output, by way of the node's next byte."""
        target = self._table.step(node.place[0], node.untried[0])
        return len(node.text) + 1 + self._table.distance(target)

    def _find_next_bytes(self, state: StateId) -> NextBytes:
        readable, not_syntax = self._readable(state)
        gap = set()
        for blank in readable.intersection(BLANKS) - not_syntax:
            after_blank, _ = self._readable(self._table.step(state, blank))
            if after_blank.difference(BLANKS) <= readable:  # unlike after the blank within a key
                gap.add(blank)
        in_order = bytes(sorted(readable - gap, key=_RANKS.__getitem__))
        return NextBytes(frozenset(readable), frozenset(gap), in_order)

    def _readable(self, state: StateId) -> tuple[set[int], set[int]]:
        """All its next bytes, and those that some thread takes for other than syntax."""
        readable: set[int] = set()
        not_syntax: set[int] = set()
        for _, role, low, high in self._table.byte_ranges(state):
            readable.update(range(low, high + 1))
            if role != op.SYNTAX:
                not_syntax.update(range(low, high + 1))
        return readable, not_syntax


def _less_exponents_of_zero(text: bytes, next_bytes: bytes) -> bytes:
    """Every exponent of a zero gives the same value, so one digit is enough to try."""
    found = _ZERO_WITH_EXPONENT.search(text, max(len(text) - _MAX_ZERO_LENGTH, 0))
    if not found or b"0" not in next_bytes:
        return next_bytes
    return next_bytes.translate(None, _DIGITS) if found["digits"] else b"0"


def _meaning(place: Place, risks: list[Risk]) -> Hashable:
    """Equal for the places that have the same escapes."""
    state, text, scopes = place
    so_far = [Entry.of(risk.notation, text[scopes[risk.scope][1] :]).value for risk in risks]
    recent = [frozenset(entry.value for entry in seen.recent) for seen, _ in scopes]
    return state, *so_far, *recent
