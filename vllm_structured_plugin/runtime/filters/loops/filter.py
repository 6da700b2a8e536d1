"""Follows one request's output, and narrows its rows while a loop is being closed.

What it does at each place depends only on the tokens before it, so drafts and rollback change
nothing. It looks at the output only when a repeat can be due, which by default is at one token in
134.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.batch.mirror import RequestRows
from vllm_structured_plugin.runtime.filters.loops import repeats
from vllm_structured_plugin.runtime.filters.loops.guide import Closing, Guide, Outcome, Wait
from vllm_structured_plugin.runtime.filters.loops.repeats import Repeat, Thresholds
from vllm_structured_plugin.runtime.matcher import PADDING
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.ids import StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import FINISHED, TooComplexError
from vllm_structured_plugin.runtime.table.limits import OVERRUN_ALLOWANCE
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

# Dashes, box drawing, shapes, stars and their wide forms. One may take three tokens, so their span
# is counted in characters.
_RULED_LINE = re.compile("[\u2010-\u2015\u23af\u2500-\u25ff\u2605\u2606\uff0d\uff1d\uff3f]+")
# If that many items in a row have looped, the next that does closes their array too.
_TOLERATED_CATCHES = 2


class _Stage(NamedTuple):
    """What is known once the output has `length` tokens."""

    length: int
    due: int  # the length at which to look again
    closing: Closing | None = None  # for the next token
    caught_at: int = 0  # the length at which that closing began
    catches: tuple[int, ...] = ()  # the same, for the latest closings that the output has followed


class _Output:
    """A matcher's tokens, and after them the drafts that have been walked."""

    def __init__(self, matcher: TableMatcher) -> None:
        self.length = len(matcher.tokens)
        self._matcher = matcher
        self._committed = self.length
        self._drafts: list[int] = []

    def add_draft(self, token: int) -> None:
        self._drafts.append(token)
        self.length += 1

    def tokens(self, first: int, end: int) -> Sequence[int]:
        committed = self._matcher.tokens[max(first, 0) : end]
        if end <= self._committed:
            return committed
        drafted = self._drafts[max(first - self._committed, 0) : end - self._committed]
        return [*committed, *drafted]

    def state_after(self, length: int) -> StateId:
        state = self._matcher.state_after(min(length, self._committed))
        for draft in self.tokens(self._committed, length):
            state = self._matcher.table.advance(state, draft)
        return state


