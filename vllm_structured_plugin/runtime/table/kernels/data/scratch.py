"""The counters and the working memory of the kernels, in one record."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# A constraint can exceed these six. Each is only a round number, which can be raised.
MAX_THREADS = 2**16  # in one epsilon closure; past it, TooComplexError
MAX_COMPLETION_BYTES = 2**17  # that steering plans ahead; past it, TooComplexError
MAX_PAIRS = 1024  # in the proof of a slice; past it, the slice's tokens are tried one by one
MAX_PLAIN_STATES = 2048  # in steering's bound for a string; past it, every token is tried
MAX_COVER_PAIRS = 32  # in the proof that one thread covers another; past it, both are kept
MAX_STACK_SETS = 256  # below a state that a history skips; past it, Python reads the token

# `indexing.py` refuses a vocabulary that exceeds these two.
MAX_TRIE_NODES = 2**22  # in the walks for one mask. SmolLM2's 49,152 tokens need 200,761.
MAX_WORDS = 2**16  # in a row: 2,097,152 tokens

THREAD_WORDS = 2  # see `threads.py`
_USUAL_LENGTH = 2**18  # of an array; most of the longer ones is never used
VISITED_SLOTS = 2 * MAX_THREADS  # a power of two, and never more than half full


class Scratch(Protocol):
    """The fields of a `SCRATCH` record."""

    bind_import: int  # the address of the callback for an IMPORT: `Loader.bind_import`
    skipping_end: int  # the address of the RETURN of the skipping code: see `named.py`
    reach_number: int  # of the latest call of `threads.reachable`; never reused

    # These last until the table is cleared.
    pool_used: int
    set_count: int

    # These belong to the current call from Python, and are set by `calls.py`.
    fuel: int  # the work that it may still do
    requests_filled: int  # by `fill`; Python reads it after an exception

    # `closure.py` holds these from `begin` to `finish`. Closures do not nest.
    closure_number: int  # never reused, so that `visited_slots` need not be emptied
    visited_count: int
    visited: NDArray[np.int64]  # threads, in the order in which they were reached
    visited_slots: NDArray[np.int64]  # a hash table of `visited`, but for its first few
    waiting: NDArray[np.int64]  # the visited threads that make up the result
    pending_calls: NDArray[np.int64]  # the visited threads at a CALL that is not yet made
    ended: NDArray[np.int64]  # the visited threads at an ENDING, which wait for a later round

    # The threads of a set that is about to be interned. Any kernel may fill it, provided that it
    # calls nothing but accessors until it has passed it to `threads.intern`.
    new_set: NDArray[np.int64]

    # `pruning.py` holds these while it prunes one set.
    rival_slots: NDArray[np.int32]  # a hash table of the latest thread at each address
    previous_rival: NDArray[np.int32]  # for each thread, the one before it at the same address
    covering_sets: NDArray[np.int32]  # each of these must cover
    covered_sets: NDArray[np.int32]  # the set at the same index here

    # `slices.py` holds this for the length of one proof.
    slice_pairs: NDArray[np.int64]

    # `trie_walk.py` writes these: each trie node that it reached, and the state there. Its caller
    # reads them, and may compute transitions meanwhile, but must not start another walk.
    walk_nodes: NDArray[np.int32]
    walk_states: NDArray[np.int32]

    # `masks.py` holds these from `begin` to `finish`. Masks do not nest.
    flipped: NDArray[np.int32]  # a row of the bits that differ from the base row
    # For each group of 32 words of `flipped`, a bit for each that is not zero, or has not been.
    flipped_words: NDArray[np.int64]

    # `completions.tokens_needed` holds this: the states along a shortest completion.
    completion: NDArray[np.int32]
    # And `steering.py` this: the states that plain text leads to.
    plain_states: NDArray[np.int32]
    # And `skipping.py` this: the sets that one state returns to.
    stack_sets: NDArray[np.int64]


SCRATCH = np.dtype(
    [
        ("pool_used", np.int64),
        ("bind_import", np.int64),
        ("skipping_end", np.int64),
        ("reach_number", np.int64),
        ("set_count", np.int64),
        ("fuel", np.int64),
        ("requests_filled", np.int64),
        ("closure_number", np.int64),
        ("visited_count", np.int64),
        ("visited", np.int64, THREAD_WORDS * MAX_THREADS),
        ("visited_slots", np.int64, VISITED_SLOTS),
        ("waiting", np.int64, THREAD_WORDS * MAX_THREADS),
        ("pending_calls", np.int64, THREAD_WORDS * MAX_THREADS),
        ("ended", np.int64, THREAD_WORDS * MAX_THREADS),
        ("new_set", np.int64, THREAD_WORDS * MAX_THREADS),
        ("rival_slots", np.int32, VISITED_SLOTS),
        ("previous_rival", np.int32, MAX_THREADS),
        ("covering_sets", np.int32, MAX_COVER_PAIRS),
        ("covered_sets", np.int32, MAX_COVER_PAIRS),
        ("slice_pairs", np.int64, MAX_PAIRS),
        ("walk_nodes", np.int32, MAX_TRIE_NODES),
        ("walk_states", np.int32, MAX_TRIE_NODES),
        ("flipped", np.int32, MAX_WORDS),
        ("flipped_words", np.int64, MAX_WORDS // 32),
        ("completion", np.int32, MAX_COMPLETION_BYTES),
        ("plain_states", np.int32, MAX_PLAIN_STATES),
        ("stack_sets", np.int64, MAX_STACK_SETS),
    ],
    align=True,
)


def create_scratch() -> NDArray[np.void]:
    """Return one record with its pages touched, so that no step waits for them."""
    scratch = np.zeros(1, np.dtype((np.record, SCRATCH)))
    for name in SCRATCH.names or ():
        scratch[name].reshape(-1)[:_USUAL_LENGTH] = 0
    return scratch
