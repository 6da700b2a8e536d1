"""Follows one request's output, and says what of it the client must not see."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.runtime.dropping import parses
from vllm_structured_plugin.runtime.dropping.closing import Closer
from vllm_structured_plugin.runtime.dropping.parses import MAX_REPEATS, Cut, Parse, Scope
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.table import (
    AS_MARKUP,
    DEAD,
    SavedState,
    StateId,
    TooComplexError,
)
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

_MAX_PARSES = 64
_SHORT_ENTRY = 16  # bytes. A shorter one is held back until it ends, which is cheaper to know.
_MAX_CHARACTER_LENGTH = 4


class Position(NamedTuple):
    """A point in an output's text lies so many characters after the text of so many tokens."""

    tokens: int
    characters: int


class Drops(NamedTuple):
    """Describes the same repeats twice: for a reader of the text, and for one of the tokens."""

    cuts: Sequence[tuple[Position, Position]] = ()
    # The index of each token that a cut touches, and the tokens that spell what is left of it.
    edits: Sequence[tuple[int, list[int]]] = ()


class Dropper:
    """Only the table's thread may use it. It cannot roll back: make a new one instead."""

    def __init__(
        self, matcher: TableMatcher, closer: Closer, permitted: Bitmask | None = None
    ) -> None:
        """`permitted` has the tokens that the sampler allows, if it bans any."""
        self.is_closing = False  # whether the rows need `narrow`
        self._matcher = matcher
        self._table = matcher.table
        self._closer = closer
        self._finder = closer.finder
        self._permitted = permitted
        self._text = bytearray()
        self._token_starts = [0]  # in `_text`, and after the last token
        self._parses: list[Parse] = []  # the one with the fewest cuts first
        self._saved: list[SavedState] = []  # their states, from a clear until the next use
        self._split_at = 0  # where the parses begin to differ, while there are several
        self._cuts_taken = 0

    def follow(self) -> None:
        """Read the matcher's new tokens. If that is too much work, the matcher fails."""
        self._matcher.ask(self._catch_up, if_failed=None)

    def certain_tokens(self) -> int:
        """Return how many tokens lie before any text that may yet be cut."""
        return bisect_right(self._token_starts, self._certain_bytes()) - 1

    def take_drops(self, earlier_tokens: int, *, is_over: bool) -> Drops | None:
        """Return the drops that have become certain. `earlier_tokens` precede the matcher's."""
        cuts: tuple[Cut, ...] = self._parses[0].cuts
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

    def narrow(self, row: Row) -> Narrowing:
        """Leave in the rows only the tokens that add nothing to a scope that has to close."""
        self._catch_up(self._matcher.state)
        closing = []
        if self.is_closing:
            state, scopes, _ = self._parses[0]
            for index in self._closing_scopes():
                has_begun_separator = scopes[index].entry <= scopes[index].separator
                closing.append(self._closer.start(state, index, has_begun_separator))
        return self._closer.narrow(closing, self._permitted, row)

    def save(self) -> None:
        """The table calls this before it is cleared."""
        self._saved = [self._table.save(parse.state) for parse in self._parses]

    def _catch_up(self, _: StateId) -> None:
        matcher = self._matcher
        if self._saved or not self._parses:
            self._enter()
        del self._text[self._token_starts[-1] :]  # in case the table filled up within a token
        unread = iter(matcher.tokens[len(self._token_starts) - 1 :])
        while (token := self._read_usual(unread)) is not None:
            self._read(token)
            self._token_starts.append(len(self._text))
        self.is_closing = bool(self._closing_scopes())

    def _enter(self) -> None:
        table = self._table
        if self._saved:
            states = map(table.restore, self._saved)
            pairs = zip(self._parses, states, strict=True)
            self._parses = [parse._replace(state=state) for parse, state in pairs]
        else:
            state = table.start(self._matcher.program, self._matcher.stop_tokens)
            scopes = self._finder.nestings[state].scopes
            self._parses = [Parse(state, tuple(Scope(parses.Values()) for _ in scopes))]
        self._saved = []
        table.holders.add(self)

    def _read_usual(self, tokens: Iterator[int]) -> int | None:
        """Read tokens for as long as there is one parse, and only their bytes that may change it.

        Return the first token that is left for `_read`. Its bytes have been added to the text.
        """
        text = self._text
        finder = self._finder
        nestings = finder.nestings
        vocabulary = self._table.vocabulary
        has_punctuation = self._table.trie.has_punctuation
        stop_tokens = self._matcher.stop_tokens
        state, scopes, cuts = self._parses[0]
        is_only_parse = len(self._parses) == 1
        try:
            for token in tokens:
                start = len(text)
                text += vocabulary.pieces[token]
                if not is_only_parse or token in vocabulary.special or token in stop_tokens:
                    return token

                # Most tokens of a string change nothing, and are too many to remember.
                nesting = nestings[state]
                is_quiet = nesting.is_quiet and not has_punctuation[token]
                target = self._table.advance(state, token) if is_quiet else DEAD
                if target == DEAD or nestings[target] is not nesting:
                    target, events = self._closer.passages[state, token]
                    if target == DEAD:
                        return token
                    if events:
                        held = parses.after_events(finder, text, scopes, cuts, events, start)
                        if held is None:
                            return token
                        scopes, cuts = held
                state = target
                self._token_starts.append(len(text))
        finally:
            self._parses[0] = Parse(state, scopes, cuts)
        return None

    def _read(self, token: int) -> None:
        table = self._table
        start = self._token_starts[-1]
        current = self._parses
        if token in self._matcher.stop_tokens:
            for parse in current:
                target = table.advance(parse.state, token)
                if target != DEAD and table.is_finished(target):
                    self._parses = [Parse(target, (), parses.ended(self._text, parse, start))]
                    return
        current = [
            parse._replace(state=table.before_token(parse.state, token)) for parse in current
        ]
        is_special = token in table.vocabulary.special
        for offset, byte in enumerate(self._text[start:], start):
            if is_special:
                current = self._after_symbol(current, offset, AS_MARKUP)
            current = self._after_symbol(current, offset, byte)
        self._parses = current

    def _after_symbol(self, current: list[Parse], offset: int, symbol: int) -> list[Parse]:
        if len(current) == 1:
            onward = parses.after_symbol(self._finder, self._text, current[0], offset, symbol)
            if len(onward) > 1:
                starts = (scope.separator for scope in current[0].scopes if scope.separator >= 0)
                self._split_at = min(starts, default=offset)
        else:
            by_state: dict[StateId, Parse] = {}
            for parse in current:
                for found in parses.after_symbol(self._finder, self._text, parse, offset, symbol):
                    by_state.setdefault(found.state, found)
            onward = list(by_state.values())
        if len(onward) > _MAX_PARSES:
            raise TooComplexError
        if not onward:
            raise MatchError(parses.LOST_TRACK)
        return onward

    def _final_cuts(self, state: StateId) -> tuple[Cut, ...]:
        self._catch_up(state)
        complete = (one for one in self._parses if self._table.is_complete(one.state))
        return parses.ended(self._text, next(complete, self._parses[0]), len(self._text))

    def _certain_bytes(self) -> int:
        """Call it right after `follow`, while the states are in the table."""
        text = self._text
        if len(self._parses) > 1:
            return self._split_at
        state, scopes, cuts = self._parses[0]
        if not scopes:
            return len(text)
        nesting = self._finder.nestings[state]
        certain = parses.before_whitespace(text, len(text))
        for index in reversed(range(len(scopes))):  # an outer entry is judged by its certain text
            values, kept, _, separator, entry, is_cutting = scopes[index]
            if separator < 0:
                continue
            if (
                is_cutting
                or entry <= separator
                or kept >= self._finder.max_entries[nesting.scopes[index]]
            ):
                certain = separator
            elif index in (notations := dict(nesting.open)):  # else it is a named member
                is_short = certain - entry < _SHORT_ENTRY
                so_far = b"" if is_short else parses.shown(text, entry, certain, cuts)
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
        spell = self._table.trie.spell
        for index in range(bisect_right(starts, cut.start) - 1, bisect_left(starts, cut.end)):
            yield index, spell(parses.shown(self._text, starts[index], starts[index + 1], cuts))

    def _ends_within_character(self, offset: int) -> bool:
        tail = self._text[max(offset - _MAX_CHARACTER_LENGTH, 0) : offset]
        return tail.decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}")

    def _closing_scopes(self) -> list[int]:
        """Return no scope while there are several parses, since it may be a list after all."""
        state, scopes, _ = self._parses[0]
        if not scopes or len(self._parses) > 1:
            return []
        ids = self._finder.nestings[state].scopes
        closing = []
        for index, scope in enumerate(scopes):
            if scope.repeats >= MAX_REPEATS or scope.kept >= self._finder.max_entries[ids[index]]:
                closing.append(index)
        return closing
