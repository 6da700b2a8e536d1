"""Remembers what the search has found for the start of an entry, so that later rows need none.

A start that is used up stays so. A witness holds until an entry is written that begins like it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from functools import partial

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.filters.unique.configurations import Configuration
from vllm_structured_plugin.runtime.scopes import Nesting
from vllm_structured_plugin.runtime.seen import Seen
from vllm_structured_plugin.runtime.table import SetId, StateId, Table
from vllm_structured_plugin.runtime.table.id_cache import IdCache

_MAX_WITNESSES = 2**14  # for one scope
_MAX_DEPTH = 32  # of the callers that are compared
_MAX_START_LENGTH = 256  # in bytes
_numbers = itertools.count()  # never used twice, since a request's notes outlast the table's ids


class SearchCache:
    """A start is its text, and the threads that read it, whatever follows the entry.

    So it is the same for each item of a set, though their states differ in the count of items.
    """

    def __init__(self, table: Table, nestings: Mapping[StateId, Nesting]) -> None:
        self._table = table
        self._nestings = nestings
        self._signatures = table.new_cache(partial(self._sign, depth_left=_MAX_DEPTH), 2**16)
        self._numbers: IdCache[Hashable, int] = table.new_cache(lambda _: next(_numbers), 2**16)

    def is_dead_end(self, config: Configuration) -> bool:
        seen = self._only_scope(config)
        return seen is not None and seen.is_dead_end(self._start(config))

    def note_dead_end(self, config: Configuration) -> None:
        if seen := self._only_scope(config):
            seen.note_dead_end(self._start(config))

    def witness(self, config: Configuration) -> bytes | None:
        """Return the text of a witness that was found before, if no entry has spoilt it since."""
        seen = self._only_scope(config)
        found = seen and seen.witnesses.get(self._start(config))
        if not (seen and found):
            return None
        ((_, notation),) = self._nestings[config[0]].open
        text, ends_entry = found
        entry = config[1] + text
        if ends_entry:
            is_spoilt = seen.holds(entries.value_of(entries.whole_lexemes(notation, entry)))
        else:
            is_spoilt = seen.collision(notation, entry) is not None
        return None if is_spoilt else text

    def note_witness(self, config: Configuration, text: bytes, end: Configuration) -> None:
        """Keep a witness if it stays within the entry, and so holds for a later entry too."""
        seen = self._only_scope(config)
        if seen and end[1] == config[1] + text and self._only_scope(end) is seen:
            if len(seen.witnesses) >= _MAX_WITNESSES:
                seen.witnesses.clear()
            seen.witnesses[self._start(config)] = text, bool(self._nestings[end[0]].ending)

    def _only_scope(self, config: Configuration) -> Seen | None:
        """Where entries lie within each other, more than one scope decides, and nothing is kept."""
        state, text, scopes = config
        opened = self._nestings[state].open
        if len(opened) != 1 or len(text) > _MAX_START_LENGTH:
            return None
        return scopes[opened[0][0]][0]

    def signature(self, state: StateId) -> int:
        """Return a number that states share if they read alike up to the end of their entry."""
        return self._signatures[self._table.set_of(state)]

    def _start(self, config: Configuration) -> tuple[int, bytes]:
        return self.signature(config[0]), config[1]

    def _sign(self, set_id: SetId, depth_left: int) -> int:
        if set_id not in self._signatures:
            table = self._table
            threads: Hashable = set_id
            if depth_left and table.is_in_scope(set_id):
                threads = frozenset(
                    (thread.address, thread.register, self._sign(thread.callers, depth_left - 1))
                    if table.opcode(thread) != op.END_ENTRY
                    else None
                    for thread in table.threads_of(set_id)
                )
            self._signatures[set_id] = self._numbers[threads]
        return self._signatures[set_id]
