"""What one request has written in its scopes, and had written before its latest tokens.

The ledger is exact, but it lags: it follows the output only when its tally cannot vouch for a token
or a row. See `table/kernels/tally.py`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm_structured_plugin.runtime.filters.unique import configurations
from vllm_structured_plugin.runtime.filters.unique.configurations import Place, Scope
from vllm_structured_plugin.runtime.filters.unique.filter import Watcher
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_STATE, StateId
from vllm_structured_plugin.runtime.table.kernels import bloom
from vllm_structured_plugin.runtime.table.saving import SavedState
from vllm_structured_plugin.runtime.table.table import Table

_MAX_UNDONE = 64  # changes; each holds a copy of the open entry. More than any step's drafts.
# In tokens, so that catching up takes a few milliseconds, or some tens under a new schema. Requests
# that start together get different ones, or they would all catch up in the same step.
_most_lags = itertools.cycle(range(256, 768, 2))


class Ledger:
    """Where a method takes `tokens` and `length`, the output so far is that many of them."""

    def __init__(self, table: Table) -> None:
        words = np.zeros(bloom.SIZE, np.int64)
        tail_bytes = token_trie.of(table.vocabulary).tail_bytes
        words[bloom.TAIL_BYTES : bloom.TAIL_BYTES + len(tail_bytes)] = tail_bytes
        words[bloom.MAX_LAG] = next(_most_lags)
        self.tally_address: int = words.ctypes.data
        self._tally = words.data
        self._table = table
        self._saved_behind: SavedState | None = None
        self._text = b""
        self._scopes: tuple[Scope, ...] = ()
        # For each token that changed those two: its index in the output, and what they were.
        self._earlier: deque[tuple[int, bytes, tuple[Scope, ...]]] = deque()
        self._forgotten = -1  # the index of the last token that cannot be undone
        self.doubt()

    def doubt(self) -> None:
        """The tally has missed a token, or has read one that is not in the output."""
        self._tally[bloom.MODE] = bloom.UNSURE
        self._tally[bloom.LONGEST] += 1

    def place(self, state: StateId, tokens: Sequence[int], length: int) -> Place:
        if not self._table.is_in_scope(self._table.set_of(state)):
            return state, b"", ()
        if self._tally[bloom.LAG]:
            self._catch_up(tokens, length)
        return self._place(state)

    def follow(self, state: StateId, token: int, tokens: Sequence[int], length: int) -> StateId:
        """The state after the output's next token, or DEAD."""
        source = self.place(state, tokens, length)
        place = Watcher.of(self._table).follower.after_token(source, token)
        if place is None:
            return DEAD
        if not source[2]:
            self._tally[bloom.LAG] = 0
            self._start_again(length)
        self._move_to(place, length)
        return place[0]

    def skip(self) -> None:
        """A token outside all scopes, which the tally has not counted."""
        self._tally[bloom.LAG] += 1

    def rollback(self, count: int, length: int) -> bool:
        """By that many tokens, to that many. False if it no longer knows what was written there."""
        self.doubt()
        lag = self._tally[bloom.LAG]
        self._tally[bloom.LAG] = max(lag - count, 0)
        if count <= lag:
            return True
        if self._tally[bloom.IS_FRESH] or self._forgotten >= length:
            self._start_again(length)
            return False
        while self._earlier and self._earlier[-1][0] >= length:
            _, self._text, self._scopes = self._earlier.pop()
        return True

    def save(self) -> None:
        """Before the table is cleared."""
        if behind := StateId(self._tally[bloom.BEHIND]):
            self._saved_behind = self._table.save(behind)
            self._tally[bloom.BEHIND] = NO_STATE

    def _catch_up(self, tokens: Sequence[int], length: int) -> None:
        """The table may prove full at any token, so the lag is kept up to date."""
        follower = Watcher.of(self._table).follower
        state = StateId(self._tally[bloom.BEHIND])
        if not state:
            assert self._saved_behind is not None, "only a clear takes the state"
            state = self._table.restore(self._saved_behind)
        first = length - self._tally[bloom.LAG]
        if self._tally[bloom.IS_FRESH]:
            self._start_again(first)
        for index in range(first, length):
            place = follower.after_token(self._place(state), tokens[index])
            assert place is not None, "the tally has vouched for a repeat"
            self._move_to(place, index)
            state = place[0]
            self._tally[bloom.BEHIND] = state
            self._tally[bloom.LAG] -= 1

    def _place(self, state: StateId) -> Place:
        if not self._scopes:
            return Watcher.of(self._table).follower.start(state)
        return state, self._text, self._scopes

    def _start_again(self, length: int) -> None:
        self._tally[bloom.IS_FRESH] = False
        self._text = b""
        self._scopes = ()
        self._earlier.clear()
        self._forgotten = length - 1

    def _move_to(self, place: Place, token_index: int) -> None:
        _, text, scopes = place
        if scopes is self._scopes and text is self._text:
            return
        self._earlier.append((token_index, self._text, self._scopes))
        if len(self._earlier) > _MAX_UNDONE:
            self._forgotten, _, _ = self._earlier.popleft()
        self._text = text
        if scopes is not self._scopes:
            self._scopes = configurations.settled(scopes)
