"""A configuration is a state, with what one request has written in the state's scopes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program.entries import Lexeme
from vllm_structured_plugin.runtime.scopes import Nesting, Scopes, realigned
from vllm_structured_plugin.runtime.seen import NOTHING_SEEN, Entry, Seen
from vllm_structured_plugin.runtime.table import AS_MARKUP, DEAD, StateId, Table

# These are plain tuples, since some are made for each token. None of them ever changes.
# A scope is its earlier entries, and where in the text its open entry starts.
Scope: TypeAlias = tuple[Seen, int]
# A configuration is the state, the text since the outermost open entry began, and the scopes.
Configuration: TypeAlias = tuple[StateId, bytes, tuple[Scope, ...]]

_NEW_SCOPE: Scope = (NOTHING_SEEN, 0)
_SPELLINGS = [*(bytes([byte]) for byte in range(AS_MARKUP)), b""]  # by symbol


class Collision(NamedTuple):
    """An open entry that may yet equal an earlier one."""

    scope: int
    notation: int
    seen: Seen
    lexeme: Lexeme  # its last


class Transitions:
    """Advances configurations. None stands for a text that the constraint forbids."""

    def __init__(self, table: Table) -> None:
        self._scopes = Scopes(table, with_loose=False)
        self.nestings = self._scopes.nestings
        self._table = table
        self._has_punctuation = table.trie.has_punctuation
        # An entry is read when it may end, and again when it does.
        self._latest_read = (-1, b"")
        self._latest_entry = Entry(b"", [], frozenset())

    def start(self, state: StateId) -> Configuration:
        """Return the configuration of a state at which no entry has been written."""
        return state, b"", (_NEW_SCOPE,) * len(self.nestings[state].scopes)

    def after_token(self, config: Configuration, token: int) -> Configuration | None:
        table = self._table
        state, text, scopes = config
        target = table.advance(state, token)
        if target == DEAD:
            return None
        piece = table.vocabulary.pieces[token]
        nesting = self.nestings[state]
        meets_no_bound = nesting.is_quiet and not self._has_punctuation[token]
        if meets_no_bound and self.nestings[target] is nesting:
            return target, text + piece if nesting.open else text, scopes
        if table.is_finished(target):
            return target, b"", ()
        is_special = token in table.vocabulary.special
        onward: Configuration | None = table.before_token(state, token), text, scopes
        for byte in piece:
            if is_special:
                onward = onward and self.after_symbol(onward, AS_MARKUP)
            onward = onward and self.after_symbol(onward, byte)
        return onward

    def after_skipping(
        self, config: Configuration, tokens: NDArray[np.int64]
    ) -> tuple[int, Configuration]:
        """Pass the first of these valid tokens, as far as no entry ends. Return how many too.

        The configuration must have no text. `table/kernels/skipping.py` does the work.
        """
        state, _, scopes = config
        pairs = zip(self.nestings[state].scopes, scopes, strict=True)
        held = {scope: seen for scope, (seen, _) in pairs if seen is not NOTHING_SEEN}
        still_open = np.array(list(held), np.int64)
        count, target, length = self._table.skip(state, tokens, still_open)
        if not count:
            return 0, config
        text = b""
        last = count
        while len(text) < length:
            last -= 1
            text = self._table.vocabulary.pieces[tokens[last]] + text
        kept = still_open.tolist()
        scopes = tuple(
            (held[scope], 0) if scope in kept else _NEW_SCOPE
            for scope in self.nestings[target].scopes
        )
        return count, (target, text[len(text) - length :], scopes)

    def after_symbol(self, config: Configuration, symbol: int) -> Configuration | None:
        step = self._table.step
        state, text, scopes = config
        target = step(state, symbol)
        if target == DEAD:
            return None
        nesting = self.nestings[state]
        onward = self.nestings[target]
        for index, notation, leaving in nesting.ending:
            if step(leaving, symbol) != DEAD:
                seen, start = scopes[index]
                ended = seen.adding(self._entry(notation, text[start:])), 0
                scopes = (*scopes[:index], ended, *scopes[index + 1 :])
        if onward.scopes != nesting.scopes:
            scopes = realigned(scopes, nesting, onward, lambda: _NEW_SCOPE)
        text = text + _SPELLINGS[symbol] if len(onward.open) > len(onward.starting) else b""
        for index in onward.starting:
            seen, start = scopes[index]
            if start != len(text):
                scopes = (*scopes[:index], (seen, len(text)), *scopes[index + 1 :])
        if onward.ending:
            return self._without_repeats((target, text, scopes), onward)
        return target, text, scopes

    def collisions(self, config: Configuration) -> Iterator[Collision]:
        state, text, scopes = config
        for index, notation in self.nestings[state].open:
            seen, start = scopes[index]
            if lexeme := seen.collision(notation, text[start:]):
                yield Collision(index, notation, seen, lexeme)

    def _without_repeats(self, config: Configuration, nesting: Nesting) -> Configuration | None:
        state, text, scopes = config
        repeating = set()
        for index, notation, _ in nesting.ending:
            seen, start = scopes[index]
            if seen.max_lexemes and seen.holds(self._entry(notation, text[start:]).value):
                repeating.add(nesting.scopes[index])
        if not repeating:
            return config
        state = self._scopes.without_ending(state, repeating)
        if state == DEAD:
            return None
        return state, text, realigned(scopes, nesting, self.nestings[state], lambda: _NEW_SCOPE)

    def _entry(self, notation: int, text: bytes) -> Entry:
        if self._latest_read != (notation, text):
            self._latest_entry = Entry.of(notation, text)
            self._latest_read = (notation, text)
        return self._latest_entry


def settled(scopes: tuple[Scope, ...]) -> tuple[Scope, ...]:
    """Store the recent entries. Call it only for where the output has really come to."""
    for seen, _ in scopes:
        if seen.recent:
            return tuple((seen.settled() if seen.recent else seen, start) for seen, start in scopes)
    return scopes
