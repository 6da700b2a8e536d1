"""What one request has written in its scopes, with an undo log for its latest tokens.

The history is exact, but it lags. It follows the output only when its Bloom filter, which the
table's kernels keep up to date, cannot rule out a repeat. See `table/kernels/bloom.py`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm_structured_plugin.runtime.filters.unique import configurations
from vllm_structured_plugin.runtime.filters.unique.candidates import StringTokens
from vllm_structured_plugin.runtime.filters.unique.configurations import (
    Configuration,
    Scope,
    Transitions,
)
from vllm_structured_plugin.runtime.table import (
    DEAD,
    NO_STATE,
    SavedState,
    StateId,
    Table,
)
from vllm_structured_plugin.runtime.table.kernels import bloom

_MAX_UNDONE = 64  # changes; each holds a copy of the open entry. More than any step's drafts.
# The lag is bounded, in tokens, so that catching up takes only milliseconds. Requests that start
# together get different bounds, or they would all catch up in the same step.
_max_lags = itertools.cycle(range(256, 768, 2))


class History:
    """Where a method takes `tokens`, they are the output so far."""

    def __init__(self, table: Table, transitions: Transitions) -> None:
        words = np.zeros(bloom.SIZE, np.int64)
        tail_bytes = table.vocabulary.index(StringTokens).tail_bytes
        words[bloom.TAIL_BYTES : bloom.TAIL_BYTES + len(tail_bytes)] = tail_bytes
        words[bloom.MAX_LAG] = next(_max_lags)
        self.bloom_filter: int = words.ctypes.data
        self._bloom = words.data
        self._table = table
        self._transitions = transitions
        self._saved_behind: SavedState | None = None
        self._text = b""
        self._scopes: tuple[Scope, ...] = ()
        # For each token that changed those two: its index in the output, and what they were.
        self._earlier: deque[tuple[int, bytes, tuple[Scope, ...]]] = deque()
        self._forgotten = -1  # the index of the last token that cannot be undone
        self.invalidate()

    def invalidate(self) -> None:
        """Note that the Bloom filter has missed a token, or has read one that was undone."""
        self._bloom[bloom.MODE] = bloom.UNSURE
        self._bloom[bloom.LONGEST] += 1

    def config(self, state: StateId, tokens: Sequence[int]) -> Configuration:
        if not self._table.is_in_scope(self._table.set_of(state)):
            return state, b"", ()
        if self._bloom[bloom.LAG]:
            self._catch_up(tokens)
        return self._config(state)

    def follow(self, state: StateId, token: int, tokens: Sequence[int]) -> StateId:
        """Read the output's next token, and return the state after it, or DEAD."""
        source = self.config(state, tokens)
        config = self._transitions.after_token(source, token)
        if config is None:
            return DEAD
        if not source[2]:
            self._bloom[bloom.LAG] = 0
            self._start_again(len(tokens))
        self._move_to(config, len(tokens))
        return config[0]

    def skip(self) -> None:
        """Count a token outside all scopes that the Bloom filter has not seen."""
        self._bloom[bloom.LAG] += 1

    def rollback(self, count: int, length: int) -> bool:
        """Roll back `count` tokens, leaving `length`. Return False if the log is too short."""
        self.invalidate()
        lag = self._bloom[bloom.LAG]
        self._bloom[bloom.LAG] = max(lag - count, 0)
        if count <= lag:
            return True
        if self._bloom[bloom.IS_FRESH] or self._forgotten >= length:
            self._start_again(length)
            return False
        while self._earlier and self._earlier[-1][0] >= length:
            _, self._text, self._scopes = self._earlier.pop()
        return True

    def save(self) -> None:
        """Save the state that the history has reached, before the table is cleared."""
        if behind := StateId(self._bloom[bloom.BEHIND]):
            self._saved_behind = self._table.save(behind)
            self._bloom[bloom.BEHIND] = NO_STATE

    def _catch_up(self, tokens: Sequence[int]) -> None:
        """The table may prove full at any token, so the lag is kept up to date."""
        state = StateId(self._bloom[bloom.BEHIND])
        if not state:
            assert self._saved_behind is not None, "only a clear takes the state"
            state = self._table.restore(self._saved_behind)
        first = len(tokens) - self._bloom[bloom.LAG]
        if self._bloom[bloom.IS_FRESH]:
            self._start_again(first)
        for index in range(first, len(tokens)):
            config = self._transitions.after_token(self._config(state), tokens[index])
            assert config is not None, "the Bloom filter has vouched for a repeat"
            self._move_to(config, index)
            state = config[0]
            self._bloom[bloom.BEHIND] = state
            self._bloom[bloom.LAG] -= 1

    def _config(self, state: StateId) -> Configuration:
        if not self._scopes:
            return self._transitions.start(state)
        return state, self._text, self._scopes

    def _start_again(self, length: int) -> None:
        self._bloom[bloom.IS_FRESH] = False
        self._text = b""
        self._scopes = ()
        self._earlier.clear()
        self._forgotten = length - 1

    def _move_to(self, config: Configuration, token_index: int) -> None:
        _, text, scopes = config
        if scopes is self._scopes and text is self._text:
            return
        self._earlier.append((token_index, self._text, self._scopes))
        if len(self._earlier) > _MAX_UNDONE:
            self._forgotten, _, _ = self._earlier.popleft()
        self._text = text
        if scopes is not self._scopes:
            self._scopes = configurations.settled(scopes)
