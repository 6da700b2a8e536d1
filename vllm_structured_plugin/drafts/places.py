"""What the drafter has learnt: a graph of the places that outputs have been to."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.drafts.forecast import QUOTE, Forecaster
from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.table.ids import DEAD, StateId
from vllm_structured_plugin.table.table import Table

# In place of a guess.
UNKNOWN = -1  # nothing has been learnt or forecast yet
NO_GUESS = -2  # the forecast had none


class Habit:
    """What comes next from a place.

    Only tokens that are wholly JSON's syntax are counted, so nothing that one client's output held
    is ever drafted for another.
    """

    __slots__ = ("_counts", "guess")

    def __init__(self) -> None:
        self.guess = UNKNOWN
        self._counts: dict[int, int] = {}

    def count(self, token: int) -> None:
        """The guess is the commonest token, and of equals the latest."""
        counts = self._counts
        counts[token] = counts.get(token, 0) + 1
        if counts[token] >= counts.get(self.guess, 0):
            self.guess = token


class Edge(NamedTuple):
    target: Place
    is_syntax: bool  # whether the token is wholly JSON's syntax


class Place:
    """A state, reached by an output with this spacing."""

    __slots__ = ("edges", "habit", "is_open", "reached_by_data", "spacing", "state", "then_data")

    def __init__(self, state: StateId, spacing: Spacing, habit: Habit, *, is_open: bool) -> None:
        self.state = state
        self.spacing = spacing
        self.habit = habit
        self.is_open = is_open  # whether the model has data or free text to choose here
        self.edges: dict[int, Edge] = {}  # by token
        # Most tokens are data. There are too many to keep an edge for each, so these are ready.
        self.then_data = spacing.after(0, is_syntax=False)
        self.reached_by_data = Edge(self, is_syntax=False)


class _HabitKey(NamedTuple):
    state: StateId
    is_before_quote: bool  # if so, `state` is the one after the quote
    spacing: Spacing


class Places:
    """Valid until the table is cleared."""

    def __init__(self, table: Table) -> None:
        self.generation = table.generation
        self.forecaster = Forecaster(table)
        self.count = 0
        self._table = table
        self._places: dict[tuple[StateId, Spacing], Place] = {}
        self._habits: dict[_HabitKey, Habit] = {}

    def at(self, state: StateId, spacing: Spacing) -> Place:
        return self._places.get((state, spacing)) or self._add(state, spacing)

    def follow(self, place: Place, token: int) -> Edge | None:
        """None if the token is forbidden there."""
        if edge := place.edges.get(token):
            return edge
        table = self._table
        state = table.advance(place.state, token)
        if state == DEAD:
            return None
        syntax_bits = table.syntax_bytes(place.state, token)
        if not syntax_bits and token != place.habit.guess:
            return self.at(state, place.then_data).reached_by_data

        piece = table.vocabulary.pieces[token]
        spacing = place.spacing
        for index, byte in enumerate(piece):
            spacing = spacing.after(byte, is_syntax=bool(syntax_bits >> index & 1))
        every_byte = (1 << len(piece)) - 1
        edge = Edge(self.at(state, spacing), is_syntax=syntax_bits == every_byte)
        place.edges[token] = edge
        return edge

    def _add(self, state: StateId, spacing: Spacing) -> Place:
        outlook = self.forecaster.outlook(state)
        if outlook.is_open and outlook.byte == QUOTE:
            # However long a string is so far, it closes in the same way.
            key = _HabitKey(self._table.step(state, QUOTE), True, spacing)
        else:
            key = _HabitKey(state, False, spacing)
        habit = self._habits.setdefault(key, Habit())
        place = Place(state, spacing, habit, is_open=outlook.is_open)
        self._places[state, spacing] = place
        self.count += 1
        return place
