"""Makes a loose scope close: one that is full, or in which the model only repeats itself.

No client sees those repeats, so nothing else would end them before `max_tokens`.
"""

import re
from functools import partial
from itertools import compress, count
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.dropping import parses
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.scopes import Scopes
from vllm_structured_plugin.runtime.table import DEAD, SetId, StateId
from vllm_structured_plugin.runtime.table.bits import Bitmask, allowed_tokens
from vllm_structured_plugin.runtime.table.token_trie import TokenSet, TokenTrie

_MAX_CACHED = 4096
_MAY_SEPARATE = re.compile(rb"[,<\]]")  # in every notation, a separator begins with one of these


class ClosingState(NamedTuple):
    """Where an output stands in a scope that has to close."""

    state: StateId
    scope: SetId
    # In XML a separator and the end of the scope begin alike, and then this is so after that start.
    is_undecided: bool


class Closer:
    """All requests of a table share it."""

    def __init__(self, finder: Scopes) -> None:
        self.finder = finder
        self._table = finder.table
        self.passages = finder.table.new_cache(partial(parses.passage, finder), 2**16)
        self._adding_tokens = self._table.new_cache(self._find_adding_tokens, _MAX_CACHED)
        self._is_held = self._table.new_cache(self._find_is_held)

    def start(self, state: StateId, index: int, has_begun_separator: bool) -> ClosingState:
        scope = self.finder.nestings[state].scopes[index]
        return ClosingState(state, scope, has_begun_separator and not self._is_held[state, scope])

    def narrow(self, closing: list[ClosingState], permitted: Bitmask | None, row: Row) -> Narrowing:
        while closing:
            for adding in map(self._adding_tokens.__getitem__, closing):
                if len(adding.words):
                    narrower = row.read().copy()
                    adding.forbid(narrower)
                    row.narrow_to(narrower, permitted)
            draft = yield
            closing = [onward for each in closing if (onward := self._follow(each, draft)[0])]

    def _follow(self, start: ClosingState, token: int) -> tuple[ClosingState | None, bool]:
        """Return where the token leads unless it closes the scope, and whether it adds an entry."""
        nestings = self.finder.nestings
        state, scope, is_undecided = start
        adds = False
        for byte in self._table.vocabulary.pieces[token]:
            nesting = nestings[state]
            is_undecided |= (nesting.scopes.index(scope), byte) in nesting.separators
            state = self._table.step(state, byte)
            if state == DEAD or scope not in nestings[state].scopes:
                return None, adds
            if is_undecided and self._is_held[state, scope]:
                adds = True
                is_undecided = False
        return ClosingState(state, scope, is_undecided), adds

    def _find_adding_tokens(self, start: ClosingState) -> TokenSet:
        """Return the tokens after which the scope must have one more item or member."""
        vocabulary = self._table.vocabulary
        bitmask = np.zeros(vocabulary.words, np.int32)
        self._table.write_mask(start.state, UNLIMITED, bitmask)
        if not start.is_undecided:
            bitmask &= vocabulary.index(_separating_tokens)
        return TokenSet.of([t for t in allowed_tokens(bitmask) if self._follow(start, t)[1]])

    def _find_is_held(self, state_and_scope: tuple[StateId, SetId]) -> bool:
        """Return whether every way on lies within the scope. A thread may have other callers."""
        state, scope = state_and_scope
        pending = [thread.callers for thread in self._table.readers_of(state)]
        seen = {scope}
        while pending:
            callers = pending.pop()
            if callers < scope:  # a set is younger than all that it returns to
                return False
            if callers not in seen:
                seen.add(callers)
                pending += (thread.callers for thread in self._table.threads_of(callers))
        return True


def _separating_tokens(vocabulary: Vocabulary) -> Bitmask:
    """Return the tokens in which a separator may begin."""
    bitmask = np.zeros(vocabulary.words, np.int32)
    punctuated = compress(count(), vocabulary.index(TokenTrie).has_punctuation)
    separating = [token for token in punctuated if _MAY_SEPARATE.search(vocabulary.pieces[token])]
    TokenSet.of(separating).allow(bitmask)
    return bitmask
