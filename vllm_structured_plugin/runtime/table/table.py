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

Other code sees a state through its view (`views.py`), and walks states with a `Walker`.

Kernels count their work as fuel. A call that runs out raises TooComplexError, which ends one
request and leaves the table valid. `kernels/__init__.py` says where each step is done.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.table import indexing, saving
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.id_cache import IdCache
from vllm_structured_plugin.runtime.table.ids import (
    DEAD,
    NO_MASK,
    NO_SET,
    NO_STATE,
    MaskId,
    SetId,
    StateId,
)
from vllm_structured_plugin.runtime.table.kernels import calls, crossings, named, outbox, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.handle import HANDLE_WORDS, Contents
from vllm_structured_plugin.runtime.table.kernels.data.scratch import THREAD_WORDS
from vllm_structured_plugin.runtime.table.kernels.outbox import Outbox
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import Callback, pointer_to
from vllm_structured_plugin.runtime.table.kernels.support.jit import compiled
from vllm_structured_plugin.runtime.table.kernels.threads import CALLERS_BITS, Thread
from vllm_structured_plugin.runtime.table.limits import (
    FUEL_PER_MS,
    OVERRUN_ALLOWANCE,
    TOO_COMPLEX,
    TOO_LARGE,
    TableFullError,
    TooComplexError,
)
from vllm_structured_plugin.runtime.table.loader import Loader
from vllm_structured_plugin.runtime.table.saving import SavedState
from vllm_structured_plugin.runtime.table.token_trie import TokenTrie
from vllm_structured_plugin.runtime.table.views import view_of

Parameters = ParamSpec("Parameters")
Key = TypeVar("Key")
Result = TypeVar("Result")
# See `calls.fill`.
Fill: TypeAlias = Callable[[NDArray[np.int64], Outbox, int, int], tuple[int, int, int, int]]

_MAX_WORK_LIMIT_MS = 1e9  # as good as none, and its fuel still fits in 64 bits
_MAX_RANGES = 2**18  # that one state can read
_USUAL_SET_COUNT = 64  # more than most states reach
_CALLERS_END = 1 << CALLERS_BITS
_new_thread: Callable[[tuple[int, int, int]], Thread] = partial(tuple.__new__, Thread)


class Cache(Protocol):
    def clear(self) -> None: ...


class Holder(Protocol):
    def save(self) -> None:
        """Save your state and forget every id, since the table is about to be cleared."""


