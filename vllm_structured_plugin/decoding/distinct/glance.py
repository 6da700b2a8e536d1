"""A glance at a place, which is all that most rows of a map or of a set of strings need.

It vouches only for an entry that is one JSON string, has no escapes so far, and can always go on.
Such an entry is stuck only once it is closed, so a few lookups show that no token is a suspect.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.decoding.distinct import branches
from vllm_structured_plugin.decoding.distinct.escapes import Search
from vllm_structured_plugin.decoding.distinct.places import Follower, Place
from vllm_structured_plugin.decoding.distinct.suspects import MOST_ENDLESS_STATES, Suspects
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.table.ids import StateId
from vllm_structured_plugin.table.kernels.steering import has_budget
from vllm_structured_plugin.table.table import Table

_MOST_STATES = 2**14  # whose outlook is remembered
_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_END_OF_SCOPE = frozenset(b"]}")
_ENDLESS = 2**62
_SPARE_TOKENS = 2 * MOST_ENDLESS_STATES  # for a pattern's way to where the string may end


class _Outlook(NamedTuple):
    """What the tokens can do from a state."""

    scope: int | None  # that has an open entry
    room: int  # how many more characters its string is sure to have room for
    values: list[bytes]  # of the entries that lie wholly in one of the tokens
    stems: frozenset[bytes]  # of those that begin after the open one
    may_cross: bool  # into an entry whose way out a budget must allow for


class Glance(dict[StateId, _Outlook | None]):
    """The outlook is None where a glance is never enough."""

    def __init__(
        self, table: Table, follower: Follower, search: Search, suspects: Suspects
    ) -> None:
        self._table = table
        self._views = follower.views
        self._search = search
        self._suspects = suspects
        self._strings = branches.of(table.vocabulary).strings
        self._tail_bytes = branches.of(table.vocabulary).tail_bytes

    def is_clear(self, place: Place, tokens_left: int) -> bool:
        """If so, no token is stuck. If not, a closer look may still find that none is."""
        state, text, scopes = place
        outlook = self[state]
        if outlook is None:
            return False
        scope, room, values, stems, may_cross = outlook
        if has_budget(tokens_left) and (may_cross or self._is_short(place, tokens_left)):
            return False
        stem = None
        if scope is not None:
            seen, start = scopes[scope]
            spelling = text[start:]
            if seen.longest - len(spelling) >= room:
                return False
            if spelling:
                if spelling.rfind(_QUOTE) != 0 or _BACKSLASH in spelling:
                    return False
                stem = spelling.rstrip(self._tail_bytes)
                if stem in stems:
                    return False
        for seen, _ in scopes:  # noqa: SIM110 - a generator would take as long as all the rest
            if seen.may_hold(values, stem):
                return False
        return True

    def _is_short(self, place: Place, tokens_left: int) -> bool:
        """A string is new at the latest when it is longer than all the others."""
        state, _, scopes = place
        longest = max((seen.longest for seen, _ in scopes), default=0)
        return self._table.is_steered(state, tokens_left - longest - _SPARE_TOKENS)

    def __missing__(self, state: StateId) -> _Outlook | None:
        if len(self) > _MOST_STATES:
            self.clear()
        outlook = self[state] = self._outlook(state)
        return outlook

    def _outlook(self, state: StateId) -> _Outlook | None:
        view = self._views[state]
        crossings = self._suspects.crossings_of(state)
        if crossings.always or len(view.open) > 1 or view.ending:
            return None
        values = crossings.whole_values
        stems = frozenset(value.rstrip(self._tail_bytes) for value in values)
        may_cross = crossings.within_budget is not None
        if not view.open:
            return _Outlook(None, 0, values, stems, may_cross)
        ((scope, notation),) = view.open
        if notation != entries.JSON:
            return None
        if not view.starting:
            return _Outlook(scope, self._room(state), values, stems, may_cross)
        first_bytes = frozenset(self._search.next_bytes(state).in_order) - _END_OF_SCOPE
        if first_bytes != {_QUOTE} or values:
            return None
        room = self._room(self._table.step(state, _QUOTE))
        return _Outlook(scope, room, self._strings, stems, may_cross)

    def _room(self, state: StateId) -> int:
        free = self._table.free_characters(state)
        if not free and self._suspects.is_endless(state):
            return _ENDLESS
        return free or -_ENDLESS
