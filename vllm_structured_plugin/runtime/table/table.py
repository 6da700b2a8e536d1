"""The mask table: every state and mask that any request has met, within a fixed amount of memory.

It is a lazy DFA, like RE2's. A program (`program/instructions.py`) is a non-deterministic
automaton, so after some bytes it is in a set of threads. Each set that turns up is stored once, as
a state, whose id is where it lies. Requests with the same program and stop tokens therefore meet
the same states, and whatever is computed for a state is computed once for all of them:

- A transition, the state after a byte, is computed when it is first tried. The threads that can
  read the byte move on, and their epsilon closure is the next state.
- A mask, the tokens that a state allows, is computed by walking the vocabulary's trie alongside the
  state. Where most tokens are allowed, a shortcut or a slice vouches for them, and only the rest
  are walked. The mask is stored as its differences from a row that all masks share.

A program is loaded when a thread first comes to it, so a list of tools costs only those that are
called, and a rule that many programs import lies in the table once.

Nothing is freed singly. When the memory is full the table is cleared, and every id dies. Each
holder of a state first saves it as a `SavedState`, and restores it when it next needs it.

Kernels count their work as fuel. A call that runs out raises TooComplexError, which ends one
request and leaves the table valid. `kernels/__init__.py` says where each step is done.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar, cast
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.table import indexing, saving
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.ids import (
    DEAD,
    NO_MASK,
    NO_SET,
    NO_STATE,
    MaskId,
    SetId,
    StateId,
)
from vllm_structured_plugin.runtime.table.kernels import calls, crossings, outbox, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import ArenaFullError, TooComplexError
from vllm_structured_plugin.runtime.table.kernels.data.handle import HANDLE_WORDS, Contents
from vllm_structured_plugin.runtime.table.kernels.data.scratch import THREAD_WORDS
from vllm_structured_plugin.runtime.table.kernels.outbox import Outbox
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import Callback, pointer_to
from vllm_structured_plugin.runtime.table.kernels.support.jit import compiled
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.limits import (
    FUEL_PER_MS,
    OVERRUN_ALLOWANCE,
    TOO_COMPLEX,
    TOO_LARGE,
)
from vllm_structured_plugin.runtime.table.loader import Loader
from vllm_structured_plugin.runtime.table.saving import SavedState

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# See `calls.fill`.
Fill: TypeAlias = Callable[[NDArray[np.int64], Outbox, int, int], tuple[int, int, int, int]]

_MAX_WORK_LIMIT_MS = 1e9  # as good as none, and its fuel still fits in 64 bits
_USUAL_SET_COUNT = 64  # more than most states reach


class ByteRange(NamedTuple):
    """Bytes that a state can read, and the instruction that reads them."""

    address: Address
    role: int
    low: int
    high: int


class Holder(Protocol):
    def save(self) -> None:
        """The table is about to be cleared: save your state, and forget every id."""


class Table:
    """Owned by one thread.

    Whatever adds to the table may raise ArenaFullError or TooComplexError: see `attempt`.
    """

    # These are the kernels of `calls.py` themselves, since a method would add to every call.
    # They do not keep the table alive, so whoever keeps one must keep the table too.
    advance: Callable[[StateId, int], StateId]
    advance_outside_scopes: Callable[[StateId, int], StateId]
    advance_unwatched: Callable[[StateId, int, int], StateId]
    step: Callable[[StateId, int], StateId]
    free_characters: Callable[[StateId], int]
    room: Callable[[StateId], int]
    is_steered: Callable[[StateId, int], bool]
    syntax_bytes: Callable[[StateId, int], int]
    tokens_needed: Callable[[StateId], int]
    fill: Fill

    def __init__(self, vocabulary: Vocabulary, size_bytes: int, mask_budget_ms: float) -> None:
        self.vocabulary = vocabulary
        self.fuel_per_mask = int(min(mask_budget_ms, _MAX_WORK_LIMIT_MS) * FUEL_PER_MS)
        self.fuel = self.fuel_per_mask * OVERRUN_ALLOWANCE  # for one call, or one request of `fill`
        self.generation = 0  # an id is valid while this stays the same
        self.holders: WeakSet[Holder] = WeakSet()  # each is told once, of the next clearing
        self._companions: dict[object, object] = {}

        self._tokens, rows = indexing.index(vocabulary)
        self.row_count = len(rows)  # that masks are stored as differences from
        # With the slots' share of them, so that the rows take nothing from `size_bytes`.
        self._memory = at.create(size_bytes + rows.nbytes * 9 // 8)
        self._rows_end = at.RESERVED + rows.size
        self._memory.pool[at.RESERVED : self._rows_end] = rows.ravel()
        # Python indexes these views faster than the arrays or the record.
        self.pool = self._memory.pool.data  # others only read it
        self._sets = self._memory.wide.data
        self._requests_filled = self._memory.scratch["requests_filled"]
        self._fuel_left = self._memory.scratch["fuel"].data

        # These hold ids, so they die when the table is cleared.
        self._loader = Loader(self._memory)
        self._starts: dict[tuple[bytes, SetId], StateId] = {}
        self._end_sets: dict[bytes, SetId] = {}
        self._latest_stop_tokens: frozenset[int] | None = None
        self._latest_end_set = NO_SET
        self._free_masks: dict[tuple[int, ...], MaskId] = {}

        # With no room for records, its one mask is written as a whole row.
        self._for_one_row = Outbox(
            words=np.zeros(0, np.int32),
            marks=np.array([0, 0, 0, outbox.NO_EPOCH], np.int64),
            ids=np.zeros(1, np.int32),
            own_rows=np.zeros((1, vocabulary.words), np.int32),
        )
        self._bind_import = Callback(self._loader.bind_import)  # kernels hold only its address
        self._memory.scratch["bind_import"] = pointer_to(self._bind_import)
        self._behind_handle = np.zeros(HANDLE_WORDS, np.int64)
        contents = Contents(self._memory, self._tokens, self.fuel)
        calls.set_handle(self._behind_handle.ctypes.data, contents)
        self._bind_kernels()
        self.clear()

    def clear(self) -> None:
        for holder in list(self.holders):
            holder.save()
        self.holders.clear()
        self._companions.clear()
        scratch = self._memory.scratch
        scratch["pool_used"] = self._rows_end
        scratch["set_count"] = 0
        self._memory.slots.fill(NO_SET)
        self.generation += 1
        self._loader.clear()
        self._starts.clear()
        self._end_sets.clear()
        self._latest_stop_tokens = None
        self._free_masks.clear()

    def companion(self, make: Callable[[Table], Result]) -> Result:
        """One object of that kind for all requests. It may hold ids, since a clear drops it."""
        if make not in self._companions:
            self._companions[make] = make(self)
        return cast("Result", self._companions[make])

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do some work for one request, and once more in a cleared table if it did not fit.

        So the work must look its states up anew each time. Raises MatchError if it cannot be done.
        """
        for _ in range(2):
            try:
                return work()
            except TooComplexError:
                raise MatchError(TOO_COMPLEX) from None
            except ArenaFullError:
                self.clear()
        raise MatchError(TOO_LARGE)

    def start(self, program: Program, stop_tokens: frozenset[int]) -> StateId:
        """The state before the first byte of an output that one of the tokens `ends` will end."""
        end_set = self._end_set(stop_tokens)
        key = program.identity, end_set
        if key not in self._starts:
            entry = self._loader.entry_of(program)
            self._starts[key] = self._start(entry, end_set)
        return self._starts[key]

    def write_mask(self, state: StateId, tokens_left: int, bitmask: Bitmask) -> None:
        self.put_mask(state, tokens_left, self._for_one_row)
        bitmask[:] = self._for_one_row.own_rows[0]

    def put_mask(self, state: StateId, tokens_left: int, out: Outbox) -> None:
        """As its first row."""
        assert state != DEAD, "no output is in that state"
        plan = np.zeros((1, calls.DRAFTS), np.int64)
        plan[0, calls.STATE] = state
        plan[0, calls.TOKENS_LEFT] = tokens_left
        self.fill(plan, out, 0, self.fuel)

    def all_but(self, forbidden: tuple[int, ...]) -> MaskId:
        if not forbidden:
            return NO_MASK
        if forbidden not in self._free_masks:
            known = [token for token in forbidden if self._is_token(token)]
            self._free_masks[forbidden] = self._all_but(np.array(known, np.int64))
        return self._free_masks[forbidden]

    def status(self, state: StateId) -> int:
        """INCOMPLETE, COMPLETE or FINISHED. DEAD has none."""
        return self.pool[state + at.STATUS]

    @property
    def requests_filled(self) -> int:
        """After `fill` has raised: how many of its requests got their rows."""
        return int(self._requests_filled[0])

    @property
    def fuel_spent(self) -> int:
        """By the latest call. After `fill` has raised: by the request that got no rows."""
        return self.fuel - self._fuel_left[0]

    def byte_ranges(self, state: StateId) -> Iterator[ByteRange]:
        pool = self.pool
        for frame in self._words(self._expanded(state))[::THREAD_WORDS]:
            address = threads.address_of(frame)
            if at.is_marker(address):
                continue
            role = pool[address + op.OP]
            while address != op.NO_ADDRESS:
                yield ByteRange(address, role, pool[address + op.A], pool[address + op.B])
                address = op.next_range(pool, address)

    def only_range(self, state: StateId) -> Address:
        """The address of the one range in `byte_ranges`. NO_ADDRESS if there are more, or none."""
        readers = self._expanded(state)
        if self._sets[readers + at.SIZE] != 1:
            return op.NO_ADDRESS
        address = threads.address_of(self._sets[readers + at.THREADS])
        is_only = not at.is_marker(address) and op.next_range(self.pool, address) == op.NO_ADDRESS
        return address if is_only else op.NO_ADDRESS

    def crossing_tokens(self, state: StateId) -> list[int]:
        """See `crossings.py`."""
        listed = self._crossing_list(state)
        if listed == crossings.NO_LIST:
            return []
        first = listed + at.LIST_TOKENS
        return self.pool[first : first + self.pool[listed + at.LIST_LENGTH]].tolist()

    def set_of(self, state: StateId) -> SetId:
        return SetId(self.pool[state + at.SET])

    def distance(self, state: StateId) -> int:
        """The bytes in its shortest completion, if the program has its distances."""
        return self._sets[self.set_of(state) + at.DISTANCE]

    def is_in_scope(self, set_id: SetId, kinds: int = at.IN_SCOPE) -> bool:
        return bool(self._sets[set_id + at.WITHIN] & kinds)

    def readers_of(self, state: StateId) -> list[Thread]:
        """Its threads, once each has gone on to what it reads."""
        return self.threads_of(self._expanded(state))

    def threads_of(self, set_id: SetId) -> list[Thread]:
        words = self._words(set_id)
        return [
            Thread(threads.address_of(frame), threads.callers_of(frame), register)
            for frame, register in zip(words[::THREAD_WORDS], words[1::THREAD_WORDS], strict=True)
        ]

    def state_of(self, members: Iterable[Thread]) -> StateId:
        """Of some of a state's threads."""
        words = []
        for address, callers, register in members:
            words += [threads.frame(address, callers), register]
        return self._state_of(self._intern(np.array(words, np.int64))) if words else DEAD

    def save(self, state: StateId) -> SavedState:
        room = _USUAL_SET_COUNT
        while True:
            set_ids = np.empty(room, np.int64)
            count = self._reachable_sets(state, set_ids)
            if count < room:
                return saving.save(self._memory.wide, self._loader, set_ids[:count])
            room *= _USUAL_SET_COUNT

    def restore(self, saved: SavedState) -> StateId:
        new_ids = np.empty(1 + len(saved.sizes), np.int64)
        return self._restore(saved.sizes, saved.words(self._loader), new_ids)

    def _is_token(self, token: int) -> bool:
        return 0 <= token < len(self.vocabulary.pieces)

    def _words(self, set_id: SetId) -> list[int]:
        """The set's threads as they are stored: a frame and a register for each."""
        start = set_id + at.THREADS
        return self._sets[start : start + THREAD_WORDS * self._sets[set_id + at.SIZE]].tolist()

    def _end_set(self, stop_tokens: frozenset[int]) -> SetId:
        if stop_tokens is not self._latest_stop_tokens:  # most requests share one object
            self._latest_end_set = self._intern_stop_tokens(stop_tokens)
            self._latest_stop_tokens = stop_tokens
        return self._latest_end_set

    def _intern_stop_tokens(self, stop_tokens: frozenset[int]) -> SetId:
        # Kernels set the bit of each stop token, so it has to lie within a row.
        tokens = sorted(filter(self._is_token, stop_tokens))
        key = np.array(tokens, np.int32).tobytes()  # a client's set would outweigh its words here
        if key not in self._end_sets:
            words = []
            for end in tokens:
                words += [threads.frame(at.AT_STOP_TOKEN, NO_SET), end]
            self._end_sets[key] = self._intern(np.array(words, np.int64))
        return self._end_sets[key]

    def _bind_kernels(self) -> None:
        """Compile them, or load them from disk. The arguments here are examples of their types."""
        words = np.zeros(0, np.int64)
        plan = np.zeros((0, calls.DRAFTS), np.int64)
        self.advance = self._bind(calls.advance, NO_STATE, 0)
        self.advance_outside_scopes = self._bind(calls.advance_outside_scopes, NO_STATE, 0)
        self.free_characters = self._bind(calls.free_characters, NO_STATE)
        self.advance_unwatched = self._bind(calls.advance_unwatched, NO_STATE, 0, 0)
        self.room = self._bind(calls.room_of, NO_STATE)
        self.step = self._bind(calls.step, NO_STATE, 0)
        self.is_steered = self._bind(calls.is_steered, NO_STATE, 0)
        self.syntax_bytes = self._bind(calls.syntax_bytes, NO_STATE, 0)
        self.tokens_needed = self._bind(calls.tokens_needed, NO_STATE)
        self.fill = self._bind(calls.fill, plan, self._for_one_row, 0, 0)
        self._all_but = self._bind(calls.all_but, words)
        self._start = self._bind(calls.start, op.NO_ADDRESS, NO_SET)
        self._intern = self._bind(calls.intern, words)
        self._state_of = self._bind(calls.state_of, NO_SET)
        self._crossing_list = self._bind(calls.crossing_list, NO_STATE)
        self._reachable_sets = self._bind(calls.reachable_sets, NO_STATE, words)
        self._restore = self._bind(calls.restore, words, words, words)
        self._expanded = self._bind(calls.expanded, NO_STATE)

    def _bind(
        self,
        function: Callable[Concatenate[int, Parameters], Result],
        *examples: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Callable[Parameters, Result]:
        handle = self._behind_handle.ctypes.data
        return partial(compiled(function, handle, *examples, **keywords), handle)
