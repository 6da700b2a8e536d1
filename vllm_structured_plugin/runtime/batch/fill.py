"""Fills the masks of one step.

One call of the table's kernel finds the masks of all requests that are in the table, and writes
only their ids. One whose set or map might repeat an entry then takes those tokens out of its rows.
The others, on a grammar library or failed, get whole rows, one at a time.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.runtime.batch.mirror import Mirror, RequestRows
from vllm_structured_plugin.runtime.matcher import PADDING, Matcher
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.bits import set_bit
from vllm_structured_plugin.runtime.table.ids import NO_FAMILY, NO_MASK
from vllm_structured_plugin.runtime.table.kernels import calls
from vllm_structured_plugin.runtime.table.kernels.data.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX, TOO_LARGE
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

# When the table keeps filling at one request: after this many clears it is tried alone,
_CLEARS_UNTIL_ALONE = 2
_CLEARS_UNTIL_FAILURE = 3  # and if it does not fit even then, it fails


class ReasoningPlan(NamedTuple):
    """Where in this step a request that is still reasoning meets its constraint."""

    first_fed: int = 0  # the first draft that the constraint sees
    first_masked: int = 0  # the first row that it masks
    forbidden: tuple[int, ...] = ()  # the only tokens that the rows before that forbid


NOT_REASONING = ReasoningPlan()


class Step(NamedTuple):
    """A request is known by its index in these."""

    matchers: list[Matcher]
    drafts: list[Sequence[int]]
    reasoning: dict[int, ReasoningPlan]


class Filler:
    def __init__(self, table: Table, max_requests: int, drafts: int, mirror_bytes: int) -> None:
        self.stride = drafts + 1  # rows for each request
        self.misses = 0  # the latest step's masks that were computed, not found in the table
        self.table_bytes = 0
        self.mirror = Mirror(table, mirror_bytes, max_requests * self.stride)
        self._table = table
        # What the request at which the table filled up had spent. A clear buys it no new fuel.
        self._spent_before_clear = 0
        self._padding = (PADDING,) * drafts
        self._make_room(max_requests)
        token_trie.of(table.vocabulary)

    def fill(self, step: Step) -> None:
        """Begins the mirror's step. Never raises for a constraint's sake.

        The rows of a matcher that fails allow anything, and it then rejects whatever is sampled.
        """
        total = len(step.matchers)
        self.mirror.begin_step(total * self.stride)
        self.misses = 0
        first = 0
        clears = 0  # since a request last got its rows
        while first < total:
            end = first + 1 if clears == _CLEARS_UNTIL_ALONE else total
            done, is_full = self._fill_span(step, range(first, end))
            first += done
            if done:
                clears = 0
            if is_full:
                self._table.clear()
                clears += 1
            if clears == _CLEARS_UNTIL_FAILURE:
                _fail_with_twins(step, first, TOO_LARGE)
                self._spent_before_clear = 0
                clears = 0

    def rows_of(self, step: Step, index: int) -> RequestRows:
        return RequestRows(self.mirror, index, self.stride, step.drafts[index])

    def _fill_span(self, step: Step, span: range) -> tuple[int, bool]:
        """How many requests got their rows, and whether the table was too full for the next."""
        table = self._table
        plan, outside_table = self._plan(step, span)
        done = len(plan)
        is_full = done < len(span)
        first_row = span.start * self.stride
        self._spent_before_clear = 0
        work_limit = table.fuel_per_mask * self.stride
        max_spent = table.fuel  # for all we know, if the kernel raises
        watched = done  # likewise
        try:
            misses, max_spent, watched, self.table_bytes = table.fill(
                plan, self.mirror.outbox, first_row, work_limit
            )
            self.misses += misses
        except ArenaFullError:
            done = table.requests_filled
            is_full = True
            self._spent_before_clear = table.fuel_spent
        except TooComplexError:
            done = table.requests_filled
            is_full = False
            _fail_with_twins(step, span.start + done, TOO_COMPLEX)

        if max_spent > work_limit:
            spent = plan[:done, calls.SPENT]
            for line in np.flatnonzero(spent > work_limit).tolist():
                step.matchers[span.start + line].overran(spent[line] / work_limit, TOO_COMPLEX)

        if watched:
            for line in plan[:done, calls.WATCHED].nonzero()[0].tolist():
                plan[line, calls.SPENT] += self._narrow(step, span.start + line)
        if watched or max_spent * done > table.fuel * self.stride:
            self._share_out(step, span.start, plan[:done, calls.SPENT])
        for index in outside_table:
            if index < span.start + done:
                reasoning = step.reasoning.get(index, NOT_REASONING)
                self._fill_one(step.matchers[index], reasoning, self.rows_of(step, index))
        return done, is_full

    def _share_out(self, step: Step, first: int, spent: NDArray[np.int64]) -> None:
        """If the step is crowded, each request answers for its part of it."""
        if spent.sum() > self._table.fuel * self.stride:
            work_limit = self._table.fuel_per_mask * self.stride
            for line in spent.nonzero()[0].tolist():
                step.matchers[first + line].crowded(spent[line] / work_limit)

    def _narrow(self, step: Step, index: int) -> int:
        matcher = step.matchers[index]
        assert isinstance(matcher, TableMatcher), "no other matcher has a state"
        first_fed, first_masked, _ = step.reasoning.get(index, NOT_REASONING)
        return matcher.narrow(self.rows_of(step, index), first_fed, first_masked)

    def _plan(self, step: Step, span: range) -> tuple[NDArray[np.int64], list[int]]:
        """The kernel's input for as many requests as fit the table, and those it will leave out.

        A request has one line, whose columns `calls` names.
        """
        matchers, all_drafts, reasoning = step
        width = self.stride - 1
        lines: list[int] = []
        outside_table = []
        try:
            for index in span:
                matcher = matchers[index]
                state = matcher.state or matcher.table_state()
                if not state:
                    outside_table.append(index)
                if reasoning and state and index in reasoning:
                    first_fed, first_masked, forbidden = reasoning[index]
                    free_mask = self._table.all_but(forbidden)
                    lines += (state, matcher.tokens_left, first_fed, first_masked, free_mask, 0)
                    lines += (matcher.family_number, 0, matcher.tally)
                else:
                    left = matcher.tokens_left
                    lines += (
                        state,
                        left,
                        0,
                        0,
                        NO_MASK,
                        0,
                        matcher.family_number,
                        0,
                        matcher.tally,
                    )
                if width:
                    drafts = all_drafts[index]
                    lines += drafts if len(drafts) == width else (*drafts, *self._padding)[:width]
        except ArenaFullError:
            pass  # the plan ends before this request
        if lines:
            lines[calls.SPENT] = self._spent_before_clear
        count = len(lines) // (calls.DRAFTS + width)
        if count > len(self._lines):
            self._make_room(count)
        struct.pack_into(f"{len(lines)}q", self._lines_view, 0, *lines)  # faster than numpy
        return self._lines[:count], outside_table

    def _make_room(self, requests: int) -> None:
        self._lines = np.zeros((requests, calls.DRAFTS + self.stride - 1), np.int64)
        self._lines_view = self._lines.data

    def _fill_one(self, matcher: Matcher, reasoning: ReasoningPlan, rows: RequestRows) -> None:
        length = len(matcher.tokens)
        rows.allow_all_from(0)
        filled = 0
        for position, draft in rows.walk():
            filled += 1
            if position >= reasoning.first_masked:
                matcher.fill(rows.overwrite(position))
                self.misses += 1
            else:
                for token in reasoning.forbidden:
                    set_bit(rows.edit(position), token, False)
            is_fed = position >= reasoning.first_fed and rows.allows(position, draft)
            if is_fed and not matcher.accept([draft]):
                break
        matcher.rollback_to(length)
        rows.allow_all_from(0 if matcher.failure else filled)


def _fail_with_twins(step: Step, index: int, cause: str) -> None:
    """The twins would only repeat the work, and its family has used up its fuel."""
    culprit = step.matchers[index]
    assert isinstance(culprit, TableMatcher), "no other matcher does work in the table"
    for matcher in step.matchers[index:]:
        is_sibling = matcher.family_number == culprit.family_number != NO_FAMILY
        if is_sibling or (isinstance(matcher, TableMatcher) and matcher.is_twin_of(culprit)):
            matcher.fail(cause)
