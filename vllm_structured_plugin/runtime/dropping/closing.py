"""Makes a loose scope close: one that is full, or in which the model only repeats itself.

No client sees those repeats, so nothing else would end them before `max_tokens`.
"""

from __future__ import annotations

import re
from itertools import compress, count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.dropping.outlines import Outlines
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.bits import Bitmask, allowed_tokens
from vllm_structured_plugin.runtime.table.ids import DEAD, SetId, StateId
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.token_trie import Ban

_MAX_BANS = 4096
_MAY_SEPARATE = re.compile(rb"[,<\]]")  # in every notation, a separator begins with one of these


class Spot(NamedTuple):
    """Where an output stands in a scope that has to close."""

    state: StateId
    scope: SetId
    # In XML a separator and the end of the scope begin alike, and then this is so after that start.
    is_undecided: bool


class Closer:
    """Shared by a table's requests."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._outlines = table.companion(Outlines)
        self._bans: dict[Spot, Ban] = {}
        self._held: dict[tuple[StateId, SetId], bool] = {}

    def ban(self, spot: Spot) -> Ban:
        """The tokens after which the scope must have one more item or member."""
        if spot not in self._bans:
            if len(self._bans) > _MAX_BANS:
                self._bans.clear()
                self._held.clear()
            self._bans[spot] = Ban.of([t for t in self._suspects(spot) if self.follow(spot, t)[1]])
        return self._bans[spot]

    def follow(self, spot: Spot, token: int) -> tuple[Spot | None, bool]:
        """The spot after the token unless the scope closes, and whether the token adds to it."""
        state, scope, is_undecided = spot
        adds = False
        for byte in self._table.vocabulary.pieces[token]:
            view, separators, _ = self._outlines[state]
            is_undecided |= (view.scopes.index(scope), byte) in separators
            state = self._table.step(state, byte)
            if state == DEAD or scope not in self._outlines[state].view.scopes:
                return None, adds
            if is_undecided and self.is_held_in(state, scope):
                adds = True
                is_undecided = False
        return Spot(state, scope, is_undecided), adds

    def is_held_in(self, state: StateId, scope: SetId) -> bool:
        if (state, scope) not in self._held:
            self._held[state, scope] = self._outlines.is_held_in(state, scope)
        return self._held[state, scope]

    def _suspects(self, spot: Spot) -> list[int]:
        vocabulary = self._table.vocabulary
        row = np.zeros(vocabulary.words, np.int32)
        self._table.write_mask(spot.state, UNLIMITED, row)
        if not spot.is_undecided:
            row &= _separating(vocabulary)
        return allowed_tokens(row)


_known: WeakKeyDictionary[Vocabulary, Bitmask] = WeakKeyDictionary()


def _separating(vocabulary: Vocabulary) -> Bitmask:
    """The tokens in which a separator may begin."""
    if vocabulary not in _known:
        row = np.zeros(vocabulary.words, np.int32)
        punctuated = compress(count(), token_trie.of(vocabulary).has_punctuation)
        Ban.of([t for t in punctuated if _MAY_SEPARATE.search(vocabulary.pieces[t])]).lift(row)
        _known[vocabulary] = row
    return _known[vocabulary]
