"""The draft automaton's memory. It is one record, so the garbage collector has nothing to visit.

`words` is what the workers get (see `device/drafting/records.py`). A node is known by its address
there, and an edge too. At the same addresses, `notes` and `edge_flags` have what only the engine
core needs.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.drafting.step import MAX_CHANGES
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

# A node's notes. Every record is at least as long as they are.
STATE = 0
SPACING = 1
FLAGS = 2
LIKELY_BYTE = 3  # the likeliest next one that is not white space, or NO_BYTE
TOKEN_COUNT = 4  # how many tokens of syntax outputs have taken from here
REACH = 5  # the cost up to which all ways from here are explored
VISITED_IN = 6  # the latest search that came here
NOTES_SIZE = 7

NO_BYTE = -1

# The bits of FLAGS that follow from the state,
IS_OPEN = 1 << 0  # the model has data or free text to choose
IS_TEXT = 1 << 1  # that is nearly any character
HAS_ONE_WAY = 1 << 2  # white space aside
HAS_WHITESPACE = 1 << 3
HAS_DATA = 1 << 4
HAS_MARKUP = 1 << 5
HAS_A_RANGE = 1 << 6  # of data, as a number or a pattern has, and an enum has not
IS_WIDE_CHOICE = 1 << 7  # among several single bytes
EXPECTS_SYNTAX = 1 << 8  # the likeliest byte is syntax
IS_IN_VALUE = 1 << 9  # within a string or a number that may end here
# and those that are set later.
IS_GUESSED = 1 << 10
IS_GUESS_FORCED = 1 << 11  # the grammar allows no other text
IS_GUESS_LIKELY = 1 << 12  # it is forced, or is syntax between values
MAY_BECOME_SURE = 1 << 13  # if outputs keep taking the guess
IS_SEARCHED = 1 << 14  # a search from here has run to its own limit
HAS_ASKED_FOR_MASK = 1 << 15

# An edge's flags.
READS_SYNTAX = 1 << 0
IS_WHITESPACE = 1 << 1  # between JSON's tokens. The edge is a loop until it is linked.
IS_IGNORED = 1 << 2  # its bytes are taken to change nothing, so it is a loop for good
IS_LINKED = 1 << 3  # its target is the node after its own byte

# What a key of the hash table stands for.
NODE_OF_STATE = 1
NODE_OF_VALUE = 2
NODE_OF_KEY = 3
SIGNATURE_OF_SET = 4
COUNT_OF_TOKEN = 5

SLOTS = 2**19  # never more than half full
MAX_ENTRIES = SLOTS // 2
MAX_TEXT_LENGTH = 48  # of a likely text, in bytes
MAX_VISITS = 400  # in one search
MAX_QUEUED = 4096
MAX_DEPTH = 64  # of the callers that a signature covers
MAX_MASK_REQUESTS = 2**14

_MULTIPLIER = np.uint64(0x2545F4914F6CDD1D)  # of xorshift64*
_LOW_63_BITS = 2**63 - 1
_KIND_MASK = 7
_NO_KEY = 0


class AutomatonFullError(Exception):
    """The automaton has no room for more, and is cleared before the next step."""


class Store(Protocol):
    """The fields of a `STORE` record."""

    # Python sets these once.
    capacity: int  # in words
    horizon: int  # the cost up to which the ways ahead of an output are to be explored
    stop_token: int  # the guess where an output is complete
    wants_masks: bool
    do_spaces_lead: bool  # whether the tokenizer leaves a run's last space to the next token

    words: NDArray[np.int32]
    word_count: int
    notes: NDArray[np.int64]
    edge_flags: NDArray[np.uint8]
    slots: NDArray[np.int64]  # a key and a value for each
    entry_count: int

    # Python takes these after a call.
    sent_count: int  # of the words
    changes: NDArray[np.int32]  # addresses among those
    change_count: int  # it goes on counting when they no longer fit
    mask_requests: NDArray[np.int32]  # nodes
    mask_request_count: int
    outputs_followed: int  # by `calls.follow`; Python reads it after an exception

    # The rest is working memory, of the file that is named.
    roles: NDArray[np.int64]  # `first_sets.py`
    unsigned_sets: NDArray[np.int64]  # `signatures.py`
    text: NDArray[np.int64]  # `guesser.py` writes these two,
    text_nodes: NDArray[np.int64]
    text_tokens: NDArray[np.int32]  # and `splitting.py` these four
    longest: NDArray[np.int64]
    added_tokens: NDArray[np.int64]
    part_starts: NDArray[np.int64]
    search_number: int  # `explorer.py`
    queue: NDArray[np.int64]
    queue_length: int
    visits: NDArray[np.int64]


STORE = np.dtype(
    [
        ("capacity", np.int64),
        ("horizon", np.int64),
        ("stop_token", np.int64),
        ("wants_masks", np.bool_),
        ("do_spaces_lead", np.bool_),
        ("word_count", np.int64),
        ("entry_count", np.int64),
        ("sent_count", np.int64),
        ("change_count", np.int64),
        ("mask_request_count", np.int64),
        ("outputs_followed", np.int64),
        ("search_number", np.int64),
        ("queue_length", np.int64),
        ("roles", np.int64, (2, 256)),
        ("unsigned_sets", np.int64, MAX_DEPTH),
        ("text", np.int64, MAX_TEXT_LENGTH),
        ("text_nodes", np.int64, MAX_TEXT_LENGTH),
        ("text_tokens", np.int32, (MAX_TEXT_LENGTH, MAX_TEXT_LENGTH + 1)),
        ("longest", np.int64, MAX_TEXT_LENGTH),
        ("added_tokens", np.int64, MAX_TEXT_LENGTH),
        ("part_starts", np.int64, MAX_TEXT_LENGTH + 1),
        ("queue", np.int64, MAX_QUEUED),
        ("visits", np.int64, (MAX_VISITS, 2)),
        ("changes", np.int32, MAX_CHANGES),
        ("mask_requests", np.int32, MAX_MASK_REQUESTS),
        ("slots", np.int64, (SLOTS, 2)),
        ("words", np.int32, records.AUTOMATON_WORDS),
        ("notes", np.int64, records.AUTOMATON_WORDS),
        ("edge_flags", np.uint8, records.AUTOMATON_WORDS),
    ],
    align=True,
)


@inlined
def has(store: Store, node: int, flags: int) -> bool:
    """Return whether the node has any of these flags."""
    return bool(store.notes[node + FLAGS] & flags)


@inlined
def first_edge(node: int) -> int:
    return node + records.EDGES


@inlined
def edges_end(store: Store, node: int) -> int:
    return first_edge(node) + records.EDGE_SIZE * int(store.words[node + records.EDGE_COUNT])


@inlined
def low_of(store: Store, edge: int) -> int:
    return int(store.words[edge + records.EDGE_SYMBOLS]) & ((1 << records.SYMBOL_BITS) - 1)


@inlined
def high_of(store: Store, edge: int) -> int:
    return int(store.words[edge + records.EDGE_SYMBOLS]) >> records.SYMBOL_BITS


@kernel
def write(store: Store, address: int, word: int) -> None:
    """Change a word of a record, and note that if the workers already have it."""
    if store.words[address] == word:
        return
    store.words[address] = word
    if address < store.sent_count:
        if store.change_count < MAX_CHANGES:
            store.changes[store.change_count] = address
        store.change_count += 1


@inlined
def mix(key: int, value: int) -> int:
    """Add a value to a hash of 63 bits."""
    # The product is unsigned, since numba takes for granted that a signed one never overflows.
    product = np.multiply(np.uint64((key ^ value) & _LOW_63_BITS), _MULTIPLIER)
    kept = int(np.int64(product & np.uint64(_LOW_63_BITS)))
    return kept ^ (kept >> 31)


@inlined
def key_of(kind: int, first: int, second: int) -> int:
    """A key is a hash with its kind in the low bits, so a collision could only cost drafts."""
    return mix(mix(mix(0, kind), first), second) & ~_KIND_MASK | kind


@inlined
def look_up(store: Store, key: int) -> int:
    """Return the key's value, or 0."""
    return int(store.slots[_slot_of(store, key), 1])


@kernel
def enter(store: Store, key: int, value: int) -> None:
    slot = _slot_of(store, key)
    if store.slots[slot, 0] == _NO_KEY:
        if store.entry_count == MAX_ENTRIES:
            raise AutomatonFullError
        store.entry_count += 1
        store.slots[slot, 0] = key
    store.slots[slot, 1] = value


@inlined
def _slot_of(store: Store, key: int) -> int:
    slot = (key >> 3) & (SLOTS - 1)
    while store.slots[slot, 0] != key and store.slots[slot, 0] != _NO_KEY:
        slot = (slot + 1) & (SLOTS - 1)
    return slot
