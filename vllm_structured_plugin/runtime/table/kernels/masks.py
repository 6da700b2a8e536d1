"""Builds masks, and stores them compactly.

A mask is built as its differences from a base row, one of the vocabulary's: call `begin`, then
`set_allowed`, `allow_node` or `allow_range` for the tokens that may differ, then `finish`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import (
    BASE,
    MAX_PATCHES,
    PATCH_COUNT,
    PATCH_INDEX,
    PATCH_SIZE,
    PATCH_WORD,
    PATCHES,
)
from vllm_structured_plugin.runtime.table import bits
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_MASK, MaskId, StateId
from vllm_structured_plugin.runtime.table.kernels import (
    crossings,
    named,
    records,
    states,
    threads,
    trie_walk,
)
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, allocate
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    FULL_ROW,
    NO_TOKEN,
    SPELLED_ROW,
    TOKEN,
    TWIN,
    TWINS_ROW,
    Tokens,
    row_words,
    token_count,
)
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import bit_count
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

_TOKENS_PER_FUEL = 256  # of a range, which is allowed a word at a time


@kernel
def begin(arena: Arena, tokens: Tokens, row: int) -> int:
    """Start a mask from one of the vocabulary's rows. Returns its base: where that row lies."""
    scratch = arena.scratch
    for group in range(_group_count(tokens)):
        words = int(scratch.flipped_words[group])
        scratch.flipped_words[group] = 0
        while words:
            scratch.flipped[_first_of(group, words)] = 0
            words &= words - 1
    return _row_at(tokens, row)


@inlined
def _row_at(tokens: Tokens, row: int) -> int:
    return at.RESERVED + row * row_words(tokens)


@inlined
def _group_count(tokens: Tokens) -> int:
    return (row_words(tokens) + 31) // 32


@inlined
def _first_of(group: int, words: int) -> int:
    """Return the index in a row of the lowest of these bits of a group in `flipped_words`."""
    return 32 * group + bit_count((words & -words) - 1)


@inlined
def set_allowed(arena: Arena, base: int, token: int, allowed: bool) -> None:
    """The token must be in the vocabulary."""
    scratch = arena.scratch
    word = bits.word_of(token)
    bit = bits.bit_of(token)
    differences = ~arena.pool[base + word] if allowed else arena.pool[base + word]
    scratch.flipped[word] = scratch.flipped[word] & ~bit | differences & bit
    scratch.flipped_words[word >> 5] |= int(scratch.flipped[word] != 0) << (word & 31)


@inlined
def allow_node(arena: Arena, tokens: Tokens, base: int, node: int) -> None:
    """Allow the tokens that end at a node of a trie, if there are any."""
    twins = _row_at(tokens, TWINS_ROW)
    token = int(tokens.trie[node, TOKEN])
    while token != NO_TOKEN:
        set_allowed(arena, base, token, True)
        if not arena.pool[twins + bits.word_of(token)] & bits.bit_of(token):
            break
        token = int(tokens.spans[token, TWIN])


@kernel
def allow_range(arena: Arena, tokens: Tokens, base: int, first: int, end: int) -> None:
    """Allow the tokens from `first` to before `end`, but for those that spell nothing."""
    scratch = arena.scratch
    spelled = _row_at(tokens, SPELLED_ROW)
    at.burn(scratch, 1 + (end - first) // _TOKENS_PER_FUEL)
    while first < end:
        word = bits.word_of(first)
        count = min(end, 32 * (word + 1)) - first
        in_range = ((1 << count) - 1) << (first & 31)
        scratch.flipped[word] |= in_range & arena.pool[spelled + word] & ~arena.pool[base + word]
        scratch.flipped_words[word >> 5] |= int(scratch.flipped[word] != 0) << (word & 31)
        first += count


@kernel
def _from_spelled_row(arena: Arena, tokens: Tokens, base: int) -> int:
    """Change the base of a mask that allows most tokens, to keep it small. Returns the new one."""
    scratch = arena.scratch
    spelled = _row_at(tokens, SPELLED_ROW)
    for word in range(row_words(tokens)):
        scratch.flipped[word] ^= arena.pool[base + word] ^ arena.pool[spelled + word]
        scratch.flipped_words[word >> 5] &= ~(1 << (word & 31))
        scratch.flipped_words[word >> 5] |= int(scratch.flipped[word] != 0) << (word & 31)
    return spelled


@kernel
def finish(arena: Arena, tokens: Tokens, base: int) -> MaskId:
    scratch = arena.scratch
    patch_count = 0
    for group in range(_group_count(tokens)):
        patch_count += bit_count(int(scratch.flipped_words[group]))
    if patch_count > MAX_PATCHES:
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
    target = pool[own_row:]
    source = pool[base:]
    for word in range(row_words(tokens)):
        target[word] = source[word] ^ arena.scratch.flipped[word]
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
        words = int(scratch.flipped_words[group])
        while words:
            word = _first_of(group, words)
            words &= words - 1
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
            _compute_mask(arena, tokens, representative)
        pool[state + at.CROSSINGS] = pool[representative + at.CROSSINGS]
        pool[state + at.MASK] = pool[representative + at.MASK]
    return MaskId(pool[state + at.MASK])


@kernel
def _compute_mask(arena: Arena, tokens: Tokens, state: StateId) -> None:
    allowed = trie_walk.find_allowed(arena, tokens, state)
    base = begin(arena, tokens, allowed.row)
    for index in range(allowed.node_count):
        allow_node(arena, tokens, base, int(arena.scratch.walk_nodes[index]))
    if states.flags_of(arena, state) & at.NAMES_TOKENS:
        base = _allow_named(arena, tokens, state, base)
    stop_tokens = states.stop_tokens_of(arena, state)
    for index in range(threads.size(arena, stop_tokens)):
        end = threads.member(arena, stop_tokens, index).register
        set_allowed(arena, base, end, states.advance(arena, tokens, state, end) != DEAD)
    mask = finish(arena, tokens, base)
    arena.pool[state + at.CROSSINGS] = crossings.find(arena, tokens, state, allowed.node_count)
    arena.pool[state + at.MASK] = mask


@kernel
def _allow_named(arena: Arena, tokens: Tokens, state: StateId, base: int) -> int:
    """Allow the tokens that the state's threads name. Returns the base to go on with."""
    set_id = states.set_of(arena, state)
    count = 0
    for index in range(threads.size(arena, set_id)):
        first, end = named.ids_of(arena, threads.member(arena, set_id, index))
        allow_range(arena, tokens, base, first, end)
        count += end - first
    is_wide = count > token_count(tokens) // 2
    return _from_spelled_row(arena, tokens, base) if is_wide else base


@kernel
def all_but(arena: Arena, tokens: Tokens, forbidden: NDArray[np.int64]) -> MaskId:
    base = begin(arena, tokens, FULL_ROW)
    for token in forbidden:
        set_allowed(arena, base, int(token), False)
    return finish(arena, tokens, base)
