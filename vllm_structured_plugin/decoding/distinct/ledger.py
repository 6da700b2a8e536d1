"""What one request has written in its scopes, and had written before its latest tokens."""

from __future__ import annotations

from collections import deque

from vllm_structured_plugin.decoding.distinct import places
from vllm_structured_plugin.decoding.distinct.places import Follower, Place, Scope
from vllm_structured_plugin.table.ids import StateId

_MOST_UNDONE = 64  # changes; each holds a copy of the open entry. More than any step's drafts.


class Ledger:
    """It holds no ids, so it outlasts a clear of the table."""

    __slots__ = ("_earlier", "_forgotten", "_scopes", "_text")

    def __init__(self) -> None:
        self._text = b""
        self._scopes: tuple[Scope, ...] = ()
        # For each token that changed those two: its index in the output, and what they were.
        self._earlier: deque[tuple[int, bytes, tuple[Scope, ...]]] = deque()
        self._forgotten = -1  # the index of the last token that cannot be undone

    def place(self, follower: Follower, state: StateId) -> Place:
        if not self._scopes:
            return follower.start(state)
        return state, self._text, self._scopes

    def move_to(self, place: Place, token_index: int) -> None:
        _, text, scopes = place
        if scopes is self._scopes and text is self._text:
            return
        self._earlier.append((token_index, self._text, self._scopes))
        if len(self._earlier) > _MOST_UNDONE:
            self._forgotten, _, _ = self._earlier.popleft()
        self._text = text
        if scopes is not self._scopes:
            self._scopes = places.settled(scopes)

    def rollback_to(self, length: int) -> bool:
        """To that many tokens. False if it is too far back."""
        while self._earlier and self._earlier[-1][0] >= length:
            _, self._text, self._scopes = self._earlier.pop()
        return self._forgotten < length
