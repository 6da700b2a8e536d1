"""The vocabulary as kernels read it."""

from __future__ import annotations

from typing import Any, NamedTuple

# A trie node. A node's children are adjacent, and end where the next node's begin.
SYMBOL, CHILDREN, TOKEN = range(3)
# A token. TWIN is the next token with the same spelling, or -1.
START, TWIN = range(2)
# A kind of shortcut: the trie of the tokens that it leaves open, its first row in the pool, and
# its longest token. Row `first + n` holds the promised tokens of up to n characters.
ROOT, FIRST_ROW, LONGEST = range(3)
NO_TOKENS, ALL_TOKENS = 0, 1  # rows


class Tokens(NamedTuple):
    symbols: Any  # int16: every token's symbols, one after the other
    spans: Any  # int32 [token + 1, 2]
    trie: Any  # int32 [node + 1, 3]
    # int32 [kind, 3]. COUNTED promises nothing, so its trie has every token. The slices follow
    # the kinds that programs use, and count each of their tokens as one character.
    shortcuts: Any
    slices: Any
