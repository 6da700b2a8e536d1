"""Fills the masks of one step.

One call of the table's kernel finds the masks of all requests that are in the table, and writes
only their ids. The filters then run for the few requests that have any. A request on a grammar
library gets its rows from a filter too.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.runtime.batch.mirror import Mirror
from vllm_structured_plugin.runtime.filters import chain
from vllm_structured_plugin.runtime.filters.chain import Filter, Narrowing, Row, RowPlan
from vllm_structured_plugin.runtime.filters.unique.matcher import UniqueMatcher
from vllm_structured_plugin.runtime.matcher import PADDING, Matcher
from vllm_structured_plugin.runtime.table import Table, TableFullError, TooComplexError
from vllm_structured_plugin.runtime.table.ids import NO_GROUP, NO_MASK
from vllm_structured_plugin.runtime.table.kernels import calls
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX, TOO_CROWDED, TOO_LARGE
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

# When the table keeps filling at one request: after this many clears it is tried alone,
_CLEARS_UNTIL_ALONE = 2
_CLEARS_UNTIL_FAILURE = 3  # and if it does not fit even then, it fails

_PLAIN = RowPlan()


class Step(NamedTuple):
    """A request is known by its index in these."""

    matchers: list[Matcher]
    drafts: list[Sequence[int]]
    plans: dict[int, RowPlan]  # most requests have none


class Filler:
    def __init__(self, table: Table, max_requests: int, drafts: int, mirror_bytes: int) -> None:
        self.stride = drafts + 1  # rows for each request
        self.misses = 0  # the latest step's masks that were computed, not found in the table
        self.table_bytes = 0
        self.mirror = Mirror(table, mirror_bytes, max_requests * self.stride)
        self._table = table
        self._work_limit = table.fuel_per_mask * self.stride
        # What the request at which the table filled up had spent. A clear buys it no new fuel.
        self._spent_before_clear = 0
        self._padding = (PADDING,) * drafts
        self._make_room(max_requests)

    def fill(self, step: Step) -> None:
        """Begin the mirror's step and fill its rows. No constraint can make this raise.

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

    def _fill_span(self, step: Step, span: range) -> tuple[int, bool]:
        """Return how many requests got their rows, and whether the table is too full for more."""
        table = self._table
        lines, to_filter = self._kernel_input(step, span)
        done = len(lines)
        is_full = done < len(span)
        self._spent_before_clear = 0
        max_spent = table.fuel  # for all we know, if the kernel raises
        may_repeat = done  # likewise
        try:
            misses, max_spent, may_repeat, self.table_bytes = table.fill(
                lines, self.mirror.outbox, span.start * self.stride, self._work_limit
            )
            self.misses += misses
        except TableFullError:
            done = table.requests_filled
            is_full = True
            self._spent_before_clear = table.fuel_spent
        except TooComplexError:
            done = table.requests_filled
            is_full = False
            _fail_with_twins(step, span.start + done, TOO_COMPLEX)

        if max_spent > self._work_limit:
            for line, spent in enumerate(lines[:done, calls.SPENT].tolist()):
                self._charge_overrun(step.matchers[span.start + line], spent)
        if may_repeat:
            to_filter.update(lines[:done, calls.MAY_REPEAT].nonzero()[0].tolist())
        for line in sorted(to_filter):
            if line < done:
                self._filter(step, span.start + line, lines[line])
        if may_repeat or max_spent * done > table.fuel * self.stride:
            self._charge_crowding(step.matchers[span.start :], lines[:done, calls.SPENT])
        return done, is_full

    def _filter(self, step: Step, index: int, line: NDArray[np.int64]) -> None:
        matcher = step.matchers[index]
        plan = step.plans.get(index, _PLAIN)
        rows = range(index * self.stride, (index + 1) * self.stride)

        def narrow(*first: Filter) -> None:
            whole = plan._replace(filters=(*first, *plan.filters)) if first else plan
            matcher.attempt(partial(chain.narrow, self.mirror, rows, step.drafts[index], whole))

        if not line[calls.STATE]:
            self.mirror.allow_all(rows.start, rows.stop)
            narrow(partial(self._fill_from, matcher, plan.forbidden))
        elif line[calls.MAY_REPEAT] and isinstance(matcher, UniqueMatcher):
            walker = matcher.uniqueness.walker
            before = walker.fuel_spent
            narrow(matcher.narrow)
            line[calls.SPENT] += walker.fuel_spent - before
            self._charge_overrun(matcher, walker.fuel_spent - before)
        else:
            narrow()
        if matcher.failure:
            self.mirror.allow_all(rows.start, rows.stop)

    def _fill_from(self, matcher: Matcher, forbidden: tuple[int, ...], row: Row) -> Narrowing:
        """Write the rows of a matcher that is not in the table."""
        length = len(matcher.tokens)
        try:
            while not row.is_given_up:
                if row.is_masked:
                    matcher.fill(row.overwrite())
                    self.misses += 1
                else:
                    row.forbid(forbidden)
                draft = yield
                row.is_given_up = row.follows_fed_draft and not matcher.accept([draft])
        finally:
            matcher.rollback_to(length)

    def _charge_overrun(self, matcher: Matcher, spent: int) -> None:
        cost = spent / self._work_limit
        if cost > 1 and not matcher.account.charge_overrun(cost, len(matcher.tokens)):
            matcher.fail(TOO_COMPLEX)

    def _charge_crowding(self, matchers: list[Matcher], spent: NDArray[np.int64]) -> None:
        """Many requests that are each just under the limit are as bad as one far over it."""
        if spent.sum() <= self._table.fuel * self.stride:
            return
        for line in spent.nonzero()[0].tolist():
            matcher = matchers[line]
            cost = spent[line] / self._work_limit
            if not matcher.account.charge_crowding(cost, len(matcher.tokens)):
                matcher.fail(TOO_CROWDED)

    def _kernel_input(self, step: Step, span: range) -> tuple[NDArray[np.int64], set[int]]:
        """Return a line for each request that fits the table, and the lines that need filters.

        A line is one request's input, and not a row of masks. `calls` names its columns: the state,
        the tokens left, three for reasoning, the fuel spent, the group, a result, the Bloom filter,
        and then the drafts.
        """
        matchers, all_drafts, plans = step
        width = self.stride - 1
        words: list[int] = []
        to_filter = set()
        try:
            for index in span:
                matcher = matchers[index]
                state = matcher.state or matcher.table_state()
                left = matcher.tokens_left
                group = matcher.group_number
                if state and not (plans and index in plans):
                    words += (state, left, 0, 0, NO_MASK, 0, group, 0, matcher.bloom_filter)
                else:
                    first_fed, first_masked, forbidden, _ = plans.get(index, _PLAIN)
                    free_mask = self._table.all_but(forbidden) if state else NO_MASK
                    words += (state, left, first_fed, first_masked, free_mask, 0)
                    words += (group, 0, matcher.bloom_filter)
                    to_filter.add(index - span.start)
                if width:
                    drafts = all_drafts[index]
                    words += drafts if len(drafts) == width else (*drafts, *self._padding)[:width]
        except TableFullError:
            pass  # the input ends before this request
        if words:
            words[calls.SPENT] = self._spent_before_clear
        count = len(words) // (calls.DRAFTS + width)
        if count > len(self._lines):
            self._make_room(count)
        struct.pack_into(f"{len(words)}q", self._lines_view, 0, *words)  # faster than numpy
        return self._lines[:count], to_filter

    def _make_room(self, requests: int) -> None:
        self._lines = np.zeros((requests, calls.DRAFTS + self.stride - 1), np.int64)
        self._lines_view = self._lines.data


def _fail_with_twins(step: Step, index: int, cause: str) -> None:
    """Fail a request, its other samples, and any request that would only repeat its work."""
    culprit = step.matchers[index]
    assert isinstance(culprit, TableMatcher), "no other matcher does work in the table"
    for other in step.matchers[index:]:
        is_twin = (
            isinstance(other, TableMatcher)
            and other.program is culprit.program
            and (other.tokens_left, other.tokens) == (culprit.tokens_left, culprit.tokens)
        )
        if is_twin or other.group_number == culprit.group_number != NO_GROUP:
            other.fail(cause)
