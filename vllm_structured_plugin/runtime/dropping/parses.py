"""A parse of an output is a state, what its scopes hold, and the cuts so far.

Mostly there is one. But one branch of a union may be a set and another a list, and then a repeat
splits the parse in two: with a cut for the set's threads, and without for the others. The rest of
the output shows which holds.

All positions are offsets into the output's bytes. A parse never changes, so a token can be read
again after the table has been cleared.
"""

from __future__ import annotations

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.scopes import Nesting, Scopes, realigned
from vllm_structured_plugin.runtime.seen import NOTHING_SEEN, Entry
from vllm_structured_plugin.runtime.table import AS_MARKUP, DEAD, StateId
from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES

MAX_REPEATS = 8  # in a row; then the scope has to close
# No program should lead to this. If one does, only its request ends.
LOST_TRACK = 'The repeats in the output could not be dropped. Try schema_reading "literal".'


class Cut(NamedTuple):
    start: int
    end: int


class Values:
    """The values of a scope's entries. To add an entry a second time changes nothing."""

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}  # of the first entry with each value
        self._seen = NOTHING_SEEN  # brought up to date only when it is asked
        self._unseen: list[tuple[int, bytes]] = []

    def add(self, notation: int, text: bytes, start: int) -> bool:
        """Return whether the entry is the first with its value."""
        value = entries.value_of(entries.whole_lexemes(notation, text))
        if value not in self._starts:
            self._starts[value] = start
            self._unseen.append((notation, text))
        return self._starts[value] >= start

    def may_hold(self, notation: int, text: bytes) -> bool:
        """Return whether an entry that begins so may yet equal one of them."""
        for unseen in self._unseen:
            self._seen = self._seen.adding(Entry.of(*unseen)).settled()
        self._unseen.clear()
        return self._seen.collision(notation, text) is not None


class Scope(NamedTuple):
    values: Values
    kept: int = 0  # entries
    repeats: int = 0  # in a row. Once it is MAX_REPEATS, it stays.
    separator: int = -1  # where the latest began, if a cut may yet begin there
    entry: int = 0  # where the latest began
    is_cutting: bool = False  # whether that is a repeat, whose cut ends at the next separator


class Parse(NamedTuple):
    state: StateId
    scopes: tuple[Scope, ...] = ()  # those of the state's nesting
    cuts: tuple[Cut, ...] = ()


# For each byte of a token that may change a scope: its index, and the states before and after it.
Events: TypeAlias = tuple[tuple[int, StateId, StateId], ...]


class Passage(NamedTuple):
    """How a state reads an ordinary token, as long as no entry in it is a repeat."""

    target: StateId
    events: Events


def passage(finder: Scopes, state_and_token: tuple[StateId, int]) -> Passage:
    state, token = state_and_token
    step = finder.table.step
    state = finder.table.before_token(state, token)
    events = []
    for offset, byte in enumerate(finder.table.vocabulary.pieces[token]):
        target = step(state, byte)
        if target == DEAD:
            return Passage(DEAD, ())
        nesting = finder.nestings[state]
        onward = finder.nestings[target]
        if (
            onward.starting
            or onward.scopes != nesting.scopes
            or any(byte == separator for _, separator in nesting.separators)
            or any(step(leaving, byte) != DEAD for _, _, leaving in nesting.ending)
        ):
            events.append((offset, state, target))
        state = target
    return Passage(state, tuple(events))


def after_events(
    finder: Scopes,
    text: bytearray,
    scopes: tuple[Scope, ...],
    cuts: tuple[Cut, ...],
    events: Events,
    token_start: int,
) -> tuple[tuple[Scope, ...], tuple[Cut, ...]] | None:
    """Return the scopes and the cuts after a passage, or None if a repeat leads off it."""
    for index, before, after in events:
        offset = token_start + index
        onward = after_symbol(finder, text, Parse(before, scopes, cuts), offset, text[offset])
        if len(onward) != 1 or onward[0].state != after:
            return None
        _, scopes, cuts = onward[0]
    return scopes, cuts


