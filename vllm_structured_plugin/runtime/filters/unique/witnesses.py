"""Searches for a witness: a text after which no open entry is bound to be a repeat.

A configuration that has none is a dead end, though the mask table sees a way on. After `[1, 2,`
that is so if the items are integers from 1 to 2. The search stays among texts that collide with
earlier entries, so it ends.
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
from vllm_structured_plugin.runtime.filters.unique.configurations import (
    Collision,
    Configuration,
    Transitions,
)
from vllm_structured_plugin.runtime.filters.unique.search_cache import SearchCache
from vllm_structured_plugin.runtime.seen import Entry
from vllm_structured_plugin.runtime.table import DEAD, StateId, Walker
from vllm_structured_plugin.runtime.table.id_cache import IdCache
from vllm_structured_plugin.runtime.table.views import StateView

_FUEL_PER_STEP = 480  # one byte and the collisions after it take about 8 µs
_FUEL_PER_BYTE = 16  # of an entry, where all of it is read
_READ_IN_PARTS = (entries.JSON, entries.GEMMA, entries.BARE_KEY)
_MAX_TOKEN_LENGTH = 24  # in bytes, of those that are worth looking for
_MAX_STATES_TO_FREE_STRING = 64
_MAX_SEARCHES = 8  # whose results are kept; each keeps a request's entries alive
# Closers come first, so that the search tries short values before long ones.
_PREFERRED = b'"]}<:>,1234567890abcdefghijklmnopqrstuvwxyz'
_RANKS = [_PREFERRED.index(byte) if byte in _PREFERRED else 256 + byte for byte in range(256)]
_RANKS[: ord("!")] = range(512, 512 + ord("!"))  # blanks and control characters come last
_DIGITS = b"0123456789"
_COMMA = ord(",")
_ZERO_WITH_EXPONENT = re.compile(rb"(?<![0-9.eE+-])-?0(?:\.0+)?[eE][+-]?(?P<digits>[0-9]*)\Z")
_MAX_ZERO_LENGTH = 64  # in bytes, of those that are looked for


class Wanted(Enum):
    PROOF = auto()  # only whether there is a witness
    ANY = auto()
    SHORTEST = auto()  # the program needs its distances


class Witness(NamedTuple):
    text: bytes
    state: StateId  # after it, unless only a proof was wanted


class _Node(NamedTuple):
    config: Configuration
    text: bytes
    untried: bytes
    skips: int = 0  # how many ways the search had passed over when it came here


class WitnessSearch:
    def __init__(self, walker: Walker, transitions: Transitions) -> None:
        self._walker = walker
        self._table = walker.table
        self._transitions = transitions
        self._cache = SearchCache(self._table, transitions.nestings)
        # Many tokens lead to one configuration, as all that end in `",` do from within a string.
        self._searches = self._table.new_cache(self._search, _MAX_SEARCHES)
        # It is keyed by a state's signature, and holds the answer once that has been found.
        self._before_free_string: IdCache[int, bool | None] = self._table.new_cache(lambda _: None)

    def step(self, config: Configuration, byte: int) -> Configuration | None:
        onward = self._transitions.after_symbol(config, byte)
        nesting = self._transitions.nestings[(onward or config)[0]]
        is_read_whole = nesting.open and nesting.open[0][1] not in _READ_IN_PARTS
        bytes_read = len(config[1]) if not onward or nesting.ending or is_read_whole else 0
        self._walker.spend(_FUEL_PER_STEP + _FUEL_PER_BYTE * bytes_read)
        return onward

    def next_bytes(self, state: StateId) -> bytes:
        """Return the state's bytes but for insignificant white space, in the order to try them."""
        return _in_order(self._walker.view(state))

    def witness(
        self, start: Configuration, collisions: list[Collision], wanted: Wanted
    ) -> Witness | None:
        """Return None if `start`, whose collisions are given, is a dead end."""
        is_proof = wanted is Wanted.PROOF
        if self._is_safe(start, collisions) or (is_proof and self.is_before_free_string(start[0])):
            return Witness(b"", start[0])
        if self._cache.is_dead_end(start):
            return None
        if wanted is not Wanted.SHORTEST and (text := self._cache.witness(start)):
            state = start[0] if is_proof else functools.reduce(self._table.step, text, start[0])
            return Witness(text, state)
        found = self._searches[start, wanted is Wanted.SHORTEST]
        if found is None:
            self._cache.note_dead_end(start)
        return found

    def _search(self, question: tuple[Configuration, bool]) -> Witness | None:
        """Search depth first, or by A* for the shortest witness."""
        start, shortest = question
        collisions = list(self._transitions.collisions(start))
        has_turned_back = False
        longest = 0
        skips = 0
        visited: set[Hashable] = set()
        newest_first = itertools.count(step=-1)
        queue: list[tuple[int, int, _Node]] = []

        def push(node: _Node) -> None:
            if node.untried or not shortest:
                length = self._min_length(node) if shortest else 0
                heapq.heappush(queue, (length, next(newest_first), node))

        push(_Node(start, b"", self._bytes_to_try(start, collisions, shortest=shortest)))
        while queue:
            *_, (source, text, untried, earlier_skips) = heapq.heappop(queue)
            if not untried:
                if skips == earlier_skips:  # else a skipped way may yet have a witness
                    self._cache.note_dead_end(source)
                continue
            push(_Node(source, text, untried[1:], earlier_skips))
            has_turned_back |= len(text) < longest
            longest = max(longest, len(text))
            config = self.step(source, untried[0])
            if config is None or self._cache.is_dead_end(config):
                continue
            text += untried[:1]
            collisions = list(self._transitions.collisions(config))
            if self._is_safe(config, collisions):
                self._cache.note_witness(start, text, config)
                return Witness(text, config[0])
            # Different texts may mean the same: 1.0 and 1.00, or members in another order.
            is_in_number = untried[0] in _DIGITS and collisions[0].lexeme[1] != entries.GROWING
            if is_in_number or (untried[0] == _COMMA and has_turned_back):
                self._walker.spend(_FUEL_PER_BYTE * len(config[1]))
                meaning = _meaning(config, collisions)
                if meaning in visited:
                    skips += 1
                    continue
                visited.add(meaning)
            to_try = self._bytes_to_try(config, collisions, shortest=shortest)
            push(_Node(config, text, to_try, skips))
        return None

    def way_out(self, config: Configuration) -> bytes:
        """Return the start of the shortest way to a valid end, as far as any token reaches."""
        text = b""
        while len(text) < _MAX_TOKEN_LENGTH and not self._table.is_complete(config[0]):
            collisions = list(self._transitions.collisions(config))
            witness = self.witness(config, collisions, Wanted.SHORTEST)
            if witness is None:
                break
            for byte in witness.text or self._bytes_to_try(config, [], shortest=True)[:1]:
                onward = self.step(config, byte)
                if onward is None:
                    return text
                config = onward
                text += bytes([byte])
        return text

    def is_before_free_string(self, start: StateId) -> bool:
        """Return whether a free string can come before any entry ends, and make them all new."""
        signature = self._cache.signature(start)
        if self._before_free_string[signature] is None:
            self._before_free_string[signature] = self._finds_free_string(start)
        return bool(self._before_free_string[signature])

    def _finds_free_string(self, start: StateId) -> bool:
        queue = [start]
        known = {start, DEAD}
        for state in queue:  # breadth first: the queue grows as it is read
            if self._table.free_characters(state) > 0:
                return True
            if len(queue) < _MAX_STATES_TO_FREE_STRING and not self._table.may_end_entry(state):
                targets = map(functools.partial(self._table.step, state), self.next_bytes(state))
                new = [target for target in dict.fromkeys(targets) if target not in known]
                known.update(new)
                queue += new
        return False

    def _is_safe(self, config: Configuration, collisions: list[Collision]) -> bool:
        """An entry that may end here is no repeat, or its threads would have been dropped."""
        if not collisions:
            return True
        ending = [index for index, _, _ in self._transitions.nestings[config[0]].ending]
        return all(collision.scope in ending for collision in collisions)

    def _bytes_to_try(
        self, config: Configuration, collisions: list[Collision], *, shortest: bool
    ) -> bytes:
        table = self._table
        state = config[0]
        in_order = self.next_bytes(state)
        is_json = collisions and collisions[0].notation == entries.JSON
        if is_json and collisions[0].lexeme[0] == entries.ZERO:
            in_order = _without_exponents_of_zero(config[1], in_order)
        if shortest:
            return bytes(sorted(in_order, key=lambda byte: table.distance(table.step(state, byte))))
        _, notation, seen, (spelling, known) = collisions[0]
        if known == entries.GROWING:  # mostly one new character is all that it takes
            for byte in in_order:
                longer = spelling + bytes([byte])
                is_new = not (seen.first_from(longer) or b"").startswith(longer)
                if is_new and byte not in entries.SPECIAL[notation]:
                    return bytes([byte]) + in_order.replace(bytes([byte]), b"")
        if len(in_order) > 1 and in_order.isalnum():
            # With a fixed choice, such as always `false`, it could follow one entry to its end.
            first = zlib.crc32(config[1]) % len(in_order)
            return in_order[first:] + in_order[:first]
        return in_order

    def _min_length(self, node: _Node) -> int:
        """Return a lower bound on the rest of the output, by way of the node's next byte."""
        target = self._table.step(node.config[0], node.untried[0])
        return len(node.text) + 1 + self._table.distance(target)


@functools.lru_cache(maxsize=2048)
def _in_order(view: StateView) -> bytes:
    return bytes(sorted(view.readable - view.whitespace, key=_RANKS.__getitem__))


def _without_exponents_of_zero(text: bytes, next_bytes: bytes) -> bytes:
    """Every exponent of a zero gives the same value, so one digit is enough to try."""
    found = _ZERO_WITH_EXPONENT.search(text, max(len(text) - _MAX_ZERO_LENGTH, 0))
    if not found or b"0" not in next_bytes:
        return next_bytes
    return next_bytes.translate(None, _DIGITS) if found["digits"] else b"0"


def _meaning(config: Configuration, collisions: list[Collision]) -> Hashable:
    """Return a key that is equal for configurations with the same witnesses."""
    state, text, scopes = config
    so_far = [
        Entry.of(collision.notation, text[scopes[collision.scope][1] :]).value
        for collision in collisions
    ]
    recent = [frozenset(entry.value for entry in seen.recent) for seen, _ in scopes]
    return state, *so_far, *recent
