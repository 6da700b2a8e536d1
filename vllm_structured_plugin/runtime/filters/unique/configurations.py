"""A *place*: a state, with what one request has written in the scopes that the state is in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.program.entries import Lexeme
from vllm_structured_plugin.runtime.scopes.seen import NOTHING_SEEN, Entry, Seen
from vllm_structured_plugin.runtime.scopes.views import View, Views, realigned
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP, FINISHED
from vllm_structured_plugin.runtime.table.table import Table

# Plain tuples, since some are made for each token. None of them ever changes.
# A scope: its earlier entries, and where in the place's text its open entry starts.
Scope: TypeAlias = tuple[Seen, int]
# The state; the output since the outermost open entry began; and the scopes of the state's view.
Place: TypeAlias = tuple[StateId, bytes, tuple[Scope, ...]]

_NEW_SCOPE: Scope = (NOTHING_SEEN, 0)
_SPELLINGS = [*(bytes([byte]) for byte in range(AS_MARKUP)), b""]  # by symbol


class Risk(NamedTuple):
    """An open entry that may yet equal an earlier one."""

    scope: int
    notation: int
    seen: Seen
    lexeme: Lexeme  # its last


class Follower:
    """Takes places along the output. None stands for a text that the constraint forbids."""

    def __init__(self, table: Table) -> None:
        self.views = Views(table)
        self._table = table
        self._has_punctuation = token_trie.of(table.vocabulary).has_punctuation
        # An entry is read when it may end, and again when it does.
        self._latest_read = (-1, b"")
        self._latest_entry = Entry(b"", [], frozenset())

    def start(self, state: StateId) -> Place:
        """For a state at which no entry has been written."""
        return state, b"", (_NEW_SCOPE,) * len(self.views[state].scopes)

    def after_token(self, place: Place, token: int) -> Place | None:
        table = self._table
        state, text, scopes = place
        target = table.advance(state, token)
        if target == DEAD:
            return None
        piece = table.vocabulary.pieces[token]
        view = self.views[state]
        if view.is_quiet and not self._has_punctuation[token] and self.views[target] is view:
            return target, text + piece if view.open else text, scopes
        if table.status(target) == FINISHED:
            return target, b"", ()
        is_special = token in table.vocabulary.special
        onward: Place | None = place
        for byte in piece:
            if is_special:
                onward = onward and self.after_symbol(onward, AS_MARKUP)
            onward = onward and self.after_symbol(onward, byte)
        return onward

    def after_symbol(self, place: Place, symbol: int) -> Place | None:
        step = self._table.step
        state, text, scopes = place
        target = step(state, symbol)
        if target == DEAD:
            return None
        view = self.views[state]
        onward = self.views[target]
        for index, notation, leaving in view.ending:
            if step(leaving, symbol) != DEAD:
                seen, start = scopes[index]
                ended = seen.adding(self._entry(notation, text[start:])), 0
                scopes = (*scopes[:index], ended, *scopes[index + 1 :])
        if onward.scopes != view.scopes:
            scopes = realigned(scopes, view, onward, lambda: _NEW_SCOPE)
        text = text + _SPELLINGS[symbol] if len(onward.open) > len(onward.starting) else b""
        for index in onward.starting:
            seen, start = scopes[index]
            if start != len(text):
                scopes = (*scopes[:index], (seen, len(text)), *scopes[index + 1 :])
        if onward.ending:
            return self._without_repeats((target, text, scopes), onward)
        return target, text, scopes

    def risks(self, place: Place) -> Iterator[Risk]:
        state, text, scopes = place
        for index, notation in self.views[state].open:
            seen, start = scopes[index]
            if lexeme := seen.risk(notation, text[start:]):
                yield Risk(index, notation, seen, lexeme)

    def _without_repeats(self, place: Place, view: View) -> Place | None:
        state, text, scopes = place
        repeating = set()
        for index, notation, _ in view.ending:
            seen, start = scopes[index]
            if seen.max_lexemes and seen.holds(self._entry(notation, text[start:]).value):
                repeating.add(view.scopes[index])
        if not repeating:
            return place
        state = self.views.without_ending(state, repeating)
        if state == DEAD:
            return None
        return state, text, realigned(scopes, view, self.views[state], lambda: _NEW_SCOPE)

    def _entry(self, notation: int, text: bytes) -> Entry:
        if self._latest_read != (notation, text):
            self._latest_entry = Entry.of(notation, text)
            self._latest_read = (notation, text)
        return self._latest_entry


def settled(scopes: tuple[Scope, ...]) -> tuple[Scope, ...]:
    """For the place that the output has really come to."""
    for seen, _ in scopes:
        if seen.recent:
            return tuple((seen.settled() if seen.recent else seen, start) for seen, start in scopes)
    return scopes
