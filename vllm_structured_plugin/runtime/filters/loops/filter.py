"""Follows one request's output, and narrows its rows while a loop is being closed.

What it does at each token depends only on the tokens before it, so drafts and rollback change
nothing. It looks at the output only when a repeat could have grown long enough since the last
look, which by default is at one token in 134.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.filters.loops import repeats
from vllm_structured_plugin.runtime.filters.loops.guide import Closing, Guide, Outcome, Wait
from vllm_structured_plugin.runtime.filters.loops.repeats import Repeat, Thresholds
from vllm_structured_plugin.runtime.table import StateId, TooComplexError
from vllm_structured_plugin.runtime.table.bits import Bitmask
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


class LoopFilter:
    """Only the table's thread may use it. The matcher's program needs its distances."""

    __slots__ = ("_due", "_matcher", "_overruns", "_permitted", "_stages", "_thresholds")

    def __init__(
        self, matcher: TableMatcher, thresholds: Thresholds, permitted: Bitmask | None = None
    ) -> None:
        """`permitted` has the tokens that the sampler allows, if it bans any."""
        self._matcher = matcher
        self._thresholds = thresholds
        self._permitted = permitted
        self._overruns = 0.0  # in work limits
        self._stages = [_Stage(length=0, due=thresholds.span_of(thresholds.shortest_period))]
        self._due = self._stages[0].due  # no row is narrowed before the output is that long

    def is_due(self, drafts: int) -> bool:
        """Return whether a step with that many drafts needs `narrow`."""
        return len(self._matcher.tokens) + drafts >= self._due

    def narrow(self, row: Row) -> Narrowing:
        if self._has_given_up:
            return
        output = _Output(self._matcher)
        with self._guide() as guide:
            stage = self._catch_up(output, guide)
            while True:
                while row.is_masked and stage.due <= output.length:
                    stage = self._next_stage(stage, output, guide)
                if row.is_masked and stage.closing:
                    # A budget may have no room for the closing, or a set may rule it out.
                    closing = guide.allowed(stage.closing, output.state_after(output.length))
                    row.narrow_to(closing & row.read(), self._permitted)
                draft = yield
                if row.follows_fed_draft:
                    output.add_draft(draft)

    def has_closed_a_loop(self) -> bool:
        def catch_up() -> None:
            with self._guide() as guide:
                self._catch_up(_Output(self._matcher), guide)

        if not self._has_given_up:
            self._matcher.attempt(catch_up)
        return bool(self._stages[-1].catches)

    def rollback(self) -> None:
        """Call it when the matcher has been rolled back."""
        while self._stages[-1].length > len(self._matcher.tokens):
            self._stages.pop()
        self._note_due()

    @contextmanager
    def _guide(self) -> Iterator[Guide]:
        """Give a guide for one piece of work, and charge that work to this filter alone."""
        table = self._matcher.table
        guide = Guide(table, self._matcher.stop_tokens)
        try:
            yield guide
        except TooComplexError:
            self._overruns += OVERRUN_ALLOWANCE
        finally:
            if guide.walker.fuel_spent > table.fuel_per_mask:
                self._overruns += guide.walker.fuel_spent / table.fuel_per_mask
            self._note_due()

    def _catch_up(self, output: _Output, guide: Guide) -> _Stage:
        while self._stages[-1].due <= output.length:
            self._stages.append(self._next_stage(self._stages[-1], output, guide))
        return self._stages[-1]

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
        """Return the stage at the length `stage.due`."""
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
        if table.is_finished(state):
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
    """Return whether the latest loops came so close together that little else lies between."""
    if len(catches) < _TOLERATED_CATCHES:
        return False
    # Each item is a loop, and at most as much again.
    return length - catches[0] <= 2 * _TOLERATED_CATCHES * repeat.span
