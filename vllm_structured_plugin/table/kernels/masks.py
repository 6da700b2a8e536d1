"""Builds masks, stores them compactly, and writes them into rows.

A mask is built as its differences from a base row, one of the vocabulary's: call `begin`, then
`set_allowed` or `allow_node` for the tokens that may differ, then `finish`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.table import bits
from vllm_structured_plugin.table.bits import Row
from vllm_structured_plugin.table.ids import DEAD, NO_MASK, MaskId, StateId
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import states, threads, trie_walk
from vllm_structured_plugin.table.kernels.arena import Arena, allocate
from vllm_structured_plugin.table.kernels.jit import inlined, kernel
from vllm_structured_plugin.table.kernels.tokens import (
    FULL_ROW,
    NO_TOKEN,
    TOKEN,
    TWIN,
    Tokens,
    row_words,
)

# Beyond this, a mask gets a row of its own, which is faster to copy. So many patches take as much
# memory as a row of 32,768 tokens.
_MOST_PATCHES = 512


@kernel
def begin(arena: Arena, tokens: Tokens, row: int) -> int:
    """Start a mask from one of the vocabulary's rows. Returns its base: where that row lies."""
    scratch = arena.scratch
    for index in range(scratch.flipped_count):
        scratch.flipped[scratch.flipped_words[index]] = 0
    scratch.flipped_count = 0
    return at.RESERVED + row * row_words(tokens)


@inlined
def set_allowed(arena: Arena, base: int, token: int, allowed: bool) -> None:
    scratch = arena.scratch
    is_in_base = bits.allows(arena.pool[base:], token)
    should_differ = allowed != is_in_base
    if bits.allows(scratch.flipped, token) == should_differ:
        return
    word = bits.word_of(token)
    if scratch.flipped[word] == 0:
        scratch.flipped_words[scratch.flipped_count] = word
        scratch.flipped_count += 1
    scratch.flipped[word] ^= bits.bit_of(token)


@inlined
def allow_node(arena: Arena, tokens: Tokens, base: int, node: int) -> None:
    """Allow the tokens that end at a node of a trie, if there are any."""
    token = int(tokens.trie[node, TOKEN])
    while token != NO_TOKEN:
        set_allowed(arena, base, token, True)
        token = int(tokens.spans[token, TWIN])


@kernel
def finish(arena: Arena, tokens: Tokens, base: int) -> MaskId:
    pool = arena.pool
    scratch = arena.scratch
    patch_count = int(scratch.flipped_count)
    if patch_count > _MOST_PATCHES:
        mask = MaskId(allocate(arena, at.PATCHES + row_words(tokens)))
        own_row = mask + at.PATCHES
        pool[mask + at.BASE] = own_row
        pool[mask + at.PATCH_COUNT] = 0
        for word in range(row_words(tokens)):
            pool[own_row + word] = pool[base + word] ^ scratch.flipped[word]
        return mask

    mask = MaskId(allocate(arena, at.PATCHES + at.PATCH_SIZE * patch_count))
    pool[mask + at.BASE] = base
    pool[mask + at.PATCH_COUNT] = patch_count
    for index in range(patch_count):
        patch = _patch(mask, index)
        word = scratch.flipped_words[index]
        pool[patch + at.PATCH_INDEX] = word
        pool[patch + at.PATCH_WORD] = pool[base + word] ^ scratch.flipped[word]
    return mask


@inlined
def _patch(mask: MaskId, index: int) -> int:
    return mask + at.PATCHES + at.PATCH_SIZE * index


@kernel
def mask_of(arena: Arena, tokens: Tokens, state: StateId) -> MaskId:
    pool = arena.pool
    if pool[state + at.MASK] == NO_MASK:
        representative = trie_walk.representative(arena, tokens, state)
        if pool[representative + at.MASK] == NO_MASK:
            pool[representative + at.MASK] = _compute_mask(arena, tokens, representative)
        pool[state + at.MASK] = pool[representative + at.MASK]
    return MaskId(pool[state + at.MASK])


@kernel
def _compute_mask(arena: Arena, tokens: Tokens, state: StateId) -> MaskId:
    allowed = trie_walk.find_allowed(arena, tokens, state)
    base = begin(arena, tokens, allowed.row)
    for index in range(allowed.node_count):
        allow_node(arena, tokens, base, int(arena.scratch.walk_nodes[index]))
    ends = states.end_tokens(arena, state)
    for index in range(threads.size(arena, ends)):
        end = threads.member(arena, ends, index).register
        set_allowed(arena, base, end, states.advance(arena, tokens, state, end) != DEAD)
    return finish(arena, tokens, base)


@kernel
def all_but(arena: Arena, tokens: Tokens, forbidden: NDArray[np.int64]) -> MaskId:
    base = begin(arena, tokens, FULL_ROW)
    for token in forbidden:
        set_allowed(arena, base, int(token), False)
    return finish(arena, tokens, base)


@kernel
def write(pool: NDArray[np.int32], mask: MaskId, held: MaskId, row: Row) -> None:
    """Make the row hold the mask. If `held`, which it holds, has the same base, little changes."""
    base = pool[mask + at.BASE]
    base_row = pool[base : base + len(row)]
    if held != NO_MASK and pool[held + at.BASE] == base:
        for index in range(pool[held + at.PATCH_COUNT]):
            word = pool[_patch(held, index) + at.PATCH_INDEX]
            row[word] = base_row[word]
    else:
        for word in range(len(row)):
            row[word] = base_row[word]
    for index in range(pool[mask + at.PATCH_COUNT]):
        patch = _patch(mask, index)
        row[pool[patch + at.PATCH_INDEX]] = pool[patch + at.PATCH_WORD]
