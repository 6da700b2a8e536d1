"""Finds the candidate tokens of a configuration, which may lead from it into a dead end."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.filters.unique.configurations import (
    Collision,
    Configuration,
    Transitions,
)
from vllm_structured_plugin.runtime.filters.unique.witnesses import WitnessSearch
from vllm_structured_plugin.runtime.seen import NOTHING_SEEN, Entry, Seen
from vllm_structured_plugin.runtime.table import DEAD, ENDLESS, StateId, Table
from vllm_structured_plugin.runtime.table.token_trie import TrieNode
from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES

_QUOTE = ord('"')


class _Crossings(NamedTuple):
    """A state's crossing tokens, by when they need to be tried."""

    always: TrieNode | None
    within_budget: TrieNode | None  # they are never stuck, but the way out may be long
    # These hold a whole entry, as `,""` does, and are stuck only if that is a repeat.
    whole: TrieNode | None
    whole_values: list[bytes]
    whole_entries: Seen


class StringTokens:
    """Indexes the tokens of a vocabulary that close a JSON string."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        by_tail: dict[bytes, list[tuple[bytes, int]]] = {}
        by_string: dict[bytes, list[tuple[bytes, int]]] = {}
        for token, piece in enumerate(vocabulary.pieces):
            if b'"' in piece:
                spelling, known = next(entries.lexemes(entries.JSON, b'"' + piece))
                if known == entries.WHOLE:
                    tail = spelling.removeprefix(entries.STRING)
                    by_tail.setdefault(tail, []).append((piece, token))
            if piece.lstrip(WHITESPACE_BYTES).startswith(b'"'):
                spelling, known = next(entries.lexemes(entries.JSON, piece))
                if known == entries.WHOLE:
                    by_string.setdefault(spelling, []).append((piece, token))
        # A token's tail is what it adds to the string before it closes that.
        self.tails = sorted(by_tail)
        self.closers = [TrieNode.of(by_tail[tail]) for tail in self.tails]
        # These both open and close a string, and are keyed by its value.
        self.whole = {value: TrieNode.of(spelled) for value, spelled in by_string.items()}
        is_in_tail = np.zeros(256, bool)
        is_in_tail[list(b"".join([*by_tail, *by_string]))] = True
        self.tail_bytes = np.packbits(is_in_tail, bitorder="little").view("<u4")


class Candidates:
    def __init__(self, table: Table, transitions: Transitions, search: WitnessSearch) -> None:
        self._table = table
        self._nestings = transitions.nestings
        self._search = search
        self.strings = table.vocabulary.index(StringTokens)
        self._crossings = table.new_cache(self._sort_crossings, 2**14)

    def crossing(self, config: Configuration, *, has_budget: bool) -> list[TrieNode]:
        """Return the tokens that may be stuck in a later entry than the open one."""
        crossings = self._crossings[config[0]]
        found = []
        if crossings.always:
            found.append(crossings.always)
        if crossings.within_budget and has_budget:
            found.append(crossings.within_budget)
        if crossings.whole and self._may_repeat(config, crossings):
            found.append(crossings.whole)
        return found

    def closing(
        self, state: StateId, collision: Collision, *, has_budget: bool
    ) -> list[TrieNode] | None:
        """Return the tokens that would close the open JSON string as a repeat.

        Return None unless it has room to grow. Any token that keeps it colliding is then tried.
        """
        _, notation, seen, (spelling, known) = collision
        if notation != entries.JSON:
            return None
        if known == entries.GROWING:
            if self._has_room(state, seen.longest - len(spelling), has_budget=has_budget):
                return list(self._closers(seen, spelling))
        elif self._is_before_string(state, collision.scope):
            in_quotes = self._table.step(state, _QUOTE)
            if self._has_room(in_quotes, seen.longest, has_budget=has_budget):
                strings = self.strings.whole
                return [strings[value] for value in strings if seen.holds(value)]
        return None

    def _has_room(self, state: StateId, longest: int, *, has_budget: bool) -> bool:
        """Under a pattern, the way to a new string may be longer than a budget keeps in hand."""
        room = self._table.free_characters if has_budget else self._table.room
        return room(state) > longest

    def _is_before_string(self, state: StateId, scope: int) -> bool:
        """Return whether the scope's entry has no byte yet, and can only be a string."""
        if scope not in self._nestings[state].starting:
            return False
        return self._search.next_bytes(state).translate(None, b"]}") == b'"'

    def _closers(self, seen: Seen, start: bytes) -> Iterator[TrieNode]:
        """Tails and lexemes are both sorted, so each can skip ahead to the other."""
        tails = self.strings.tails
        index = 0
        while index < len(tails):
            lexeme = seen.first_from(start + tails[index])
            if lexeme is None or not lexeme.startswith(start):
                return
            rest = lexeme[len(start) :]
            index = bisect_left(tails, rest, index)
            if index < len(tails) and tails[index] == rest:
                yield self.strings.closers[index]
                index += 1

    def _may_repeat(self, config: Configuration, crossings: _Crossings) -> bool:
        """Return whether one of the whole entries may equal an earlier one, or the open one."""
        state, text, scopes = config
        for seen, _ in scopes:
            for value in crossings.whole_values:
                if seen.holds(value):
                    return True
        for index, notation in self._nestings[state].open:
            if crossings.whole_entries.collision(notation, text[scopes[index][1] :]):
                return True
        return False

    def _sort_crossings(self, state: StateId) -> _Crossings:
        always = []
        within_budget = []
        whole = []
        whole_entries: dict[bytes, Entry] = {}
        for token in self._table.crossing_tokens(state):
            piece = self._table.vocabulary.pieces[token]
            ended, opened, target = self._new_entries(state, piece)
            if len(ended) > 1 or not all(self._can_be_new(target, *entry) for entry in opened):
                always.append((piece, token))
                continue
            if opened:
                within_budget.append((piece, token))
            for entry in ended:
                whole.append((piece, token))
                whole_entries[entry.value] = entry
        seen = NOTHING_SEEN
        for entry in whole_entries.values():
            seen = seen.adding(entry)
        return _Crossings(
            always=TrieNode.of(always) if always else None,
            within_budget=TrieNode.of(within_budget) if within_budget else None,
            whole=TrieNode.of(whole) if whole else None,
            whole_values=list(whole_entries),
            whole_entries=seen.settled(),
        )

    def _can_be_new(self, state: StateId, notation: int, text: bytes) -> bool:
        """Return whether an entry that starts so can differ from any others."""
        if self._search.is_before_free_string(state):
            return True
        if notation != entries.JSON or text not in (b"", b'"'):
            return False
        in_quotes = state if text else self._table.step(state, _QUOTE)
        return in_quotes != DEAD and self._table.room(in_quotes) == ENDLESS

    def _new_entries(
        self, state: StateId, piece: bytes
    ) -> tuple[list[Entry], list[tuple[int, bytes]], StateId]:
        """Return the entries that lie wholly in a token, those that it leaves open, and its state.

        An open one is given as its notation and its text.
        """
        starts: dict[int, int] = {}  # by scope
        ended: dict[tuple[int, int], Entry] = {}  # by scope and start
        for length, byte in enumerate(piece, 1):
            state = self._table.step(state, byte)
            nesting = self._nestings[state]
            for index, notation, _ in nesting.ending:
                scope = nesting.scopes[index]
                if scope in starts:
                    ended[scope, starts[scope]] = Entry.of(notation, piece[starts[scope] : length])
            for index in nesting.starting:
                starts[nesting.scopes[index]] = length
        nesting = self._nestings[state]
        ending = [index for index, _, _ in nesting.ending]
        opened = [
            (notation, piece[starts[nesting.scopes[index]] :])
            for index, notation in nesting.open
            if nesting.scopes[index] in starts and index not in ending
        ]
        return list(ended.values()), opened, state
