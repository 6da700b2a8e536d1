"""Finds the way from a loop to the close of the value that loops.

A state's *distance* is the length of its shortest completion. Along a period it rises and falls: in
an array it is least after an item, and the comma raises it. That least distance is the loop's
*floor*, and the byte at which the model leaves the floor for another copy is its *turn*.

A *closing* begins at the turn, so the last item is whole. It takes the shortest completion until
there is an *exit*: a byte that leaves the value, or a token that the constraint names by its id.
Any exit may follow, and then anything at all.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.runtime.table import StateId, Table, Walker
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit
from vllm_structured_plugin.runtime.table.id_cache import IdCache
from vllm_structured_plugin.runtime.table.token_trie import TokenSet
from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES

_COPIES_AHEAD = 2  # a value with no room for that many more is about to end anyway
_MAX_BYTES_AHEAD = 1024
_MAX_DETOUR_LENGTH = 8  # in bytes: an escape, or the rest of a character
_MAX_STATES = 2**15
_FIRST_PRINTABLE = 0x20
_PROBE_BYTES = 16  # of a period: enough to tell whether it can go on
_CLOSING_BRACKET = ord("]")


class Loop(NamedTuple):
    text: bytes  # of one period, from the turn
    floor: int
    spans_values: bool  # whether a period holds whole values or opens one, and is no part of one


class Closing(NamedTuple):
    """It holds no ids, so it outlasts a clear of the table."""

    loop: Loop
    lead: bytes  # what is left of the period before the turn


class Wait(NamedTuple):
    """The turn is in a later token."""

    tokens: int


class Outcome(Enum):
    LEFT = auto()  # the value is closed
    STRAYED = auto()  # the closing would have left the row empty, so the model was free


class _Options(NamedTuple):
    """The next byte of a closing is an exit, or else the one byte that leads on."""

    exits: frozenset[int] = frozenset()
    onward: int | None = None
    may_end: bool = False
    named: Sequence[range] = ()  # the ids of the tokens that are exits


class Guide:
    """It holds ids, so it serves one piece of work. The program needs its distances."""

    def __init__(self, table: Table, stop_tokens: frozenset[int]) -> None:
        self.walker = Walker(table, fuel_limit=table.fuel)
        self._targets = IdCache(self.walker.targets, _MAX_STATES)
        self._table = table
        self._stop_tokens = stop_tokens
        self._pieces = table.vocabulary.pieces
        self._returns: dict[tuple[Loop, StateId], bool] = {}

    def plan(self, state: StateId, period: Sequence[int], copies: int) -> Closing | Wait | None:
        """Plan for an output that has just written `copies` of the period, if that is a loop."""
        text = self._spell(period)
        path = self._path_without_progress(state, text)
        if path is None:
            return None
        distances = [self._table.distance(onward) for onward in path]
        turn = _turn(distances)
        starts = self._starts(period)
        if tokens_before_turn := bisect_right(starts, turn) - 1:
            return Wait(tokens_before_turn)
        # Where each copy opens one more level, all of those levels are the value that loops.
        rise = distances[-1] - distances[0]
        floor = distances[turn] - rise * (copies - 1)
        has_syntax = any(
            self._table.syntax_bytes(path[start], token)
            for start, token in zip(starts, period, strict=True)
        )
        # An array whose `maxItems` is near is taken to be meant that long.
        if has_syntax and not self.walker.path(state, (text * copies)[:_MAX_BYTES_AHEAD]):
            return None
        loop = Loop(text[turn:] + text[:turn], floor, spans_values=has_syntax or rise > 0)
        return Closing(loop, lead=text[:turn])

    def plan_around(
        self, state: StateId, closing: Closing, since_last_loop: Sequence[int]
    ) -> Closing | None:
        """Plan to close an array whose items loop one after another.

        Return None unless `closing` ends a whole item, or the rest of one would be made up.
        """
        distance = self._table.distance
        text = self._spell(since_last_loop)
        path = self._path_without_progress(state, text)
        if path is None:
            return None
        floor = min(map(distance, path))
        for byte in closing.lead:
            state = self.walker.step(state, byte)
        while distance(state) >= closing.loop.floor and not self._table.is_complete(state):
            if self._table.named_tokens(state):
                return None
            state = self.walker.step(state, self._nearest(state))
        if distance(state) != floor or _CLOSING_BRACKET not in self.walker.view(state).syntax:
            return None
        return Closing(Loop(text, floor, spans_values=True), closing.lead)

    def allowed(self, closing: Closing, state: StateId) -> Bitmask:
        """Return the tokens that keep to the closing. The constraint forbids some of them."""
        row = np.zeros(self._table.vocabulary.words, np.int32)
        root = self._table.trie.root
        node = root
        for options in self._options(closing, state):
            for byte in options.exits.intersection(node.children):
                node.children[byte].all_tokens.allow(row)
            if options.may_end and node is root:
                for stop in self._stop_tokens:
                    set_bit(row, stop, True)
            if options.named and node is root:
                TokenSet.of([*itertools.chain(*options.named)]).allow(row)
            if options.onward is None or options.onward not in node.children:
                break
            node = node.children[options.onward]
            node.own_token_set.allow(row)
        return row

    def follow(self, closing: Closing, state: StateId, token: int) -> Closing | Outcome:
        if token in self._stop_tokens and self._table.is_complete(state):
            return Outcome.LEFT
        piece = self._pieces[token]
        for index, (byte, options) in enumerate(
            zip(piece, self._options(closing, state), strict=False)
        ):
            is_named = index == 0 and any(token in ids for ids in options.named)
            if is_named or byte in options.exits:
                return Outcome.LEFT
            if byte != options.onward:
                return Outcome.STRAYED
        return Closing(closing.loop, closing.lead[len(piece) :])

    def _nearest(self, state: StateId) -> int:
        """Return the next byte of an incomplete state's shortest completion."""
        targets = self._targets[state]

        def rank(byte: int) -> tuple[int, bool, int]:
            return self._table.distance(targets[byte]), byte < _FIRST_PRINTABLE, byte

        return min(targets, key=rank)

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._pieces[token] for token in tokens)

    def _starts(self, tokens: Sequence[int]) -> list[int]:
        """Return the offset of each token in their text."""
        lengths = (len(self._pieces[token]) for token in tokens[:-1])
        return list(itertools.accumulate(lengths, initial=0))

    def _path_without_progress(self, state: StateId, text: bytes) -> list[StateId] | None:
        """Walk one more copy, unless the constraint asks for it or soon allows no more."""
        path = self.walker.path(state, text * _COPIES_AHEAD)
        if path is None or self._table.distance(path[len(text)]) < self._table.distance(state):
            return None
        return path[: len(text) + 1]

    def _options(self, closing: Closing, state: StateId) -> Iterator[_Options]:
        """Yield the options for each byte of the closing, which may be long."""
        for byte in closing.lead:
            yield _Options(onward=byte)
            state = self.walker.step(state, byte)
        while True:
            targets = self._targets[state]
            exits = frozenset(byte for byte in targets if self._is_exit(closing.loop, state, byte))
            named = self._table.named_tokens(state)
            if exits or named or self._table.is_complete(state):
                yield _Options(exits, may_end=self._table.is_complete(state), named=named)
                return
            onward = self._nearest(state)
            yield _Options(onward=onward)
            state = targets[onward]

    def _is_exit(self, loop: Loop, state: StateId, byte: int) -> bool:
        targets = self._targets[state]
        view = self.walker.view(state)
        if loop.spans_values and not loop.text.strip(WHITESPACE_BYTES):  # only a gap is too long
            return byte not in WHITESPACE_BYTES
        is_below_floor = self._table.distance(targets[byte]) < loop.floor
        if loop.spans_values and not is_below_floor:  # it closes only an item
            return False
        if byte in view.syntax:  # a quote, a bracket, or what follows a number
            return True
        if view.syntax and byte in view.values:  # in JSON, only syntax closes a value
            return False
        if byte == loop.text[0] and not is_below_floor:  # it begins another copy
            return False
        key = loop, targets[byte]
        if key not in self._returns:
            self._returns[key] = self._leads_back(*key)
        return not self._returns[key]

    def _leads_back(self, loop: Loop, state: StateId) -> bool:
        """Return whether the loop can go on from here, or after a short detour."""
        distance = self._table.distance
        # The period's first byte may happen to complete a marker, as in `</p>` and `</parameter>`.
        probes = loop.text[:_PROBE_BYTES], (loop.text[1:] + loop.text[:1])[:_PROBE_BYTES]
        for _ in range(_MAX_DETOUR_LENGTH):
            # A later field may take the same text, but it is nearer to the end.
            for probe in probes:
                path = self.walker.path(state, probe)
                if path and distance(path[-1]) >= loop.floor:
                    return True
            is_at_end = self._table.is_complete(state) or self._table.named_tokens(state)
            if is_at_end or distance(state) < loop.floor:
                break
            state = self._targets[state][self._nearest(state)]
        return False


def _turn(distances: list[int]) -> int:
    """`distances` are those before each byte of a period, and after its last."""
    floor = min(distances)
    for index, (here, onward) in enumerate(itertools.pairwise(distances)):
        if here == floor < onward:
            return index
    return distances.index(floor)
