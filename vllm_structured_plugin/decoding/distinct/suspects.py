"""The *suspects* of a place: the tokens that may lead from it into a dead end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin.decoding.distinct import branches
from vllm_structured_plugin.decoding.distinct.branches import Branch
from vllm_structured_plugin.decoding.distinct.escapes import Search
from vllm_structured_plugin.decoding.distinct.places import Follower, Place, Risk
from vllm_structured_plugin.decoding.distinct.seen import NOTHING_SEEN, Entry, Seen
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.table.ids import DEAD, StateId
from vllm_structured_plugin.table.table import Table

_MOST_STATES = 2**14  # about which anything is remembered
MOST_ENDLESS_STATES = 48  # in the proof that a string can always go on
_QUOTE = ord('"')
_BACKSLASH = ord("\\")


class Crossings(NamedTuple):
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
        self._branches = branches.of(table.vocabulary)
        self._crossings: dict[StateId, Crossings] = {}
        self._endless: dict[StateId, bool] = {}

    def crossings_of(self, state: StateId) -> Crossings:
        return self._crossings.get(state) or self._sort_crossings(state)

    def crossing(self, place: Place, *, has_budget: bool) -> list[Branch]:
        """Those that may be stuck in a later entry than the open one."""
        crossings = self.crossings_of(place[0])
        found = []
        if crossings.always:
            found.append(crossings.always)
        if crossings.within_budget and has_budget:
            found.append(crossings.within_budget)
        if crossings.whole and self._may_repeat(place, crossings):
            found.append(crossings.whole)
        return found

    def closing(self, state: StateId, risk: Risk, *, has_budget: bool) -> list[Branch] | None:
        """In a JSON string that can always go on, the tokens that end it as an earlier one.

        Anywhere else it is None, and each token that keeps the entry at risk is a suspect.
        """
        spelling, known = risk.lexeme
        if risk.notation != entries.JSON or known != entries.GROWING:
            return None
        free = self._table.free_characters(state)
        if free > risk.seen.longest - len(spelling):
            return list(self._closers(risk.seen, spelling))
        if not free and not has_budget and self.is_endless(state):
            return list(self._closers(risk.seen, spelling))
        return None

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

    def _may_repeat(self, place: Place, crossings: Crossings) -> bool:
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

    def _sort_crossings(self, state: StateId) -> Crossings:
        if len(self._crossings) + len(self._endless) > _MOST_STATES:
            self._crossings.clear()
            self._endless.clear()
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
        crossings = Crossings(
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
        return in_quotes != DEAD and self.is_endless(in_quotes)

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

    def is_endless(self, start: StateId) -> bool:
        if start not in self._endless:
            self._endless[start] = self._can_always_go_on(start)
        return self._endless[start]

    def _can_always_go_on(self, start: StateId) -> bool:
        """Whether each state that the string can come to has a next byte that does not end it."""
        queue = [(start, False)]  # each with whether a backslash has come
        for state, is_escaped in queue:
            onward = {
                (self._table.step(state, byte), byte == _BACKSLASH and not is_escaped)
                for byte in self._search.next_bytes(state).in_order
                if byte != _QUOTE or is_escaped
            }
            queue += sorted(onward.difference(queue))
            if not onward or len(queue) > MOST_ENDLESS_STATES:
                return False
        return True
