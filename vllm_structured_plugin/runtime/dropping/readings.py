"""A *reading* of an output: a state, what its scopes hold, and the cuts so far.

Mostly there is one. But one branch of a union may be a set and another a list, and then a repeat
splits the reading in two: with a cut for the set's threads, and without for the others. The rest of
the output shows which holds.

All positions are offsets into the output's bytes. A reading never changes, so a token can be read
again after the table has been cleared.
"""

from __future__ import annotations

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.dropping.outlines import Outline, Outlines
from vllm_structured_plugin.runtime.scopes.seen import NOTHING_SEEN, Entry
from vllm_structured_plugin.runtime.scopes.views import realigned
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP
from vllm_structured_plugin.runtime.table.token_trie import BLANKS

MAX_REPEATS = 8  # in a row; then the scope has to close
# No program should lead to this. If one does, only its request ends.
LOST_TRACK = 'The repeats in the output could not be dropped. Try schema_reading "literal".'


class Cut(NamedTuple):
    start: int
    end: int


class Values:
    """Those of a scope's entries. To add an entry a second time changes nothing."""

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}  # of the first entry with each value
        self._seen = NOTHING_SEEN  # brought up to date only when it is asked
        self._unseen: list[tuple[int, bytes]] = []

    def add(self, notation: int, text: bytes, start: int) -> bool:
        """Whether it is the first with its value."""
        value = entries.value_of(entries.whole_lexemes(notation, text))
        if value not in self._starts:
            self._starts[value] = start
            self._unseen.append((notation, text))
        return self._starts[value] >= start

    def may_hold(self, notation: int, text: bytes) -> bool:
        """Whether an entry that begins so may yet equal one of them."""
        for unseen in self._unseen:
            self._seen = self._seen.adding(Entry.of(*unseen)).settled()
        self._unseen.clear()
        return self._seen.risk(notation, text) is not None


class Scope(NamedTuple):
    values: Values
    kept: int = 0  # entries
    repeats: int = 0  # in a row. Once it is MAX_REPEATS, it stays.
    separator: int = -1  # where the latest began, if a cut may yet begin there
    entry: int = 0  # where the latest began
    is_cutting: bool = False  # whether that is a repeat, whose cut ends at the next separator


class Reading(NamedTuple):
    state: StateId
    scopes: tuple[Scope, ...] = ()  # those of the state's view
    cuts: tuple[Cut, ...] = ()


def after_symbol(
    outlines: Outlines, text: bytearray, reading: Reading, offset: int, symbol: int
) -> list[Reading]:
    """`symbol` is the byte at that offset, or the AS_MARKUP before it."""
    step = outlines.table.step
    state, scopes, cuts = reading
    target = step(state, symbol)
    if target == DEAD:
        return []
    outline = outlines[state]
    view = outline.view
    repeating = []
    for index, notation, leaving in view.ending:
        if step(leaving, symbol) == DEAD:
            continue
        scope = scopes[index]
        is_new = scope.values.add(notation, shown(text, scope.entry, offset, cuts), scope.entry)
        if is_new and scope.kept < outlines.max_entries(view.scopes[index]):
            repeats = scope.repeats if scope.repeats >= MAX_REPEATS else 0
            scopes = _with(scopes, index, Scope(scope.values, scope.kept + 1, repeats))
        else:
            repeating.append(index)
    if not repeating:
        return [_moved(outlines, text, outline, Reading(target, scopes, cuts), offset, symbol)]

    ids = {view.scopes[index] for index in repeating}
    uncut = step(outlines.views.without_ending(state, ids), symbol)
    cutting = scopes
    for index in repeating:
        # The threads of an exact entry have no way on.
        if outlines.loose_ends(state, {view.scopes[index]}) != DEAD:
            scope = scopes[index]._replace(repeats=scopes[index].repeats + 1, is_cutting=True)
            cutting = _with(cutting, index, scope)
    cut = step(outlines.loose_ends(state, ids), symbol)
    return [
        _moved(outlines, text, outline, onward, offset, symbol)
        for onward in (Reading(uncut, scopes, cuts), Reading(cut, cutting, cuts))
        if onward.state != DEAD
    ]


def ended(text: bytearray, reading: Reading, offset: int) -> tuple[Cut, ...]:
    """The cuts, if the output ends at that offset."""
    cuts = reading.cuts
    for scope in reversed(reading.scopes):
        cuts = _closed(text, scope, cuts, offset)
    return cuts


def shown(text: bytearray, start: int, end: int, cuts: tuple[Cut, ...]) -> bytes:
    """That span of the output, less the cuts."""
    if not cuts or cuts[-1].end <= start:
        return bytes(text[start:end])
    parts = []
    for index in range(bisect_right(cuts, start, key=attrgetter("end")), len(cuts)):
        if cuts[index].start >= end:
            break
        parts.append(text[start : cuts[index].start])
        start = cuts[index].end
    return b"".join([*parts, text[start:end]])


def before_blanks(text: bytearray, offset: int) -> int:
    """A cut takes the white space before it and leaves that after it, and so keeps the layout."""
    while offset and text[offset - 1] in BLANKS:
        offset -= 1
    return offset


def _moved(
    outlines: Outlines, text: bytearray, source: Outline, moved: Reading, offset: int, symbol: int
) -> Reading:
    """`moved` has the state after the symbol, and still the scopes of the state before it."""
    target, scopes, cuts = moved
    for index, byte in source.separators:
        if byte == symbol:
            values, kept, repeats, *_ = scope = scopes[index]
            cuts = _closed(text, scope, cuts, offset)
            scopes = _with(scopes, index, Scope(values, kept, repeats, before_blanks(text, offset)))
    onward = outlines[target].view
    if onward.scopes != source.view.scopes:
        for scope_id, scope in reversed(list(zip(source.view.scopes, scopes, strict=True))):
            if scope_id not in onward.scopes:
                cuts = _closed(text, scope, cuts, offset)
        scopes = realigned(scopes, source.view, onward, lambda: Scope(Values()))
    for index in onward.starting:
        values, kept, repeats, separator, _, is_cutting = scopes[index]
        entry = offset + (symbol != AS_MARKUP)
        scopes = _with(scopes, index, Scope(values, kept, repeats, separator, entry, is_cutting))
    return Reading(target, scopes, cuts)


def _closed(text: bytearray, scope: Scope, cuts: tuple[Cut, ...], offset: int) -> tuple[Cut, ...]:
    """The scope's latest item or member ends at that offset. Its cut takes in those within it."""
    if not scope.is_cutting:
        return cuts
    if scope.separator < 0:
        raise MatchError(LOST_TRACK)
    earlier = len(cuts)
    while earlier and cuts[earlier - 1].start >= scope.separator:
        earlier -= 1
    return (*cuts[:earlier], Cut(scope.separator, before_blanks(text, offset)))


def _with(scopes: tuple[Scope, ...], index: int, scope: Scope) -> tuple[Scope, ...]:
    return (*scopes[:index], scope, *scopes[index + 1 :])
