"""The memory that kernels work in, and the layout of its records.

    markers | the vocabulary's rows | skipping code | programs, sets, states and masks, as they come

`pool` is that memory as 32-bit words, and `wide` is the same memory as 64-bit words.

Records are appended, and never moved or freed, so a record's offset is its id. No record lies at
0, which therefore means "none" or "not computed yet". Every record dies when the table is cleared;
only the first three parts stay. A field is written once, by the kernel named
beside it, unless its comment says otherwise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program.instructions import WIDTH, Address
from vllm_structured_plugin.runtime.table.kernels.data.scratch import Scratch, create_scratch
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined
from vllm_structured_plugin.runtime.table.limits import TableFullError, TooComplexError

# The pool begins with markers: instructions of all zeros, at which a thread waits for ever.
MARKER = 0  # their opcode, which no program uses
AT_STOP_TOKEN = Address(WIDTH)  # the thread's register is a token that ends the output
AT_BOTTOM = Address(2 * WIDTH)  # the thread has returned from the program
AT_FINISH = Address(3 * WIDTH)  # the thread has read a stop token
RESERVED = 16 * WIDTH  # where the markers end

# A set of threads, in `wide`. `threads.intern` writes it, and stores equal sets only once. A set is
# always younger than the sets that its threads return to, so its id is higher than theirs.
# NO_SET lies among the markers, and so reads as all zeros.
SIZE = 0  # in threads
STATE = 1  # `states.state_of`: the set's state. Sets of callers usually have none.
DISTANCE = 2  # the fewest bytes that complete the output
STOP_TOKENS = 3  # the set of AT_STOP_TOKEN threads, which lies below AT_BOTTOM in every stack
REACHED_IN = 4  # the latest call of `threads.reachable` that came to it; rewritten by each
WITHIN = 5  # IN_SCOPE, IN_LOOSE_SCOPE and IN_ENTRY, if any thread or any of its callers is
THREADS = 6  # and onwards

# The symbols that a state reads are the 256 bytes and these two, one of which precedes each byte
# of a special token.
AS_MARKUP = 256  # only threads in markup or free text survive it
AS_END_MARKUP = 257  # for a token that ends the output: only threads in markup survive it

# A state, in `pool`.
CLASS_MAP = 0  # `states.class_map_of`: in `wide`; it leads to the transitions (see `classes.py`)
SET = 1  # `states.state_of`: its threads
EXPANDED = 2  # `states.expanded`: its threads once they have gone on to what they read
STATUS = 3  # `states.state_of`
MASK = 4  # `masks.mask_of`
CROSSINGS = 5  # `masks.mask_of`: its list of crossing tokens (see `crossings.py`), if it has any
FLAGS = 6  # `states.state_of`: its set's WITHIN, and the other bits below
# Where 0 is a possible value, 1 is added to it. `room.py` writes these two,
ROOM = 7  # 1 + the bytes that its JSON string is sure to have room for
CROSSING_ROOM = 8  # 1 + the least such room after a crossing token
# and `completions.py` and `steering.py` the rest.
NEXT_STEP = 9  # 1 + the next byte or token of the shortest completion
TOKENS_NEEDED = 10  # by the shortest completion, with its stop token
MAX_COMPLETION_LENGTH = 11  # 1 + a bound on the DISTANCE after any one token
NEED_BOUND = 12  # 1 + a bound on the TOKENS_NEEDED after any one token
MAX_TOKENS_NEEDED = 13  # 1 + the highest TOKENS_NEEDED after any one token
STEERED_MASKS = 14  # the newest link in its list of steered masks; rewritten for each new link
ONWARD = 15  # `states.state_of`: the state that its threads at an ENDING lead to, if it has any
STATE_SIZE = 16

# The values of STATUS.
INCOMPLETE = 0
COMPLETE = 1  # a stop token may come
FINISHED = 2  # a stop token has come

# The bits of WITHIN and FLAGS. `instructions.py` says what scopes and entries are.
IN_SCOPE = 1
IN_ENTRY = 2
AT_ENTRY_START = 4
AT_ENTRY_END = 8
IN_LOOSE_SCOPE = 16
NAMES_TOKENS = 32  # a thread reads a whole token: see `named.py`

# A list of crossing tokens, in `pool`.
LIST_LENGTH = 0
LIST_ENDS_AN_ENTRY = 1  # whether any of them does
LIST_TOKENS = 2  # and onwards

# A link in a list of steered masks, in `pool`. `steering.mask_within` writes it.
LINK_TOKENS_LEFT = 0
LINK_MASK = 1
LINK_OLDER = 2
LINK_SIZE = 3

# A mask, in `pool`. `masks.finish` writes it, and `outbox.py` rewrites the first two fields.
SENT_IN = 0  # the epoch in which it was last sent to the workers, or 0
SENT_AS = 1  # its id there
# And onwards: a record, as in `device/records.py`. Its row is one of the vocabulary's, or follows.
RECORD = 2

# The table is full when the pool is, or half of the slots are.
WORDS_PER_SLOT = 16  # so the slots take at most a sixteenth of the memory
_MAX_POOL_WORDS = 2**31 - 1  # ids are stored in 32 bits


class Arena(NamedTuple):
    pool: NDArray[np.int32]
    wide: NDArray[np.int64]
    slots: NDArray[np.int32]  # a hash table of set ids: a power of two, at most about half full
    scratch: Scratch


class Memory(NamedTuple):
    """An arena as Python holds it."""

    pool: NDArray[np.int32]
    wide: NDArray[np.int64]
    slots: NDArray[np.int32]
    scratch: NDArray[np.void]  # one SCRATCH record


def create(size_bytes: int) -> Memory:
    slot_count = _power_of_two_within(size_bytes // (4 * WORDS_PER_SLOT))
    wide_words = (size_bytes - 4 * slot_count) // 8
    if 2 * wide_words > _MAX_POOL_WORDS:
        raise ValueError(f"A mask table of {size_bytes:,} bytes is too large for 32-bit ids.")
    # Unlike `zeros`, `full` touches the pages, so no step waits for the system to map them.
    wide = np.full(wide_words, 0, np.int64)
    return Memory(
        pool=wide.view(np.int32),
        wide=wide,
        slots=np.full(slot_count, 0, np.int32),
        scratch=create_scratch(),
    )


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


@inlined
def is_marker(address: Address) -> bool:
    return address < RESERVED


@inlined
def allocate(arena: Arena, words: int) -> int:
    """Reserve space in the pool, which holds whatever was there before the last clear."""
    start = int(arena.scratch.pool_used)
    if start + words > len(arena.pool):
        raise TableFullError
    arena.scratch.pool_used = start + words
    return start


@inlined
def allocate_wide(arena: Arena, words: int) -> int:
    """Reserve 64-bit words, and return their index in `wide`."""
    padding = arena.scratch.pool_used % 2
    return (allocate(arena, padding + 2 * words) + padding) // 2


@inlined
def burn(scratch: Scratch, fuel: int) -> None:
    """Count work. A unit of fuel is one thread in an epsilon closure; other work is weighted."""
    scratch.fuel -= fuel
    if scratch.fuel < 0:
        raise TooComplexError
