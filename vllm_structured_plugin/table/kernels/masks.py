"""Kernels that build a state's mask, store it compactly, and write it into a row."""

from __future__ import annotations

from typing import Any

import numpy as np

from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import states, threads, trie_walk
from vllm_structured_plugin.table.kernels.arena import Arena, allocate
from vllm_structured_plugin.table.kernels.jit import kernel
from vllm_structured_plugin.table.kernels.tokens import TOKEN, TWIN, Tokens

_MOST_PATCHES = 512  # beyond this, copying a whole row is faster


@kernel
def words(tokens: Tokens) -> int:
    return (len(tokens.spans) - 1 + 31) // 32


@kernel
def flip(arena: Arena, base: int, token: int, allowed: bool) -> None:
    """In the mask being built, `scratch.row` has the bits that differ from the base row."""
    scratch, word, bit = arena.scratch, token >> 5, np.int32(1) << np.int32(token & 31)
    before = scratch.row[word]
    if bool((arena.pool[base + word] ^ before) & bit) != allowed:
        scratch.row[word] = before ^ bit
        if not before:
            scratch.touched[scratch.touched_count] = word
            scratch.touched_count += 1


@kernel
def allow_spelled(arena: Arena, tokens: Tokens, base: int, node: int) -> None:
    token = int(tokens.trie[node, TOKEN])
    while token >= 0:
        flip(arena, base, token, True)
        token = int(tokens.spans[token, TWIN])


@kernel
def store(arena: Arena, tokens: Tokens, base: int) -> int:
    """Keep the mask that was being built."""
    pool, scratch = arena.pool, arena.scratch
    count, width = int(scratch.touched_count), words(tokens)
    dense = count > _MOST_PATCHES
    mask = allocate(arena, at.PATCHES + (width if dense else 2 * count))
    body = mask + at.PATCHES
    pool[mask + at.BASE], pool[mask + at.PATCH_COUNT] = (body, 0) if dense else (base, count)
    for word in range(width if dense else 0):
        pool[body + word] = pool[base + word] ^ scratch.row[word]
    for index in range(0 if dense else count):
        word = scratch.touched[index]
        pool[body + 2 * index] = word
        pool[body + 2 * index + 1] = pool[base + word] ^ scratch.row[word]
    discard(arena)
    return mask


@kernel
def discard(arena: Arena) -> None:
    for index in range(arena.scratch.touched_count):
        arena.scratch.row[arena.scratch.touched[index]] = 0
    arena.scratch.touched_count = 0


@kernel
def base_row(tokens: Tokens, row: int) -> int:
    """Where one of the vocabulary's own rows lies in the pool."""
    return at.RESERVED + row * words(tokens)


@kernel
def mask_of(arena: Arena, tokens: Tokens, state: int) -> int:
    pool = arena.pool
    if not pool[state + at.MASK]:
        same = trie_walk.representative(arena, tokens, state)
        if not pool[same + at.MASK]:
            row, count = trie_walk.survey(arena, tokens, same)
            base = base_row(tokens, row)
            discard(arena)
            for index in range(count):
                allow_spelled(arena, tokens, base, int(arena.scratch.nodes[index]))
            for end in threads.members(arena, states.end_tokens(arena, same))[1::2]:
                flip(arena, base, end, states.advance(arena, tokens, same, end) != at.DEAD)
            pool[same + at.MASK] = store(arena, tokens, base)
        pool[state + at.MASK] = pool[same + at.MASK]
    return int(pool[state + at.MASK])


@kernel
def all_but(arena: Arena, tokens: Tokens, row: int, forbidden: Any) -> int:
    base = base_row(tokens, row)
    discard(arena)
    for token in forbidden:
        flip(arena, base, token, False)
    return store(arena, tokens, base)


@kernel
def write(pool: Any, mask: int, held: int, row: Any) -> None:
    """Make the row hold the mask. If it holds a similar one, only their differences are written."""
    base = pool[mask + at.BASE]
    source = pool[base : base + len(row)]
    if held and pool[held + at.BASE] == base:
        for index in range(pool[held + at.PATCH_COUNT]):
            word = pool[held + at.PATCHES + 2 * index]
            row[word] = source[word]
    else:
        for word in range(len(row)):
            row[word] = source[word]
    for index in range(pool[mask + at.PATCH_COUNT]):
        row[pool[mask + at.PATCHES + 2 * index]] = pool[mask + at.PATCHES + 2 * index + 1]
