"""Drafts for many requests, from what their grammars force and what earlier outputs did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.drafts.forecast import QUOTE, Forecaster
from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.table.table import Table

_MOST_PLACES = 100_000
_UNKNOWN, _NO_GUESS = -1, -2


class _Habit:
    """What comes next from a place. Only tokens that are wholly JSON's syntax are counted, so
    nothing that one client's output held is ever drafted for another."""

    __slots__ = ("counts", "guess")

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self.guess = _UNKNOWN


class _Place:
    """A state, reached by an output with this spacing."""

    __slots__ = ("after_data", "edges", "habit", "is_open", "spacing", "state")

    def __init__(self, state: int, spacing: Spacing, habit: _Habit, *, is_open: bool) -> None:
        self.state = state
        self.spacing = spacing
        self.habit = habit
        self.is_open = is_open
        self.after_data = spacing.after(0, is_syntax=False)
        self.edges: dict[int, tuple[_Place, bool]] = {}  # and whether the token is wholly syntax


class Output:
    """One request, as the drafter follows it."""

    __slots__ = ("cursor", "place", "spacing")

    def __init__(self, cursor: TableCursor) -> None:
        self.cursor = cursor
        self.spacing = Spacing()
        self.place: _Place | None = None


class Drafter:
    """Given the same calls it drafts the same tokens, as the ranks of one engine must."""

    def __init__(self, table: Table, encode: Callable[[str], list[int]], width: int) -> None:
        self._table = table
        self._encode = encode
        self._width = width
        self.forget()

    def forget(self) -> None:
        self._table.clear()
        self._start_afresh()

    def follow(self, program: Program, ends: frozenset[int]) -> Output:
        return Output(TableCursor(self._table, program, ends))

    def draft(self, output: Output, produced: Sequence[int], looked_up: list[int]) -> list[int]:
        """Take the output's new tokens, and return up to `width` drafts. `looked_up` is what
        n-gram look-up proposes. If the output cannot be followed, that is returned as it is."""
        cursor = output.cursor
        if cursor.failure:
            return looked_up
        if len(self._places) > _MOST_PLACES:
            self.forget()
        try:
            place = output.place if cursor.state else None
            drafts = self._draft(output, produced, looked_up, place) if place else None
        except (ArenaFullError, TooComplexError):
            drafts = None
        if drafts is None:
            drafts = cursor.ask(partial(self._draft_anew, output, produced, looked_up), looked_up)
        return drafts

    def _draft_anew(
        self, output: Output, produced: Sequence[int], looked_up: list[int], state: int
    ) -> list[int]:
        if self._generation != self._table.generation:
            self._start_afresh()
        return self._draft(output, produced, looked_up, self._place(state, output.spacing))

    def _draft(
        self, output: Output, produced: Sequence[int], looked_up: list[int], place: _Place
    ) -> list[int]:
        for token in produced:
            target, is_syntax = place.edges.get(token) or self._edge(place, token)
            if target is None:
                output.cursor.failure = "The output has left its constraint."
                return looked_up
            if is_syntax:
                counts = place.habit.counts
                counts[token] = count = counts.get(token, 0) + 1
                if count >= counts.get(place.habit.guess, 0):
                    place.habit.guess = token
            place = target
        drafts = self._continue(place, looked_up)
        output.place, output.spacing, output.cursor.state = place, place.spacing, place.state
        return drafts

    def _continue(self, place: _Place, looked_up: list[int]) -> list[int]:
        drafts: list[int] = []
        for position in range(self._width):
            token = place.habit.guess
            if token == _UNKNOWN:
                token = self._forecast(place)
            target = None
            if position < len(looked_up) and looked_up[position] != token:
                if place.is_open or token == _NO_GUESS:
                    target = self._follow(place, looked_up[position])
                if target:
                    token = looked_up[position]
                else:
                    looked_up = []
            if not target:
                edge = place.edges.get(token)
                target = edge[0] if edge else self._edge(place, token)[0]
                if not target:
                    break
            drafts.append(token)
            place = target
        return drafts

    def _follow(self, place: _Place, token: int) -> _Place | None:
        return (place.edges.get(token) or self._edge(place, token))[0]

    def _edge(self, place: _Place, token: int) -> tuple[_Place | None, bool]:
        table = self._table
        state = table.advance(place.state, token)
        if state == at.DEAD:
            return None, False
        spacing, bits = place.after_data, table.syntax_bytes(place.state, token)
        if not bits and token != place.habit.guess:  # there are too many such tokens to keep
            return self._places.get((state, spacing)) or self._place(state, spacing), False
        spacing, piece = place.spacing, table.vocabulary.pieces[token]
        for index, byte in enumerate(piece):
            spacing = spacing.after(byte, is_syntax=bool(bits >> index & 1))
        edge = place.edges[token] = self._place(state, spacing), bits + 1 == 1 << len(piece)
        return edge

    def _place(self, state: int, spacing: Spacing) -> _Place:
        if (state, spacing) not in self._places:
            byte, _, is_open = self._forecaster.outlook(state)
            # However long a string is so far, it closes in the same way.
            key = (-self._table.step(state, byte) if byte == QUOTE and is_open else state), spacing
            habit = self._habits.setdefault(key, _Habit())
            self._places[state, spacing] = _Place(state, spacing, habit, is_open=is_open)
        return self._places[state, spacing]

    def _forecast(self, start: _Place) -> int:
        """Spell the likely text as the tokenizer would, which is how the model learnt it."""
        vocabulary = self._table.vocabulary
        text, is_cut = self._forecaster.text(start.state, start.spacing)
        tokens = self._spell(text)
        if is_cut and len(tokens) > 1:
            tokens.pop()
        if not text and self._table.status(start.state) == at.COMPLETE:
            tokens = [vocabulary.eos]
        place: _Place | None = start
        for token in tokens:
            if place is None or place.habit.guess != _UNKNOWN:
                break
            place.habit.guess = token
            place = self._edge(place, token)[0]
        if start.habit.guess == _UNKNOWN:
            start.habit.guess = _NO_GUESS
        return start.habit.guess

    def _spell(self, text: bytes) -> list[int]:
        vocabulary = self._table.vocabulary
        readable = text.decode(errors="ignore")
        # SentencePiece puts a space before a text's first token, so that one may be a throwaway.
        for lead in ("", "0", "\n") if text.startswith(readable.encode()) and readable else ():
            tokens, rest = self._encode(lead + readable), readable.encode()
            for index in reversed(range(len(tokens))):
                piece = (
                    vocabulary.pieces[tokens[index]]
                    if tokens[index] < len(vocabulary.pieces)
                    else b""
                )
                if not piece or not rest.endswith(piece):
                    break
                if not (rest := rest[: -len(piece)]):
                    return tokens[index:]
        return [vocabulary.byte_tokens[byte] for byte in text[:1] if byte in vocabulary.byte_tokens]

    def _start_afresh(self) -> None:
        self._generation = self._table.generation
        self._forecaster = Forecaster(self._table)
        self._places: dict[tuple[int, Spacing], _Place] = {}
        self._habits: dict[tuple[int, Spacing], _Habit] = {}
