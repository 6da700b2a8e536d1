"""The *suspects* of a place: the tokens that may lead from it into a dead end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.filters.unique.configurations import Follower, Place, Risk
from vllm_structured_plugin.runtime.filters.unique.witnesses import Search
from vllm_structured_plugin.runtime.scopes.seen import NOTHING_SEEN, Entry, Seen
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.room import ENDLESS
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.token_trie import Branch

_MAX_STATES = 2**14  # about which anything is remembered
_QUOTE = ord('"')


class _Crossings(NamedTuple):
    """A state's crossing tokens, by when they need to be tried."""

    always: Branch | None
    within_budget: Branch | None  # they are never stuck, but the way out may be long
    # These hold a whole entry, as `,""` does, and are stuck only if that is a repeat.
    whole: Branch | None
    whole_values: list[bytes]
    whole_entries: Seen


class Suspects:
    def __init__(self, table: Table, follower: Follower, search: Search) -> None:
        self._table = table
        self._views = follower.views
        self._search = search
        self._branches = token_trie.of(table.vocabulary)
        self._crossings: dict[StateId, _Crossings] = {}

    def crossing(self, place: Place, *, has_budget: bool) -> list[Branch]:
        """Those that may be stuck in a later entry than the open one."""
        crossings = self._crossings.get(place[0]) or self._sort_crossings(place[0])
        found = []
        if crossings.always:
            found.append(crossings.always)
        if crossings.within_budget and has_budget:
            found.append(crossings.within_budget)
        if crossings.whole and self._may_repeat(place, crossings):
            found.append(crossings.whole)
        return found

    def closing(self, state: StateId, risk: Risk, *, has_budget: bool) -> list[Branch] | None:
        """For a JSON string with room to grow, the tokens that end it as an earlier one.

        Anywhere else it is None, and each token that keeps the entry at risk is a suspect.
        """
        _, notation, seen, (spelling, known) = risk
        if notation != entries.JSON:
            return None
        if known == entries.GROWING:
            if self._has_room(state, seen.longest - len(spelling), has_budget=has_budget):
                return list(self._closers(seen, spelling))
        elif self._is_before_string(state, risk.scope):
            in_quotes = self._table.step(state, _QUOTE)
            if self._has_room(in_quotes, seen.longest, has_budget=has_budget):
                strings = self._branches.strings
                return [strings[value] for value in strings if seen.holds(value)]
        return None

    def _has_room(self, state: StateId, longest: int, *, has_budget: bool) -> bool:
        """Under a pattern, the way to a new string may be longer than a budget keeps in hand."""
        room = self._table.free_characters if has_budget else self._table.room
        return room(state) > longest

    def _is_before_string(self, state: StateId, scope: int) -> bool:
        """Whether the scope's entry has no byte yet, and can only be a string."""
        if scope not in self._views[state].starting:
            return False
        return self._search.next_bytes(state).in_order.translate(None, b"]}") == b'"'

    def _closers(self, seen: Seen, start: bytes) -> Iterator[Branch]:
        """Tails and lexemes are both sorted, so each can skip ahead to the other."""
        tails = self._branches.tails
        index = 0
        while index < len(tails):
            lexeme = seen.first_from(start + tails[index])
            if lexeme is None or not lexeme.startswith(start):
                return
            rest = lexeme[len(start) :]
            index = self._branches.first_tail_from(rest, index)
            if index < len(tails) and tails[index] == rest:
                yield self._branches.closers[index]
                index += 1

    def _may_repeat(self, place: Place, crossings: _Crossings) -> bool:
        """Whether one of the whole entries may equal an earlier one, or the open one."""
        state, text, scopes = place
        for seen, _ in scopes:
            for value in crossings.whole_values:
                if seen.holds(value):
                    return True
        for index, notation in self._views[state].open:
            if crossings.whole_entries.risk(notation, text[scopes[index][1] :]):
                return True
        return False

    def _sort_crossings(self, state: StateId) -> _Crossings:
        if len(self._crossings) > _MAX_STATES:
            self._crossings.clear()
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
        crossings = _Crossings(
            always=Branch.of(always) if always else None,
            within_budget=Branch.of(within_budget) if within_budget else None,
            whole=Branch.of(whole) if whole else None,
            whole_values=list(whole_entries),
            whole_entries=seen.settled(),
        )
        self._crossings[state] = crossings
        return crossings

    def _can_be_new(self, state: StateId, notation: int, text: bytes) -> bool:
        """Whether an entry that starts so can differ from any others."""
        if self._search.is_before_free_string(state):
            return True
        if notation != entries.JSON or text not in (b"", b'"'):
            return False
        in_quotes = state if text else self._table.step(state, _QUOTE)
        return in_quotes != DEAD and self._table.room(in_quotes) == ENDLESS

    def _new_entries(
        self, state: StateId, piece: bytes
    ) -> tuple[list[Entry], list[tuple[int, bytes]], StateId]:
        """The entries that lie wholly in a token, those that it leaves open, and its state.

        An open one is given as its notation and its text.
        """
        starts: dict[int, int] = {}  # by scope
        ended: dict[tuple[int, int], Entry] = {}  # by scope and start
        for length, byte in enumerate(piece, 1):
            state = self._table.step(state, byte)
            view = self._views[state]
            for index, notation, _ in view.ending:
                scope = view.scopes[index]
                if scope in starts:
                    ended[scope, starts[scope]] = Entry.of(notation, piece[starts[scope] : length])
            for index in view.starting:
                starts[view.scopes[index]] = length
        view = self._views[state]
        ending = [index for index, _, _ in view.ending]
        opened = [
            (notation, piece[starts[view.scopes[index]] :])
            for index, notation in view.open
            if view.scopes[index] in starts and index not in ending
        ]
        return list(ended.values()), opened, state
