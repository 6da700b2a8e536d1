"""Fills the masks of one step: plan the rows, look the masks up, copy them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_structured_plugin.decoding.buffers import Buffer, Buffers
from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.table.bits import allows, set_bit
from vllm_structured_plugin.table.kernels import calls
from vllm_structured_plugin.table.kernels.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.table.limits import TOO_COMPLEX, TOO_LARGE
from vllm_structured_plugin.table.table import Table


class Reasoning(NamedTuple):
    """How a request that is still reasoning meets its constraint within this step."""

    first_fed: int = 0  # the first draft that the constraint sees
    first_masked: int = 0  # the first row that it masks
    forbidden: tuple[int, ...] = ()  # in the rows before that


class Step(NamedTuple):
    cursors: list[Cursor]
    drafts: list[Sequence[int]]
    reasoning: dict[int, Reasoning]  # by index in the step


class Filler:
    def __init__(
        self, table: Table, most_requests: int, drafts: int, engine_budget_s: float | None
    ) -> None:
        """The work of llguidance and xgrammar cannot be counted, so it is timed, if at all."""
        self.stride = drafts + 1
        self.misses = 0  # the latest step's masks that were computed, not found in the table
        self.table_bytes = 0
        self._table = table
        self._engine_budget_s = engine_budget_s
        self._buffers = Buffers(most_requests * self.stride, table.vocabulary.words)
        self._padding = (-1,) * drafts

    def fill(self, step: Step) -> Buffer:
        """Never raises for a constraint's sake. The rows of a cursor that fails allow anything,
        and it then rejects whatever is sampled."""
        buffer = self._buffers.take(len(step.cursors) * self.stride)
        self.misses = 0
        first, total, attempts = 0, len(step.cursors), 0
        while first < total:
            # If the table keeps filling at one request, see whether that one fits alone.
            end = first + 1 if attempts == 2 else total
            done, is_full = self._fill_span(step, first, end, buffer)
            first, attempts = first + done, (0 if done else attempts) + is_full
            if is_full:
                self._table.clear()
            if attempts > 2:
                _fail(step, first, TOO_LARGE)
                attempts = 0
        return buffer

    def _fill_span(self, step: Step, first: int, end: int, buffer: Buffer) -> tuple[int, bool]:
        """How many requests got their rows, and whether the table was too full for the next."""
        table, stride = self._table, self.stride
        if buffer.generation != table.generation:
            buffer.held.fill(0)
            buffer.generation = table.generation
        plan, elsewhere = self._plan(step, first, end)
        out, held = buffer.rows, buffer.held
        if first:
            out, held = out[first * stride :], held[first * stride :]
        done, is_full, most_spent = len(plan), len(plan) < end - first, table.fuel
        try:
            misses, most_spent, self.table_bytes = table.fill(plan, out, held, table.anything)
            self.misses += misses
        except ArenaFullError:
            done, is_full = table.requests_filled, True
        except TooComplexError:
            done, is_full = table.requests_filled, False
            _fail(step, first + done, TOO_COMPLEX)
        if most_spent > (allowance := table.fuel_per_mask * stride):
            for index in np.flatnonzero(plan[:, calls.SPENT] > allowance):
                step.cursors[first + index].overran(
                    plan[index, calls.SPENT] / allowance, TOO_COMPLEX
                )
        for index in elsewhere:
            if index < first + done:
                rows = slice(index * stride, (index + 1) * stride)
                buffer.held[rows] = 0
                reasoning = step.reasoning.get(index, Reasoning())
                self._fill_one(
                    step.cursors[index], step.drafts[index], reasoning, buffer.rows[rows]
                )
        return done, is_full

    def _plan(self, step: Step, first: int, end: int) -> tuple[Any, list[int]]:
        """The kernel's input for as many requests as fit the table, and those it will leave out."""
        width = self.stride - 1
        lines: list[int] = []
        elsewhere = []
        try:
            for index in range(first, end):
                cursor, drafts = step.cursors[index], step.drafts[index]
                state = cursor.state
                if (cursor.failure or not state) and not (state := _enter(cursor)):
                    elsewhere.append(index)
                if state and index in step.reasoning:
                    first_fed, first_masked, forbidden = step.reasoning[index]
                    free_mask = self._table.all_but(forbidden)
                    lines += (state, cursor.tokens_left, first_fed, first_masked, free_mask, 0)
                else:
                    lines += (state, cursor.tokens_left, 0, 0, 0, 0)
                lines += drafts if len(drafts) == width else (*drafts, *self._padding)[:width]
        except ArenaFullError:
            pass
        return np.array(lines, np.int64).reshape(-1, calls.DRAFTS + width), elsewhere

    def _fill_one(
        self, cursor: Cursor, drafts: Sequence[int], reasoning: Reasoning, rows: Any
    ) -> None:
        started, before, filled = time.thread_time(), len(cursor.tokens), 0
        for position, draft in enumerate((*drafts, -1)[: self.stride]):
            row, filled = rows[position], position + 1
            if position < reasoning.first_masked:
                row.fill(-1)
                for token in reasoning.forbidden:
                    set_bit(row, token, False)
            else:
                cursor.fill(row)
                self.misses += 1
            if not allows(row, draft) or not (
                position < reasoning.first_fed or cursor.accept([draft])
            ):
                break
        cursor.rollback(len(cursor.tokens) - before)
        if self._engine_budget_s:
            budgets = (time.thread_time() - started) / (self._engine_budget_s * filled)
            if budgets > 1:
                cursor.overran(budgets, TOO_COMPLEX)
        rows[0 if cursor.failure else filled :] = -1


def _enter(cursor: Cursor) -> int:
    if cursor.failure or not isinstance(cursor, TableCursor):
        return 0
    try:
        return cursor.enter()
    except TooComplexError:
        cursor.failure = TOO_COMPLEX
        return 0


def _fail(step: Step, index: int, cause: str) -> None:
    """With it go its twins, such as one request's samples, which would only repeat the work."""
    culprit = step.cursors[index]
    assert isinstance(culprit, TableCursor)
    for cursor in step.cursors[index:]:
        is_twin = isinstance(cursor, TableCursor) and cursor.program is culprit.program
        if is_twin and (cursor.tokens, cursor.tokens_left) == (culprit.tokens, culprit.tokens_left):
            cursor.failure = cause
