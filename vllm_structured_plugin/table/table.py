"""The mask table: every state and mask that any request has met, within one byte budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from vllm_structured_plugin.errors import MatchError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.table import indexing
from vllm_structured_plugin.table.ids import StateId
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import calls, masks, threads, tokens
from vllm_structured_plugin.table.kernels.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.table.kernels.jit import bound
from vllm_structured_plugin.table.limits import (
    FORGIVEN_OVERRUNS,
    FUEL_PER_MS,
    TOO_COMPLEX,
    TOO_LARGE,
)
from vllm_structured_plugin.vocabulary import Vocabulary

Result = TypeVar("Result")


class SavedState(NamedTuple):
    """A state that outlives the table's contents: its sets, each after those it returns to."""

    origin: int  # where its program was
    sets: dict[int, Any]


class ByteRange(NamedTuple):
    """Bytes that a state can read, and the instruction that reads them."""

    address: int
    role: int
    low: int
    high: int


class Holder(Protocol):
    def save(self) -> None:
        """The table is about to be emptied: save your state, and forget every state."""


class Table:
    """Owned by one thread. When it is full it is emptied, and live requests move back in."""

    def __init__(self, vocabulary: Vocabulary, size_bytes: int, mask_budget_ms: float) -> None:
        self.vocabulary = vocabulary
        self.tokens, shortcut_rows = indexing.index(vocabulary)
        memory = at.create(size_bytes + shortcut_rows.nbytes * 3 // 2)
        self.arena = at.Arena(*memory[:3], memory[3][0])
        self.fuel_per_mask = int(min(mask_budget_ms, 1e9) * FUEL_PER_MS)
        self.fuel = self.fuel_per_mask * FORGIVEN_OVERRUNS
        self.generation = 0
        self._pool_used = memory[3]["pool_used"]  # a view: the record's attributes are slow
        self._progress = memory[3]["progress"]
        self.holders: WeakSet[Holder] = WeakSet()
        self.pool = memoryview(self.arena.pool)  # indexes faster than the array
        self._sets = memoryview(self.arena.sets)
        self._fixed = at.RESERVED + shortcut_rows.size
        self.arena.pool[at.RESERVED : self._fixed] = shortcut_rows.ravel()

        arena, often, longs = self.arena, (memory, self.tokens, self.fuel), np.zeros(1, np.int64)
        self.advance = bound(calls.advance, often, 0, 0)
        self.is_steered = bound(calls.is_steered, often, 0, 0)
        self.syntax_bytes = bound(calls.syntax_bytes, often, 0, 0)
        self.fill = bound(calls.fill, often, longs[None], shortcut_rows, arena.slots, 0)
        self.step = bound(calls.step, (memory, self.fuel), 0, 0)
        self.tokens_needed = bound(calls.cost, often, 0)
        self._all_but = bound(masks.all_but, (arena, self.tokens, tokens.ALL_TOKENS), longs)
        self._intern = bound(calls.intern, (memory, self.fuel), longs)
        self._start = bound(calls.start, (memory, self.fuel), 0, 0)
        self._state_of = bound(calls.state_of, (memory, self.fuel), 0)
        self._opened = bound(calls.opened, (memory, self.fuel), 0)
        self.clear()

    def clear(self) -> None:
        for holder in list(self.holders):
            holder.save()
        self.holders.clear()
        scratch = self.arena.scratch
        scratch.pool_used, scratch.sets_used, scratch.set_count = self._fixed, at.THREADS, 0
        self.arena.slots.fill(0)
        self.generation += 1
        self._origins: dict[bytes, int] = {}
        self._starts: dict[tuple[bytes, frozenset[int]], int] = {}
        self._end_sets: dict[frozenset[int], int] = {}
        self._free_masks: dict[tuple[int, ...], int] = {}
        self.anything = self.all_but(())

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do some work for one request. It must look its states up anew each time it is called."""
        for last_try in (False, True):
            try:
                return work()
            except TooComplexError:
                raise MatchError(TOO_COMPLEX) from None
            except ArenaFullError:
                self.clear()
                if last_try:
                    break
        raise MatchError(TOO_LARGE)

    def start(self, program: Program, ends: frozenset[int]) -> int:
        key = program.identity, ends
        if key not in self._starts:
            if ends not in self._end_sets:
                bottom = [word for end in sorted(ends) for word in (at.AT_END_TOKEN << 32, end)]
                self._end_sets[ends] = self._intern(np.array(bottom, np.int64))
            entry = self._load(program) + program.entry
            self._starts[key] = self._start(entry, self._end_sets[ends])
        return self._starts[key]

    def all_but(self, forbidden: tuple[int, ...]) -> int:
        if forbidden not in self._free_masks:
            known = [token for token in forbidden if 0 <= token < len(self.vocabulary.pieces)]
            mask = self._all_but(np.array(known, np.int64))
            self._free_masks[forbidden] = mask
        return self._free_masks[forbidden]

    def status(self, state: StateId) -> int:
        """INCOMPLETE, COMPLETE or FINISHED."""
        return self.pool[state + at.STATUS]

    @property
    def requests_filled(self) -> int:
        """After `fill` has raised: how many of its requests got their rows."""
        return int(self._progress[0])

    def is_large(self, program: Program) -> bool:
        """Whether the program alone takes a sixteenth of the table."""
        return 16 * len(program.code) > self.pool.nbytes

    def byte_ranges(self, state: StateId) -> Iterator[ByteRange]:
        pool = self.pool
        for place in self._members(self._opened(state))[::2].tolist():
            here = place >> 32
            role, more = pool[here + op.OP], here >= at.RESERVED
            while more:
                yield ByteRange(here, role, pool[here + op.A], pool[here + op.B])
                here += op.WIDTH
                more = pool[here + op.OP] == op.ALSO

    def save(self, state: int, program: Program) -> SavedState:
        sets, names = {}, [self.pool[state + at.SET]]
        for name in names:
            if name and name not in sets:
                sets[name] = self._members(name).tolist()
                names.extend(place & threads.LOW_HALF for place in sets[name][::2])
        return SavedState(self._origins.get(program.identity, 0), dict(sorted(sets.items())))

    def restore(self, saved: SavedState, program: Program) -> int:
        shift, renamed = self._load(program) - saved.origin, {0: 0}
        for name, old in saved.sets.items():
            new = list(old)
            for index in range(0, len(old), 2):
                here, below = old[index] >> 32, old[index] & threads.LOW_HALF
                new[index] = (here if here < at.RESERVED else here + shift) << 32 | renamed[below]
            renamed[name] = self._intern(np.array(new, np.int64))
        return self._state_of(renamed[name])

    def _members(self, name: int) -> Any:
        start = name + at.THREADS
        return self._sets[start : start + 2 * self._sets[name + at.SIZE]]

    def _load(self, program: Program) -> int:
        if program.identity not in self._origins:
            code, start = np.frombuffer(program.code, np.int32), int(self._pool_used[0])
            end = start + len(code)
            if end >= len(self.arena.pool):
                raise ArenaFullError
            self.arena.pool[start:end] = code
            self.arena.pool[end] = op.FAIL  # so that what follows is never read as an ALSO
            self._pool_used[0] = end + 1
            self._origins[program.identity] = start
        return self._origins[program.identity]
