"""The way from a loop to the close of the value that loops.

A state's *distance* is the length of its shortest completion. Along a period it rises and falls: in
an array it is least after an item, and the comma raises it. That least distance is the loop's
*floor*, and the place where the model leaves the floor for another copy is its *turn*.

A *closing* begins at the turn, so the last item is whole. It takes the shortest completion until
there is an *exit*: a byte that leaves the value. Any exit may follow, and then anything at all.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.runtime.filters.loops.reader import Reader
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit
from vllm_structured_plugin.runtime.table.ids import StateId
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.token_trie import BLANKS

_COPIES_AHEAD = 2  # a value with no room for that many more is about to end anyway
_MAX_BYTES_AHEAD = 1024
_MAX_DETOUR_LENGTH = 8  # in bytes: an escape, or the rest of a character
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


class _Fork(NamedTuple):
    """What may come at one place of a closing: an exit, or else the one byte that leads on."""

    exits: frozenset[int] = frozenset()
    onward: int | None = None
    may_end: bool = False


class Guide:
    """For one piece of work on the table: it must not outlast a clear."""

    def __init__(self, table: Table, stop_tokens: frozenset[int]) -> None:
        self.reader = Reader(table)
        self._table = table
        self._stop_tokens = stop_tokens
        self._pieces = table.vocabulary.pieces
        self._returns: dict[tuple[Loop, StateId], bool] = {}

    def plan(self, state: StateId, period: Sequence[int], copies: int) -> Closing | Wait | None:
        """For an output that has just written `copies` of the period. None if it is no loop."""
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
        if has_syntax and not self.reader.path(state, (text * copies)[:_MAX_BYTES_AHEAD]):
            return None
        loop = Loop(text[turn:] + text[:turn], floor, spans_values=has_syntax or rise > 0)
        return Closing(loop, lead=text[:turn])

    def plan_around(
        self, state: StateId, closing: Closing, since_last_loop: Sequence[int]
    ) -> Closing | None:
        """For an array whose items loop one after another.

        None unless `closing` ends a whole item, since the rest of one would have to be made up.
        """
        reader = self.reader
        distance = self._table.distance
        text = self._spell(since_last_loop)
        path = self._path_without_progress(state, text)
        if path is None:
            return None
        floor = min(map(distance, path))
        for byte in closing.lead:
            state = reader.step(state, byte)
        while distance(state) >= closing.loop.floor and not reader.is_complete(state):
            state = reader.step(state, reader.nearest(state))
        if distance(state) != floor or _CLOSING_BRACKET not in reader.moves(state).syntax:
            return None
        return Closing(Loop(text, floor, spans_values=True), closing.lead)

    def allowed(self, closing: Closing, state: StateId) -> Bitmask:
        """The tokens that keep to the closing. The constraint forbids some of them."""
        row = np.zeros(self._table.vocabulary.words, np.int32)
        root = token_trie.of(self._table.vocabulary).root
        branch = root
        for fork in self._forks(closing, state):
            for byte in fork.exits.intersection(branch.children):
                branch.children[byte].ban_of_all.lift(row)
            if fork.may_end and branch is root:
                for end in self._stop_tokens:
                    set_bit(row, end, True)
            if fork.onward is None or fork.onward not in branch.children:
                break
            branch = branch.children[fork.onward]
            branch.ban_of_own.lift(row)
        return row

    def follow(self, closing: Closing, state: StateId, token: int) -> Closing | Outcome:
        if token in self._stop_tokens and self.reader.is_complete(state):
            return Outcome.LEFT
        piece = self._pieces[token]
        for byte, fork in zip(piece, self._forks(closing, state), strict=False):
            if byte in fork.exits:
                return Outcome.LEFT
            if byte != fork.onward:
                return Outcome.STRAYED
        return Closing(closing.loop, closing.lead[len(piece) :])

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._pieces[token] for token in tokens)

    def _starts(self, tokens: Sequence[int]) -> list[int]:
        """Of each token, in their text."""
        lengths = (len(self._pieces[token]) for token in tokens[:-1])
        return list(itertools.accumulate(lengths, initial=0))

    def _path_without_progress(self, state: StateId, text: bytes) -> list[StateId] | None:
        """Through one more copy. None if the constraint asks for that copy, or soon allows none."""
        path = self.reader.path(state, text * _COPIES_AHEAD)
        if path is None or self._table.distance(path[len(text)]) < self._table.distance(state):
            return None
        return path[: len(text) + 1]

    def _forks(self, closing: Closing, state: StateId) -> Iterator[_Fork]:
        """A closing may be long, so its places are found only as far as they are asked for."""
        reader = self.reader
        for byte in closing.lead:
            yield _Fork(onward=byte)
            state = reader.step(state, byte)
        while True:
            targets = reader.moves(state).targets
            exits = frozenset(byte for byte in targets if self._is_exit(closing.loop, state, byte))
            if exits or reader.is_complete(state):
                yield _Fork(exits, may_end=reader.is_complete(state))
                return
            onward = reader.nearest(state)
            yield _Fork(onward=onward)
            state = targets[onward]

    def _is_exit(self, loop: Loop, state: StateId, byte: int) -> bool:
        targets, syntax, values = self.reader.moves(state)
        if loop.spans_values and not loop.text.strip(BLANKS):  # only a gap is too long
            return byte not in BLANKS
        is_below_floor = self._table.distance(targets[byte]) < loop.floor
        if loop.spans_values and not is_below_floor:  # it closes only an item
            return False
        if byte in syntax:  # a quote, a bracket, or what follows a number
            return True
        if syntax and byte in values:  # in JSON, only syntax closes a value
            return False
        if byte == loop.text[0] and not is_below_floor:  # it begins another copy
            return False
        key = loop, targets[byte]
        if key not in self._returns:
            self._returns[key] = self._leads_back(*key)
        return not self._returns[key]

    def _leads_back(self, loop: Loop, state: StateId) -> bool:
        """Whether the loop can go on from here, or after a short detour."""
        reader = self.reader
        distance = self._table.distance
        # The period's first byte may happen to complete a marker, as in `</p>` and `</parameter>`.
        probes = loop.text[:_PROBE_BYTES], (loop.text[1:] + loop.text[:1])[:_PROBE_BYTES]
        for _ in range(_MAX_DETOUR_LENGTH):
            # A later field may take the same text, but it is nearer to the end.
            for probe in probes:
                path = reader.path(state, probe)
                if path and distance(path[-1]) >= loop.floor:
                    return True
            if distance(state) < loop.floor or reader.is_complete(state):
                break
            state = reader.moves(state).targets[reader.nearest(state)]
        return False


def _turn(distances: list[int]) -> int:
    """`distances` are those before each byte of a period, and after its last."""
    floor = min(distances)
    for index, (here, onward) in enumerate(itertools.pairwise(distances)):
        if here == floor < onward:
            return index
    return distances.index(floor)
