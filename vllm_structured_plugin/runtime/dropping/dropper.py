"""Follows one request's output, and says what of it the client must not see."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.runtime.batch.mirror import RequestRows
from vllm_structured_plugin.runtime.dropping import readings
from vllm_structured_plugin.runtime.dropping.closing import Closer, Spot
from vllm_structured_plugin.runtime.dropping.outlines import Outlines
from vllm_structured_plugin.runtime.dropping.readings import MAX_REPEATS, Cut, Reading, Scope
from vllm_structured_plugin.runtime.matcher import PADDING
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import (
    AS_MARKUP,
    FINISHED,
    INCOMPLETE,
    TooComplexError,
)
from vllm_structured_plugin.runtime.table.saving import SavedState
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

_MAX_READINGS = 64
_SHORT_ENTRY = 16  # bytes. A shorter one is held back until it ends, which is cheaper to know.
_MAX_CHARACTER_LENGTH = 4


class Position(NamedTuple):
    """In the text of an output: so many characters after the text of so many tokens."""

    tokens: int
    characters: int


class Drops(NamedTuple):
    """The same repeats twice: for a reader of the text, and for one of the tokens."""

    cuts: Sequence[tuple[Position, Position]] = ()
    # The index of each token that a cut touches, and the tokens that spell what is left of it.
    edits: Sequence[tuple[int, list[int]]] = ()


class Dropper:
    """Only the table's thread may use it. It follows only tokens that will not be rolled back."""

    def __init__(self, matcher: TableMatcher, permitted: Bitmask | None = None) -> None:
        """`permitted` has the tokens that the sampler allows, if it bans any."""
        self._permitted = permitted
        self.is_closing = False  # whether the rows need `narrow`
        self._matcher = matcher
        self._table = matcher.table
        self._has_punctuation = token_trie.of(matcher.vocabulary).has_punctuation
        self._text = bytearray()
        self._token_starts = [0]  # in `_text`, and after the last token
        self._readings: list[Reading] = []  # the one with the fewest cuts first
        self._saved: list[SavedState] = []  # their states, from a clear until the next use
        self._split_at = 0  # where the readings begin to differ, while there are several
        self._cuts_taken = 0

    def follow(self) -> None:
        """Read the matcher's new tokens. If that is too much work, the matcher fails."""
        self._matcher.ask(self._catch_up, if_failed=None)

    def certain_tokens(self) -> int:
        """How many tokens lie before any text that may yet be cut."""
        return bisect_right(self._token_starts, self._certain_bytes()) - 1

    def take_drops(self, earlier_tokens: int, *, is_over: bool) -> Drops | None:
        """Those that have become certain, in an output that has so many before the matcher's."""
        cuts: tuple[Cut, ...] = self._readings[0].cuts
        if is_over:
            cuts = self._matcher.ask(self._final_cuts, if_failed=cuts)
        elif len(cuts) > self._cuts_taken:
            cuts = cuts[: bisect_right(cuts, self._certain_bytes(), key=attrgetter("end"))]
        new = cuts[self._cuts_taken :]
        if not new:
            return None
        self._cuts_taken = len(cuts)
        position = partial(self._position, earlier_tokens)
        return Drops(
            [(position(start), position(end)) for start, end in new],
            [
                (earlier_tokens + index, kept)
                for cut in new
                for index, kept in self._edits(cut, cuts)
            ],
        )

    def narrow(self, rows: RequestRows) -> None:
        """Leave in the rows only the tokens that add nothing to a scope that has to close."""

        def narrow_rows(state: StateId) -> None:
            self._catch_up(state)
            closer = self._table.companion(Closer)
            spots = self._spots(closer)
            reached = 0
            for position, draft in rows.walk():
                reached += 1
                for spot in spots:
                    self._take_out(rows, position, closer.ban(spot))
                if draft != PADDING and rows.allows(position, draft):
                    onward = (closer.follow(spot, draft)[0] for spot in spots)
                    spots = [spot for spot in onward if spot]
            rows.allow_all_from(reached)

        self._matcher.ask(narrow_rows, if_failed=None)

    def save(self) -> None:
        """The table calls this before it is cleared."""
        self._saved = [self._table.save(reading.state) for reading in self._readings]

    def _catch_up(self, _: StateId) -> None:
        table = self._table
        matcher = self._matcher
        if self._saved or not self._readings:
            self._enter()
        outlines = table.companion(Outlines)
        pieces = matcher.vocabulary.pieces
        text = self._text
        for token in matcher.tokens[len(self._token_starts) - 1 :]:
            del text[self._token_starts[-1] :]  # in case the table filled up within this token
            text += pieces[token]
            self._read(outlines, token)
            self._token_starts.append(len(text))
        self.is_closing = bool(self._closing_scopes(outlines))

    def _enter(self) -> None:
        table = self._table
        if self._saved:
            states = map(table.restore, self._saved)
            pairs = zip(self._readings, states, strict=True)
            self._readings = [reading._replace(state=state) for reading, state in pairs]
        else:
            state = table.start(self._matcher.program, self._matcher.stop_tokens)
            scopes = table.companion(Outlines)[state].view.scopes
            self._readings = [Reading(state, tuple(Scope(readings.Values()) for _ in scopes))]
        self._saved = []
        table.holders.add(self)

    def _read(self, outlines: Outlines, token: int) -> None:
        table = self._table
        start = self._token_starts[-1]
        current = self._readings
        if token in self._matcher.stop_tokens:
            for reading in current:
                target = table.advance(reading.state, token)
                if target != DEAD and table.status(target) == FINISHED:
                    self._readings = [
                        Reading(target, (), readings.ended(self._text, reading, start))
                    ]
                    return
        if len(current) == 1 and not self._has_punctuation[token]:
            state, scopes, cuts = current[0]
            target = table.advance(state, token)
            view, _, is_quiet = outlines[state]
            if is_quiet and view.is_quiet and outlines[target].view is view:
                self._readings = [Reading(target, scopes, cuts)]
                return

        is_special = token in table.vocabulary.special
        for offset, byte in enumerate(self._text[start:], start):
            if is_special:
                current = self._after_symbol(outlines, current, offset, AS_MARKUP)
            current = self._after_symbol(outlines, current, offset, byte)
        self._readings = current

    def _after_symbol(
        self, outlines: Outlines, current: list[Reading], offset: int, symbol: int
    ) -> list[Reading]:
        if len(current) == 1:
            onward = readings.after_symbol(outlines, self._text, current[0], offset, symbol)
            if len(onward) > 1:
                starts = (scope.separator for scope in current[0].scopes if scope.separator >= 0)
                self._split_at = min(starts, default=offset)
        else:
            by_state: dict[StateId, Reading] = {}
            for reading in current:
                for found in readings.after_symbol(outlines, self._text, reading, offset, symbol):
                    by_state.setdefault(found.state, found)
            onward = list(by_state.values())
        if len(onward) > _MAX_READINGS:
            raise TooComplexError
        if not onward:
            raise MatchError(readings.LOST_TRACK)
        return onward

    def _final_cuts(self, state: StateId) -> tuple[Cut, ...]:
        self._catch_up(state)
        complete = (one for one in self._readings if self._table.status(one.state) != INCOMPLETE)
        return readings.ended(self._text, next(complete, self._readings[0]), len(self._text))

    def _certain_bytes(self) -> int:
        """Call it right after `follow`, while the states are in the table."""
        text = self._text
        if len(self._readings) > 1:
            return self._split_at
        state, scopes, cuts = self._readings[0]
        if not scopes:
            return len(text)
        outlines = self._table.companion(Outlines)
        view = outlines[state].view
        notations = dict(view.open)
        certain = readings.before_blanks(text, len(text))
        for index in reversed(range(len(scopes))):  # an outer entry is judged by its certain text
            values, kept, _, separator, entry, is_cutting = scopes[index]
            if separator < 0:
                continue
            if is_cutting or entry <= separator or kept >= outlines.max_entries(view.scopes[index]):
                certain = separator
            elif index in notations:  # else it has turned out to be a named member
                is_short = certain - entry < _SHORT_ENTRY
                so_far = b"" if is_short else readings.shown(text, entry, certain, cuts)
                if is_short or values.may_hold(notations[index], so_far):
                    certain = separator
        return certain

    def _position(self, earlier_tokens: int, offset: int) -> Position:
        """A detokenizer gives no text for a token that ends within a character, until it ends."""
        starts = self._token_starts
        tokens = bisect_right(starts, offset) - 1
        while tokens and self._ends_within_character(starts[tokens]):
            tokens -= 1
        within = self._text[starts[tokens] : offset].decode(errors="replace")
        return Position(earlier_tokens + tokens, len(within))

    def _edits(self, cut: Cut, cuts: tuple[Cut, ...]) -> Iterator[tuple[int, list[int]]]:
        starts = self._token_starts
        spell = token_trie.of(self._table.vocabulary).spell
        for index in range(bisect_right(starts, cut.start) - 1, bisect_left(starts, cut.end)):
            yield index, spell(readings.shown(self._text, starts[index], starts[index + 1], cuts))

    def _ends_within_character(self, offset: int) -> bool:
        tail = self._text[max(offset - _MAX_CHARACTER_LENGTH, 0) : offset]
        return tail.decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}")

    def _closing_scopes(self, outlines: Outlines) -> list[int]:
        """None while there are several readings, since the scope may be a list after all."""
        state, scopes, _ = self._readings[0]
        if not scopes or len(self._readings) > 1:
            return []
        ids = outlines[state].view.scopes
        return [
            index
            for index, scope in enumerate(scopes)
            if scope.repeats >= MAX_REPEATS or scope.kept >= outlines.max_entries(ids[index])
        ]

    def _spots(self, closer: Closer) -> list[Spot]:
        outlines = self._table.companion(Outlines)
        state, scopes, _ = self._readings[0]
        spots = []
        for index in self._closing_scopes(outlines):
            scope = outlines[state].view.scopes[index]
            has_begun_separator = scopes[index].entry <= scopes[index].separator
            is_undecided = has_begun_separator and not closer.is_held_in(state, scope)
            spots.append(Spot(state, scope, is_undecided))
        return spots

    def _take_out(self, rows: RequestRows, position: int, ban: token_trie.Ban) -> None:
        """Unless a budget or the sampler's bans leave nothing else."""
        row = rows.read(position).copy()
        ban.apply(row)
        left = row if self._permitted is None else row & self._permitted
        if len(ban.words) and left.any():
            rows.overwrite(position)[:] = row
