"""The memory that kernels work in. Records are appended, and dropped all at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vllm_structured_plugin.program.instructions import WIDTH
from vllm_structured_plugin.table.kernels.jit import kernel

# A thread is two words: `address << 32 | the set to return to`, and its register.
# A set of threads, in `sets`. Equal sets are stored once, so its offset is its name.
SIZE = 0
STATE = 1  # its record in `pool`, if it has been a state
DISTANCE = 2  # the fewest bytes that complete the output
ENDS = 3  # the set at the bottom of every stack, whose registers are the end tokens
THREADS = 4

# A state, in `pool`: the next state for each symbol, then these. Zero means not yet known.
AS_MARKUP = 256  # comes before each byte of a special token; markup and free text survive it
AS_LITERAL = 257  # likewise for a special end token, which free text does not survive
SET = 258
OPENED = 259  # the set with its shortcuts followed
STATUS = 260
MASK = 261
CLOSER = 262  # 1 + the next byte of the shortest completion
COST = 263  # the tokens of that completion, with the end token
REACH = 264  # after any one token, no completion is longer than this many bytes
WORST = 265  # 1 + the highest COST after any one token
STEERED = 266  # a linked list of (tokens left, mask, next)
STATE_SIZE = 272
DEAD = -1
INCOMPLETE, COMPLETE, FINISHED = range(3)

# A mask, in `pool`: a whole row that it differs from, and (index, word) for each difference.
BASE = 0
PATCH_COUNT = 1
PATCHES = 2

# The pool begins with three instructions of the arena's own, which threads only rest on.
AT_END_TOKEN, AT_BOTTOM, AT_FINISH = WIDTH, 2 * WIDTH, 3 * WIDTH
RESERVED = 16 * WIDTH

MOST_THREADS = 2**16
LONGEST_COMPLETION = 2**17
MOST_TRIE_NODES = 2**22  # scratch pages cost nothing until they are touched
MOST_PAIRS = 256
MOST_WORDS = 2**16
SCRATCH = np.dtype(
    [
        *((name, np.int64) for name in ("pool_used", "sets_used", "set_count", "fuel", "stamp")),
        *(
            (name, np.int64)
            for name in ("visited_count", "touched_count", "progress", "slice_reach")
        ),
        ("visited", np.int64, 2 * MOST_THREADS),
        ("resting", np.int64, 2 * MOST_THREADS),
        ("calls", np.int64, 2 * MOST_THREADS),
        ("group", np.int64, 2 * MOST_THREADS),
        ("seen", np.int64, 2 * MOST_THREADS),
        ("pairs", np.int64, MOST_PAIRS),
        ("nodes", np.int32, MOST_TRIE_NODES),
        ("states", np.int32, MOST_TRIE_NODES),
        ("path", np.int32, LONGEST_COMPLETION),
        ("row", np.int32, MOST_WORDS),
        ("touched", np.int32, MOST_WORDS),
    ],
    align=True,
)


class Arena(NamedTuple):
    pool: Any  # int32: programs, states and masks
    sets: Any  # int64
    slots: Any  # int32: a hash table of the sets
    scratch: Any  # one SCRATCH record


# An arena with its scratch record in an array: passing a record to a kernel takes 3 microseconds.
Memory = tuple[Any, Any, Any, Any]


class ArenaFullError(Exception):
    pass


class TooComplexError(Exception):
    pass


def create(size_bytes: int) -> Memory:
    """The pages are touched now, so that no step waits for the operating system to map them."""
    slots = 1 << (size_bytes // 128).bit_length() - 1
    sets = size_bytes // 5 // 8
    pool = (size_bytes - 4 * slots - 8 * sets) // 4
    return (
        np.full(pool, 0, np.int32),
        np.full(sets, 0, np.int64),
        np.full(slots, 0, np.int32),
        np.zeros(1, np.dtype((np.record, SCRATCH))),
    )


@kernel
def allocate(arena: Arena, size: int) -> int:
    start = int(arena.scratch.pool_used)
    if start + size > len(arena.pool):
        raise ArenaFullError
    arena.scratch.pool_used = start + size
    return start


@kernel
def burn(arena: Arena, fuel: int) -> None:
    arena.scratch.fuel -= fuel
    if arena.scratch.fuel < 0:
        raise TooComplexError
