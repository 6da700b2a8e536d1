"""The vocabulary as kernels read it. `indexing.py` builds it once, and nothing changes it.

A token is spelled in symbols: its bytes, with AS_MARKUP before each if it is a special token.

A *promise* is a class of tokens that a state is known to allow, so that they need not be tried.
Each has rows of the tokens that it promises, and a trie of those that it leaves open. A token that
is in neither is forbidden. The first `KINDS` promises are those of the shortcuts (see
`instructions.py`), and those from FIRST_SLICE on are the slices' (see `slice_automata.py`). To a
slice, each byte is a character.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.kernels.support.jit import CHECKED, inlined, view

NO_TOKEN = -1

# The columns of `spans`.
START = 0  # in `symbols`; the spelling ends where the next token's starts
TWIN = 1  # the next token with the same spelling, or NO_TOKEN

# The columns of `trie`.
SYMBOL = 0
FIRST_CHILD = 1  # a node's children are adjacent and sorted, and end where the next node's begin
TOKEN = 2  # the first token that ends here, or NO_TOKEN

# The columns of `promises`.
ROOT = 0  # of its trie
FIRST_ROW = 1  # row `FIRST_ROW + n` has its tokens of up to n characters
LONGEST = 2  # the most characters in one of its tokens; for NO_PROMISE, the most bytes in any

NO_PROMISE = op.COUNTED  # its trie has every token
BESIDE_STRING = op.KINDS  # its trie has every token that IN_STRING does not promise
FIRST_SLICE = BESIDE_STRING + 1

# The vocabulary's rows, which lie at the start of the pool. Those of the promises follow these.
EMPTY_ROW = 0
FULL_ROW = 1
TWINS_ROW = 2  # the tokens that have a TWIN. Unlike `spans`, it stays in the CPU's cache.
SPELLED_ROW = 3  # all tokens but those that the tokenizer does not have

# Two states of every slice's automaton.
SLICE_REJECTED = 0
SLICE_START = 1
MAX_SLICE_LENGTH = 20  # bytes, and so the depth of a proof. 90 of SmolLM2's tokens are longer.


class Tokens(NamedTuple):
    symbols: NDArray[np.int16]  # every token's spelling, one after the other
    spans: NDArray[np.int32]  # a line for each token, and one to end the last
    trie: NDArray[np.int32]  # all tries: a line for each node, and one to end each trie
    promises: NDArray[np.int32]  # a line for each promise
    slice_automata: NDArray[np.int8]  # [slice, state, symbol] -> state


@inlined
def token_count(tokens: Tokens) -> int:
    return len(tokens.spans) - 1


@view
def spelling_of(tokens: Tokens, token: int) -> NDArray[np.int16]:
    return tokens.symbols[tokens.spans[token, START] : tokens.spans[token + 1, START]]


@inlined
def row_words(tokens: Tokens) -> int:
    return (token_count(tokens) + 31) // 32


@inlined
def first_child_from(tokens: Tokens, first: int, end: int, symbol: int) -> int:
    """Return the first sibling from `first` to before `end` with this or a later symbol."""
    while first < end:
        middle = (first + end) >> 1
        if tokens.trie[middle, SYMBOL] < symbol:
            first = middle + 1
        else:
            end = middle
    return first


@inlined
def promised_row(tokens: Tokens, promise: int, characters: int) -> int:
    if CHECKED:
        assert 0 <= characters <= tokens.promises[promise, LONGEST], "a count is past its limit"
    return int(tokens.promises[promise, FIRST_ROW]) + characters
