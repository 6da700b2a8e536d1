"""Drafts for many requests, from what their grammars force and what earlier outputs did."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.drafts.places import NO_GUESS, UNKNOWN, Place, Places
from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.drafts.splitting import Encode, tokens_of
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.table.ids import StateId
from vllm_structured_plugin.table.kernels.arena import COMPLETE, ArenaFullError, TooComplexError
from vllm_structured_plugin.table.table import Table

_MOST_PLACES = 100_000  # they are Python objects, which the table's size does not count


class Output:
    """One request, as the drafter follows it. Its cursor keeps its state through a clear."""

    __slots__ = ("cursor", "place")

    def __init__(self, cursor: TableCursor) -> None:
        self.cursor = cursor
        self.place: Place | None = None  # after a clear, only its spacing still holds


class Drafter:
    """Given the same calls it drafts the same tokens, as the ranks of one engine must."""

    def __init__(self, table: Table, encode: Encode, width: int) -> None:
        self._table = table
        self._encode = encode
        self._width = width
        self.forget()

    def forget(self) -> None:
        self._table.clear()
        self._places = Places(self._table)

    def follow(self, program: Program, ends: frozenset[int]) -> Output:
        return Output(TableCursor(self._table, program, ends))

    def draft(self, output: Output, produced: Sequence[int], looked_up: list[int]) -> list[int]:
        """Take the output's new tokens, and return up to `width` drafts.

        `looked_up` is what n-gram look-up proposes. If the output cannot be followed, that is
        returned as it is.
        """
        cursor = output.cursor
        if cursor.failure:
            return looked_up
        if self._places.count > _MOST_PLACES:
            self.forget()
        if output.place and cursor.is_in_table:
            try:
                return self._draft(output, produced, looked_up, output.place)
            except (ArenaFullError, TooComplexError):
                pass  # the cursor deals with both
        draft_anew = partial(self._draft_anew, output, produced, looked_up)
        return cursor.ask(draft_anew, if_failed=looked_up)

    def _draft_anew(
        self, output: Output, produced: Sequence[int], looked_up: list[int], state: StateId
    ) -> list[int]:
        if self._places.generation != self._table.generation:
            self._places = Places(self._table)
        spacing = output.place.spacing if output.place else Spacing()
        return self._draft(output, produced, looked_up, self._places.at(state, spacing))

    def _draft(
        self, output: Output, produced: Sequence[int], looked_up: list[int], place: Place
    ) -> list[int]:
        for token in produced:
            edge = self._places.follow(place, token)
            if edge is None:
                output.cursor.fail("The output has left its constraint.")
                return looked_up
            if edge.is_syntax:
                place.habit.count(token)
            place = edge.target
        drafts = self._continue(place, looked_up)
        # Only now, since all of this is done again if the table fills.
        output.place = place
        output.cursor.jump_to(place.state)
        return drafts

    def _continue(self, place: Place, looked_up: list[int]) -> list[int]:
        """Look-up leads where the model has a choice, for as long as the drafts agree with it."""
        follow = self._places.follow
        drafts: list[int] = []
        for position in range(self._width):
            token = place.habit.guess
            if token == UNKNOWN:
                token = self._forecast(place)
            edge = None
            if position < len(looked_up) and looked_up[position] != token:
                if place.is_open or token == NO_GUESS:
                    edge = follow(place, looked_up[position])
                if edge:
                    token = looked_up[position]
                else:
                    looked_up = []
            if edge is None and token != NO_GUESS:
                edge = place.edges.get(token) or follow(place, token)
            if edge is None:
                break
            drafts.append(token)
            place = edge.target
        return drafts

    def _forecast(self, start: Place) -> int:
        """Give a first guess to this place, and to those along the likely text that have none."""
        vocabulary = self._table.vocabulary
        text, is_cut = self._places.forecaster.text(start.state, start.spacing)
        tokens = tokens_of(text, self._encode, vocabulary)
        if is_cut and len(tokens) > 1:
            tokens.pop()  # what follows might have been a part of it
        if not text and self._table.status(start.state) == COMPLETE:
            tokens = [vocabulary.eos]

        place = start
        for token in tokens:
            if place.habit.guess != UNKNOWN:
                break
            place.habit.guess = token
            edge = self._places.follow(place, token)
            if edge is None:
                break
            place = edge.target
        if start.habit.guess == UNKNOWN:
            start.habit.guess = NO_GUESS
        return start.habit.guess