def after_symbol(
    finder: Scopes, text: bytearray, parse: Parse, offset: int, symbol: int
) -> list[Parse]:
    """Return the parses after the byte at that offset, or after the AS_MARKUP before it."""
    step = finder.table.step
    state, scopes, cuts = parse
    target = step(state, symbol)
    if target == DEAD:
        return []
    nesting = finder.nestings[state]
    repeating = []
    for index, notation, leaving in nesting.ending:
        if step(leaving, symbol) == DEAD:
            continue
        scope = scopes[index]
        is_new = scope.values.add(notation, shown(text, scope.entry, offset, cuts), scope.entry)
        if is_new and scope.kept < finder.max_entries[nesting.scopes[index]]:
            repeats = scope.repeats if scope.repeats >= MAX_REPEATS else 0
            scopes = _with(scopes, index, Scope(scope.values, scope.kept + 1, repeats))
        else:
            repeating.append(index)
    if not repeating:
        return [_moved(finder, text, nesting, Parse(target, scopes, cuts), offset, symbol)]

    ids = {nesting.scopes[index] for index in repeating}
    uncut = step(finder.without_ending(state, ids), symbol)
    cutting = scopes
    for index in repeating:
        # The threads of an exact entry have no way on.
        if finder.only_loose_ending(state, {nesting.scopes[index]}) != DEAD:
            scope = scopes[index]._replace(repeats=scopes[index].repeats + 1, is_cutting=True)
            cutting = _with(cutting, index, scope)
    cut = step(finder.only_loose_ending(state, ids), symbol)
    return [
        _moved(finder, text, nesting, onward, offset, symbol)
        for onward in (Parse(uncut, scopes, cuts), Parse(cut, cutting, cuts))
        if onward.state != DEAD
    ]


def ended(text: bytearray, parse: Parse, offset: int) -> tuple[Cut, ...]:
    """Return the cuts, if the output ends at that offset."""
    cuts = parse.cuts
    for scope in reversed(parse.scopes):
        cuts = _closed(text, scope, cuts, offset)
    return cuts


def shown(text: bytearray, start: int, end: int, cuts: tuple[Cut, ...]) -> bytes:
    """Return that span of the output without the cuts."""
    if not cuts or cuts[-1].end <= start:
        return bytes(text[start:end])
    parts = []
    for index in range(bisect_right(cuts, start, key=attrgetter("end")), len(cuts)):
        if cuts[index].start >= end:
            break
        parts.append(text[start : cuts[index].start])
        start = cuts[index].end
    return b"".join([*parts, text[start:end]])


def before_whitespace(text: bytearray, offset: int) -> int:
    """A cut takes the white space before it and leaves that after it, and so keeps the layout."""
    while offset and text[offset - 1] in WHITESPACE_BYTES:
        offset -= 1
    return offset


def _moved(
    finder: Scopes, text: bytearray, source: Nesting, moved: Parse, offset: int, symbol: int
) -> Parse:
    """`moved` has the state after the symbol, and still the scopes of the state before it."""
    target, scopes, cuts = moved
    for index, byte in source.separators:
        if byte == symbol:
            values, kept, repeats, *_ = scope = scopes[index]
            cuts = _closed(text, scope, cuts, offset)
            scopes = _with(
                scopes, index, Scope(values, kept, repeats, before_whitespace(text, offset))
            )
    onward = finder.nestings[target]
    if onward.scopes != source.scopes:
        for scope_id, scope in reversed(list(zip(source.scopes, scopes, strict=True))):
            if scope_id not in onward.scopes:
                cuts = _closed(text, scope, cuts, offset)
        scopes = realigned(scopes, source, onward, lambda: Scope(Values()))
    for index in onward.starting:
        values, kept, repeats, separator, _, is_cutting = scopes[index]
        entry = offset + (symbol != AS_MARKUP)
        scopes = _with(scopes, index, Scope(values, kept, repeats, separator, entry, is_cutting))
    return Parse(target, scopes, cuts)


def _closed(text: bytearray, scope: Scope, cuts: tuple[Cut, ...], offset: int) -> tuple[Cut, ...]:
    """End the scope's latest item or member. If it is cut, that takes in the cuts within it."""
    if not scope.is_cutting:
        return cuts
    if scope.separator < 0:
        raise MatchError(LOST_TRACK)
    earlier = len(cuts)
    while earlier and cuts[earlier - 1].start >= scope.separator:
        earlier -= 1
    return (*cuts[:earlier], Cut(scope.separator, before_whitespace(text, offset)))


def _with(scopes: tuple[Scope, ...], index: int, scope: Scope) -> tuple[Scope, ...]:
    return (*scopes[:index], scope, *scopes[index + 1 :])
