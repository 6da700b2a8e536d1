"""Remembers what the search has found for the start of an entry, so that later rows need none.

A start that is used up stays so. An escape holds until an entry is written that begins like it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.filters.unique.configurations import Place
from vllm_structured_plugin.runtime.scopes.seen import Seen
from vllm_structured_plugin.runtime.scopes.views import Views
from vllm_structured_plugin.runtime.table.ids import SetId, StateId
from vllm_structured_plugin.runtime.table.table import Table

_MAX_SETS = 2**16  # about which anything is remembered
_MAX_ESCAPES = 2**14  # for one scope
_MAX_DEPTH = 32  # of the callers that are compared
_MAX_START_LENGTH = 256  # in bytes
_numbers = itertools.count()  # never used twice, since a request's notes outlast the table's ids


class Findings:
    """A start is its text, and the threads that read it, whatever follows the entry.

    So it is the same for each item of a set, though their states differ in the count of items.
    """

    def __init__(self, table: Table, views: Views) -> None:
        self._table = table
        self._views = views
        self._of_set: dict[SetId, int] = {}
        self._by_threads: dict[Hashable, int] = {}

    def is_dead_end(self, place: Place) -> bool:
        seen = self._only_scope(place)
        return seen is not None and seen.is_dead_end(self._start(place))

    def note_dead_end(self, place: Place) -> None:
        if seen := self._only_scope(place):
            seen.note_dead_end(self._start(place))

    def escape(self, place: Place) -> bytes | None:
        """The text of one that was found before, if no entry has spoilt it since."""
        seen = self._only_scope(place)
        found = seen and seen.escapes.get(self._start(place))
        if not (seen and found):
            return None
        ((_, notation),) = self._views[place[0]].open
        text, ends_entry = found
        entry = place[1] + text
        if ends_entry:
            is_spoilt = seen.holds(entries.value_of(entries.whole_lexemes(notation, entry)))
        else:
            is_spoilt = seen.risk(notation, entry) is not None
        return None if is_spoilt else text

    def note_escape(self, place: Place, text: bytes, end: Place) -> None:
        """Only one that stays within the entry says the same of a later entry."""
        seen = self._only_scope(place)
        if seen and end[1] == place[1] + text and self._only_scope(end) is seen:
            if len(seen.escapes) >= _MAX_ESCAPES:
                seen.escapes.clear()
            seen.escapes[self._start(place)] = text, bool(self._views[end[0]].ending)

    def _only_scope(self, place: Place) -> Seen | None:
        """Where entries lie within each other, more than one scope decides, and nothing is kept."""
        state, text, scopes = place
        opened = self._views[state].open
        if len(opened) != 1 or len(text) > _MAX_START_LENGTH:
            return None
        return scopes[opened[0][0]][0]

    def number_of(self, state: StateId) -> int:
        """States share it if they read the same texts up to the end of their entry."""
        if len(self._of_set) > _MAX_SETS:
            self._of_set.clear()
            self._by_threads.clear()
        return self._number(self._table.set_of(state), _MAX_DEPTH)

    def _start(self, place: Place) -> tuple[int, bytes]:
        return self.number_of(place[0]), place[1]

    def _number(self, set_id: SetId, depth_left: int) -> int:
        if set_id not in self._of_set:
            table = self._table
            threads: Hashable = set_id
            if depth_left and table.is_in_scope(set_id):
                threads = frozenset(
                    None
                    if table.pool[address + op.OP] == op.END_ENTRY
                    else (address, register, self._number(callers, depth_left - 1))
                    for address, callers, register in table.threads_of(set_id)
                )
            self._of_set[set_id] = self._by_threads.setdefault(threads, next(_numbers))
        return self._of_set[set_id]
