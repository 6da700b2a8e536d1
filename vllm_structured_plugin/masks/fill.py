"""Fills the masks of one step: plan the rows, look the masks up, copy them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_structured_plugin.masks import batch
from vllm_structured_plugin.masks.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.masks.bits import allows, set_bit
from vllm_structured_plugin.masks.buffers import Buffer, Buffers
from vllm_structured_plugin.masks.cursor import Cursor
from vllm_structured_plugin.masks.table import TOO_COMPLEX, TOO_LARGE, Table
from vllm_structured_plugin.masks.table_cursor import TableCursor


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
        spans = [(0, len(step.cursors), False)]
        while spans:
            first, end, after_clearing = spans.pop()
            try:
                self._fill_span(step, first, end, buffer)
            except TooComplexError:
                culprit = int(self._table.progress[0]) + first
                step.cursors[culprit].failure = TOO_COMPLEX
                spans.append((first, end, after_clearing))
            except ArenaFullError:
                self._table.clear()
                middle = (first + end) // 2
                if middle > first:
                    spans += [(middle, end, False), (first, middle, False)]
                else:
                    step.cursors[first].failure = TOO_LARGE if after_clearing else None
                    spans.append((first, end, True))
        return buffer

    def _fill_span(self, step: Step, first: int, end: int, buffer: Buffer) -> None:
        table, stride = self._table, self.stride
        if buffer.generation != table.generation:
            buffer.held.fill(0)
            buffer.generation = table.generation
        plan, elsewhere = self._plan(step, first, end)
        out, held = buffer.rows, buffer.held
        if first:
            out, held = out[first * stride :], held[first * stride :]
        misses, most_spent, self.table_bytes = table.fill(plan, out, held, table.anything)
        self.misses += misses
        if most_spent > (allowance := table.fuel_per_mask * stride):
            for index in np.flatnonzero(plan[:, batch.SPENT] > allowance):
                step.cursors[first + index].overran(TOO_COMPLEX)
        for index in elsewhere:
            rows = slice(index * stride, (index + 1) * stride)
            buffer.held[rows] = 0
            reasoning = step.reasoning.get(index, Reasoning())
            self._fill_one(step.cursors[index], step.drafts[index], reasoning, buffer.rows[rows])

    def _plan(self, step: Step, first: int, end: int) -> tuple[Any, list[int]]:
        """The kernel's input, and the requests that it will leave out."""
        table, width = self._table, self.stride - 1
        lines: list[int] = []
        elsewhere = []
        for index in range(first, end):
            cursor, drafts = step.cursors[index], step.drafts[index]
            state = cursor.state
            if cursor.failure or not state:
                state = self._enter(cursor, index - first)
                if not state:
                    elsewhere.append(index)
            lines += (state, cursor.room, 0, 0, 0, 0)
            lines += drafts if len(drafts) == width else (*drafts, *self._padding)[:width]
        plan = np.array(lines, np.int64).reshape(end - first, -1)
        for index, (first_fed, first_masked, forbidden) in step.reasoning.items():
            if first <= index < end and plan[index - first, batch.STATE]:
                free = first_fed, first_masked, table.all_but(forbidden)
                plan[index - first, batch.FIRST_FED : batch.FREE_MASK + 1] = free
        return plan, elsewhere

    def _enter(self, cursor: Cursor, progress: int) -> int:
        if cursor.failure or not isinstance(cursor, TableCursor):
            return 0
        self._table.progress[0] = progress
        return cursor.enter()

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
        if self._engine_budget_s and time.thread_time() - started > self._engine_budget_s * filled:
            cursor.overran(TOO_COMPLEX)
        rows[0 if cursor.failure else filled :] = -1
