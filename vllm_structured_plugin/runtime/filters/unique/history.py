"""What one request has written in its scopes, with an undo log for its latest tokens.

The history is exact, but it lags. It follows the output only when its Bloom filter, which the
table's kernels keep up to date, cannot rule out a repeat. See `table/kernels/bloom.py`. To catch
up, it reads the tokens that end an entry, and a kernel skips the rest: see `skipping.py` there.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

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

# The indices of the first and the last token that made a change, the state before them if they were
# skipped, and the earlier text and scopes. No rollback reaches past a clear, so the state is valid.
_Change: TypeAlias = tuple[int, int, StateId, bytes, tuple[Scope, ...]]

_MIN_SKIPPED = 4  # tokens; Python reads fewer in about the time that it takes to skip them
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
        self._earlier: deque[_Change] = deque()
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
        while self._earlier and self._earlier[-1][1] >= length:
            first, _, state, self._text, self._scopes = self._earlier.pop()
            if first < length:  # it is among skipped tokens, so the history lags again
                self._bloom[bloom.BEHIND] = state
                self._bloom[bloom.LAG] = length - first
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
        output = np.array(tokens[first:], np.int64) if len(tokens) - first >= _MIN_SKIPPED else None
        index = first
        while index < len(tokens):
            count = 0
            if output is not None and not self._text and len(tokens) - index >= _MIN_SKIPPED:
                count, state = self._skip_ahead(state, output[index - first :], index)
            if not count:
                config = self._transitions.after_token(self._config(state), tokens[index])
                assert config is not None, "the Bloom filter has vouched for a repeat"
                self._move_to(config, index)
                count, state = 1, config[0]
            index += count
            self._bloom[bloom.BEHIND] = state
            self._bloom[bloom.LAG] -= count

    def _skip_ahead(
        self, state: StateId, output: NDArray[np.int64], index: int
    ) -> tuple[int, StateId]:
        """Pass the tokens up to the end of an entry. Return how many, and the state after them."""
        count, config = self._transitions.after_skipping(self._config(state), output)
        if count:
            self._log((index, index + count - 1, state, self._text, self._scopes))
            state, self._text, self._scopes = config
        return count, state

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
        self._log((token_index, token_index, NO_STATE, self._text, self._scopes))
        self._text = text
        if scopes is not self._scopes:
            self._scopes = configurations.settled(scopes)

    def _log(self, change: _Change) -> None:
        self._earlier.append(change)
        if len(self._earlier) > _MAX_UNDONE:
            self._forgotten = self._earlier.popleft()[1]