class Table:
    """One thread owns it.

    Whatever adds to the table may raise TableFullError or TooComplexError: see `attempt`.
    """

    # These are the kernels of `calls.py` themselves, since a method would add to every call.
    # They do not keep the table alive, so whoever keeps one must keep the table too.
    advance: Callable[[StateId, int], StateId]
    advance_outside_scopes: Callable[[StateId, int], StateId]
    advance_if_new: Callable[[int, StateId, int], StateId]
    skip: Callable[[StateId, NDArray[np.int64], NDArray[np.int64]], tuple[int, StateId, int]]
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
        self.trie = vocabulary.index(TokenTrie)
        self._caches: WeakValueDictionary[int, Cache] = WeakValueDictionary()
        self._is_attempting = False

        self._tokens, rows = vocabulary.index(indexing.build)
        self.row_count = len(rows)  # that masks are stored as differences from
        skipping_code = named.skipping_code(max(map(len, vocabulary.pieces)))
        fixed = np.concatenate([rows.ravel(), skipping_code], dtype=np.int32)
        # With the slots' share of them, so that these words take nothing from `size_bytes`.
        self._memory = at.create(size_bytes + fixed.nbytes * 9 // 8)
        self._fixed_end = at.RESERVED + len(fixed)
        self._memory.pool[at.RESERVED : self._fixed_end] = fixed
        self._memory.scratch["skipping_end"] = self._fixed_end - op.WIDTH
        # Python indexes these views faster than the arrays or the record.
        self._pool = self._memory.pool.data
        self._ranges = np.empty(_MAX_RANGES, np.int64)
        self._ranges_view = self._ranges.data
        self._sets = self._memory.wide.data
        self._requests_filled = self._memory.scratch["requests_filled"]
        self._fuel_left = self._memory.scratch["fuel"].data

        # These hold ids, so they die when the table is cleared.
        self._loader = Loader(self._memory)
        self._starts: dict[tuple[bytes, SetId], StateId] = {}
        self._stop_sets: dict[bytes, SetId] = {}
        self._latest_stop_tokens: frozenset[int] | None = None
        self._latest_stop_set = NO_SET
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
        self.views = self.new_cache(partial(view_of, self._packed_ranges, self.step))
        self.clear()

    def clear(self) -> None:
        for holder in list(self.holders):
            holder.save()
        self.holders.clear()
        for cache in list(self._caches.values()):
            cache.clear()
        scratch = self._memory.scratch
        scratch["pool_used"] = self._fixed_end
        scratch["set_count"] = 0
        self._memory.slots.fill(NO_SET)
        self.generation += 1
        self._loader.clear()
        self._starts.clear()
        self._stop_sets.clear()
        self._latest_stop_tokens = None
        self._free_masks.clear()

    def new_cache(
        self, compute: Callable[[Key], Result], max_size: int = 2**15
    ) -> IdCache[Key, Result]:
        """Return a memo that may hold ids, since the table will empty it when they die."""
        cache = IdCache(compute, max_size)
        self._caches[id(cache)] = cache
        return cache

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do some work for one request, and once more in a cleared table if it did not fit.

        So the work must look its states up anew each time. Raises MatchError if it cannot be done.
        """
        if self._is_attempting:  # the outer work holds ids, so it has to start again as well
            return work()
        for _ in range(2):
            self._is_attempting = True
            try:
                return work()
            except TooComplexError:
                raise MatchError(TOO_COMPLEX) from None
            except TableFullError:
                self.clear()
            finally:
                self._is_attempting = False
        raise MatchError(TOO_LARGE)

    def start(self, program: Program, stop_tokens: frozenset[int]) -> StateId:
        """Return the state before the first byte of an output."""
        stop_set = self._stop_set(stop_tokens)
        key = program.identity, stop_set
        if key not in self._starts:
            entry = self._loader.entry_of(program)
            self._starts[key] = self._start(entry, stop_set)
        return self._starts[key]

    def write_mask(self, state: StateId, tokens_left: int, bitmask: Bitmask) -> None:
        self.put_mask(state, tokens_left, self._for_one_row)
        bitmask[:] = self._for_one_row.own_rows[0]

    def put_mask(self, state: StateId, tokens_left: int, out: Outbox) -> None:
        """Make the mask the first row of the outbox."""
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

    def is_complete(self, state: StateId) -> bool:
        return self._pool[state + at.STATUS] != at.INCOMPLETE

    def is_finished(self, state: StateId) -> bool:
        """Return whether a stop token has come."""
        return self._pool[state + at.STATUS] == at.FINISHED

    def named_tokens(self, state: StateId) -> list[range]:
        """Return the ids that the state's threads read as whole tokens."""
        pool = self._pool
        if not pool[state + at.FLAGS] & at.NAMES_TOKENS:
            return []
        return [
            range(pool[thread.address + op.A], pool[thread.address + op.B] + 1)
            for thread in self.threads_of(self.set_of(state))
            if op.reads_a_token(self.opcode(thread))
        ]

    def before_token(self, state: StateId, token: int) -> StateId:
        """Return the state from which to `step` through a token. Mostly it is the same one."""
        names_tokens = self._pool[state + at.FLAGS] & at.NAMES_TOKENS
        return self._before_token(state, token) if names_tokens else state

    def may_end_entry(self, state: StateId) -> bool:
        """Return whether an entry that is not loose may end here."""
        return bool(self._pool[state + at.FLAGS] & at.AT_ENTRY_END)

    @property
    def requests_filled(self) -> int:
        """The number of requests that got their rows before `fill` raised."""
        return int(self._requests_filled[0])

    @property
    def fuel_spent(self) -> int:
        """The fuel that the latest call took. If `fill` raised, only its last request counts."""
        return self.fuel - self._fuel_left[0]

    def crossing_tokens(self, state: StateId) -> list[int]:
        """Return the allowed tokens that run on into a new entry: see `crossings.py`."""
        listed = self._crossing_list(state)
        if listed == crossings.NO_LIST:
            return []
        first = listed + at.LIST_TOKENS
        return self._pool[first : first + self._pool[listed + at.LIST_LENGTH]].tolist()

    def set_of(self, state: StateId) -> SetId:
        return SetId(self._pool[state + at.SET])

    def distance(self, state: StateId) -> int:
        """Return the bytes in the shortest completion. The program must have its distances."""
        return self._sets[self.set_of(state) + at.DISTANCE]

    def is_in_scope(self, set_id: SetId, *, or_loose: bool = False) -> bool:
        kinds = at.IN_SCOPE | at.IN_LOOSE_SCOPE if or_loose else at.IN_SCOPE
        return bool(self._sets[set_id + at.WITHIN] & kinds)

    def opcode(self, thread: Thread) -> int:
        """Return 0 for a thread that has left the program."""
        return self._pool[thread.address + op.OP]

    def operand(self, thread: Thread) -> int:
        return self._pool[thread.address + op.A]

    def next_opcode(self, thread: Thread) -> int:
        return self._pool[op.next_address(self._pool, thread.address) + op.OP]

    def readers_of(self, state: StateId) -> list[Thread]:
        """Return the state's threads, once each has gone on to what it reads."""
        return self.threads_of(self._expanded(state))

    def threads_of(self, set_id: SetId) -> list[Thread]:
        # Each new state in a scope comes here, so no Python function is called for a thread.
        sets = self._sets
        first = set_id + at.THREADS
        return [
            _new_thread((sets[word] >> CALLERS_BITS, sets[word] % _CALLERS_END, sets[word + 1]))
            for word in range(first, first + THREAD_WORDS * sets[set_id + at.SIZE], THREAD_WORDS)
        ]

    def state_of(self, members: Iterable[Thread]) -> StateId:
        """Return the state that has just these threads, which are some of another state's."""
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

    def _packed_ranges(self, state: StateId) -> list[int]:
        return self._ranges_view[: self._byte_ranges(state, self._ranges)].tolist()

    def _is_token(self, token: int) -> bool:
        return 0 <= token < len(self.vocabulary.pieces)

    def _stop_set(self, stop_tokens: frozenset[int]) -> SetId:
        if stop_tokens is not self._latest_stop_tokens:  # most requests share one object
            self._latest_stop_set = self._intern_stop_tokens(stop_tokens)
            self._latest_stop_tokens = stop_tokens
        return self._latest_stop_set

    def _intern_stop_tokens(self, stop_tokens: frozenset[int]) -> SetId:
        # Kernels set the bit of each stop token, so it has to lie within a row.
        tokens = sorted(filter(self._is_token, stop_tokens))
        key = np.array(tokens, np.int32).tobytes()  # a client's set would outweigh its words here
        if key not in self._stop_sets:
            words = []
            for end in tokens:
                words += [threads.frame(at.AT_STOP_TOKEN, NO_SET), end]
            self._stop_sets[key] = self._intern(np.array(words, np.int64))
        return self._stop_sets[key]

    def _bind_kernels(self) -> None:
        """Compile them, or load them from disk. The arguments here are examples of their types."""
        words = np.zeros(0, np.int64)
        plan = np.zeros((0, calls.DRAFTS), np.int64)
        self.advance = self.bind(calls.advance, NO_STATE, 0)
        self.advance_outside_scopes = self.bind(calls.advance_outside_scopes, NO_STATE, 0)
        self.free_characters = self.bind(calls.free_characters, NO_STATE)
        self.advance_if_new = self.bind(calls.advance_if_new, 0, NO_STATE, 0)
        self.skip = self.bind(calls.skip, NO_STATE, words, words)
        self.room = self.bind(calls.room_of, NO_STATE)
        self.step = self.bind(calls.step, NO_STATE, 0)
        self.is_steered = self.bind(calls.is_steered, NO_STATE, 0)
        self.syntax_bytes = self.bind(calls.syntax_bytes, NO_STATE, 0)
        self.tokens_needed = self.bind(calls.tokens_needed, NO_STATE)
        self.fill = self.bind(calls.fill, plan, self._for_one_row, 0, 0)
        self._before_token = self.bind(calls.before_token, NO_STATE, 0)
        self._all_but = self.bind(calls.all_but, words)
        self._start = self.bind(calls.start, op.NO_ADDRESS, NO_SET)
        self._intern = self.bind(calls.intern, words)
        self._state_of = self.bind(calls.state_of, NO_SET)
        self._crossing_list = self.bind(calls.crossing_list, NO_STATE)
        self._reachable_sets = self.bind(calls.reachable_sets, NO_STATE, words)
        self._restore = self.bind(calls.restore, words, words, words)
        self._byte_ranges = self.bind(calls.byte_ranges, NO_STATE, words)
        self._expanded = self.bind(calls.expanded, NO_STATE)

    def bind(
        self,
        function: Callable[Concatenate[int, Parameters], Result],
        *examples: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Callable[Parameters, Result]:
        """Compile an entry point, as `compiled` does, and give it this table's handle."""
        handle = self._behind_handle.ctypes.data
        return partial(compiled(function, handle, *examples, **keywords), handle)