class Breaker:
    """Only the table's thread may use it. The matcher's program needs its distances."""

    __slots__ = ("_due", "_matcher", "_overruns", "_stages", "_thresholds", "permitted")

    def __init__(self, matcher: TableMatcher, thresholds: Thresholds) -> None:
        self.permitted: Bitmask | None = None  # by the sampler, if it bans any tokens
        self._matcher = matcher
        self._thresholds = thresholds
        self._overruns = 0.0  # in work limits
        self._stages = [_Stage(length=0, due=thresholds.span_of(thresholds.shortest_period))]
        self._due = self._stages[0].due  # no row is narrowed before the output is that long

    def is_due(self, drafts: int) -> bool:
        """Whether a step with that many drafts needs `narrow`."""
        return len(self._matcher.tokens) + drafts >= self._due

    def narrow(self, rows: RequestRows, first_fed: int, first_masked: int) -> None:
        """All of the request's rows. The last two arguments are as in the table's plan."""

        def narrow_rows(stage: _Stage, output: _Output, guide: Guide) -> None:
            reached = 0
            for position, draft in rows.walk():
                reached += 1
                if position >= first_masked:
                    while stage.due <= output.length:
                        stage = self._next_stage(stage, output, guide)
                    if stage.closing:
                        state = output.state_after(output.length)
                        self._narrow(rows.edit(position), guide.allowed(stage.closing, state))
                if position >= first_fed and draft != PADDING:
                    output.add_draft(draft)
            rows.allow_all_from(reached)

        self._catch_up(narrow_rows)
        if self._matcher.failure:
            rows.allow_all_from(0)

    def narrow_next(self, bitmask: Bitmask) -> None:
        """The row that the matcher has filled."""

        def narrow_row(stage: _Stage, output: _Output, guide: Guide) -> None:
            if stage.closing:
                self._narrow(
                    bitmask, guide.allowed(stage.closing, output.state_after(output.length))
                )

        self._catch_up(narrow_row)

    def has_closed_a_loop(self) -> bool:
        self._catch_up(None)
        return bool(self._stages[-1].catches)

    def rollback(self) -> None:
        """Call it when the matcher has been rolled back."""
        while self._stages[-1].length > len(self._matcher.tokens):
            self._stages.pop()
        self._note_due()

    def _narrow(self, bitmask: Bitmask, allowed: Bitmask) -> None:
        """A budget may have no room for the closing, or a set or a ban may rule it out."""
        allowed &= bitmask
        left = allowed if self.permitted is None else allowed & self.permitted
        if left.any():
            bitmask[:] = allowed

    def _catch_up(self, then: Callable[[_Stage, _Output, Guide], None] | None) -> None:
        matcher = self._matcher
        stages = self._stages

        def work(_: StateId) -> None:
            output = _Output(matcher)
            guide = Guide(matcher.table, matcher.stop_tokens)
            try:
                while stages[-1].due <= output.length:
                    stages.append(self._next_stage(stages[-1], output, guide))
                if then:
                    then(stages[-1], output, guide)
            except TooComplexError:
                self._overruns += OVERRUN_ALLOWANCE
            work_limits = guide.reader.fuel_spent / matcher.table.fuel_per_mask
            if work_limits > 1:
                self._overruns += work_limits

        if not self._has_given_up:
            matcher.ask(work, if_failed=None)
        self._note_due()

    @property
    def _has_given_up(self) -> bool:
        """If its own work is too much, the request goes on without it."""
        return self._overruns >= OVERRUN_ALLOWANCE

    def _note_due(self) -> None:
        stage = self._stages[-1]
        self._due = stage.length if stage.closing else stage.due
        if self._has_given_up:
            self._due = UNLIMITED

    def _next_stage(self, stage: _Stage, output: _Output, guide: Guide) -> _Stage:
        """The one at `stage.due`."""
        if stage.closing is None:
            return self._look(stage.due, stage.catches, output, guide)
        length = stage.due
        (token,) = output.tokens(stage.length, length)
        outcome = guide.follow(stage.closing, output.state_after(stage.length), token)
        catches = stage.catches
        if outcome is not Outcome.STRAYED and stage.caught_at not in catches:
            catches = (*catches, stage.caught_at)[-_TOLERATED_CATCHES:]
        if isinstance(outcome, Closing):
            return _Stage(length, length + 1, outcome, stage.caught_at, catches)
        return self._look(length, catches, output, guide)

    def _look(self, length: int, catches: tuple[int, ...], output: _Output, guide: Guide) -> _Stage:
        latest = output.tokens(length - self._thresholds.window, length)
        found, wait = repeats.find(latest, self._thresholds)
        for repeat in found:
            if self._is_honest(repeat, length, output):
                continue
            state = output.state_after(length)
            plan = guide.plan(state, latest[-repeat.period :], repeat.span // repeat.period)
            if isinstance(plan, Wait):
                wait = min(wait, plan.tokens)
            elif plan:
                if _is_one_too_many(repeat, length, catches):
                    since_last_loop = output.tokens(catches[-1], length)
                    plan = guide.plan_around(state, plan, since_last_loop) or plan
                return _Stage(length, length + 1, plan, length, catches)
        return _Stage(length, length + wait, catches=catches)

    def _is_honest(self, repeat: Repeat, length: int, output: _Output) -> bool:
        table = self._matcher.table
        state = output.state_after(length)
        if table.status(state) == FINISHED:
            return True
        # The constraint has asked for one of the later copies, as with `minItems`.
        later_copies = self._thresholds.span_of(repeat.period) // repeat.period // 2
        earlier = output.state_after(length - later_copies * repeat.period)
        if table.distance(state) < table.distance(earlier):
            return True
        pieces = (table.vocabulary.pieces[t] for t in output.tokens(length - repeat.span, length))
        text = b"".join(pieces).decode(errors="ignore")
        return len(text) < self._thresholds.span and _RULED_LINE.fullmatch(text) is not None


def _is_one_too_many(repeat: Repeat, length: int, catches: tuple[int, ...]) -> bool:
    """Whether the latest catches came so close together that little but loops lies between."""
    if len(catches) < _TOLERATED_CATCHES:
        return False
    # Each item is a loop, and at most as much again.
    return length - catches[0] <= 2 * _TOLERATED_CATCHES * repeat.span
