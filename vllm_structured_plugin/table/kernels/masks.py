"""Builds masks, and stores them compactly.

A mask is built as its differences from a base row, one of the vocabulary's: call `begin`, then
`set_allowed` or `allow_node` for the tokens that may differ, then `finish`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import (
    BASE,
    MOST_PATCHES,
    PATCH_COUNT,
    PATCH_INDEX,
    PATCH_SIZE,
    PATCH_WORD,
    PATCHES,
)
from vllm_structured_plugin.table import bits
from vllm_structured_plugin.table.ids import DEAD, NO_MASK, MaskId, StateId
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import records, states, threads, trie_walk
from vllm_structured_plugin.table.kernels.arena import Arena, allocate
from vllm_structured_plugin.table.kernels.jit import inlined, kernel
from vllm_structured_plugin.table.kernels.scratch import GROUP_WORDS
from vllm_structured_plugin.table.kernels.tokens import (
    FULL_ROW,
    NO_TOKEN,
    TOKEN,
    TWIN,
    Tokens,
    row_words,
)


@kernel
def begin(arena: Arena, tokens: Tokens, row: int) -> int:
    """Start a mask from one of the vocabulary's rows. Returns its base: where that row lies."""
    scratch = arena.scratch
    for group in range(_group_count(tokens)):
        if scratch.is_group_flipped[group]:
            scratch.is_group_flipped[group] = False
            for word in range(group * GROUP_WORDS, (group + 1) * GROUP_WORDS):
                scratch.flipped[word] = 0
    return at.RESERVED + row * row_words(tokens)


@inlined
def _group_count(tokens: Tokens) -> int:
    return (row_words(tokens) + GROUP_WORDS - 1) // GROUP_WORDS


@inlined
def set_allowed(arena: Arena, base: int, token: int, allowed: bool) -> None:
    scratch = arena.scratch
    is_in_base = bits.allows(arena.pool[base:], token)
    should_differ = allowed != is_in_base
    if bits.allows(scratch.flipped, token) == should_differ:
        return
    word = bits.word_of(token)
    scratch.is_group_flipped[word // GROUP_WORDS] = True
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
    scratch = arena.scratch
    patch_count = 0
    for group in range(_group_count(tokens)):
        if scratch.is_group_flipped[group]:
            for word in range(group * GROUP_WORDS, (group + 1) * GROUP_WORDS):
                patch_count += scratch.flipped[word] != 0
    if patch_count > MOST_PATCHES:
        return _store_as_row(arena, tokens, base)
    return _store_as_patches(arena, tokens, base, patch_count)


@inlined
def _store_as_row(arena: Arena, tokens: Tokens, base: int) -> MaskId:
    pool = arena.pool
    mask = _allocate(arena, row_words(tokens))
    record = mask + at.RECORD
    own_row = record + PATCHES
    pool[record + BASE] = own_row
    pool[record + PATCH_COUNT] = 0
    for word in range(row_words(tokens)):
        pool[own_row + word] = pool[base + word] ^ arena.scratch.flipped[word]
    return mask


@inlined
def _store_as_patches(arena: Arena, tokens: Tokens, base: int, patch_count: int) -> MaskId:
    pool = arena.pool
    scratch = arena.scratch
    mask = _allocate(arena, PATCH_SIZE * patch_count)
    record = mask + at.RECORD
    pool[record + BASE] = base
    pool[record + PATCH_COUNT] = patch_count
    patch = records.patch_at(record, 0)
    for group in range(_group_count(tokens)):
        if not scratch.is_group_flipped[group]:
            continue
        for word in range(group * GROUP_WORDS, (group + 1) * GROUP_WORDS):
            if scratch.flipped[word] != 0:
                pool[patch + PATCH_INDEX] = word
                pool[patch + PATCH_WORD] = pool[base + word] ^ scratch.flipped[word]
                patch += PATCH_SIZE
    return mask


@inlined
def _allocate(arena: Arena, words_after_head: int) -> MaskId:
    mask = MaskId(allocate(arena, at.RECORD + PATCHES + words_after_head))
    arena.pool[mask + at.SENT_IN] = 0
    return mask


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
