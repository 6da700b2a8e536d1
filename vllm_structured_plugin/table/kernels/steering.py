"""Kernels for `finish_within_budget`.

Each state has one completion, found by always taking the byte that leaves the shortest distance,
and its cost is the fewest tokens that spell it. So some token always lowers the cost, and allowing
only tokens after which the cost still fits the budget can never strand an output.
"""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import masks, states, threads, trie_walk
from vllm_structured_plugin.table.kernels.arena import Arena, TooComplexError, allocate
from vllm_structured_plugin.table.kernels.jit import kernel
from vllm_structured_plugin.table.kernels.tokens import CHILDREN, NO_TOKENS, SYMBOL, TOKEN, Tokens

_LONGEST_CHARACTER = 6  # \u0000


@kernel
def closer(arena: Arena, state: int) -> int:
    """The next byte of an incomplete state's completion."""
    if not arena.pool[state + at.CLOSER]:
        best, nearest = -1, 2**62
        for index in range(256):
            byte = (index + 32) % 256  # of equals, prefer what can be printed
            target = states.step(arena, state, byte)
            if target != at.DEAD and states.distance(arena, target) < nearest:
                best, nearest = byte, states.distance(arena, target)
        if best < 0:
            raise TooComplexError
        arena.pool[state + at.CLOSER] = best + 1
    return int(arena.pool[state + at.CLOSER]) - 1


@kernel
def cost(arena: Arena, tokens: Tokens, state: int) -> int:
    pool, path = arena.pool, arena.scratch.path
    length, onward = 0, state
    while not pool[onward + at.COST] and pool[onward + at.STATUS] == at.INCOMPLETE:
        if length == at.LONGEST_COMPLETION:
            raise TooComplexError
        path[length] = onward
        length += 1
        onward = states.step(arena, onward, closer(arena, onward))
    if pool[onward + at.STATUS] == at.COMPLETE:
        pool[onward + at.COST] = 1
    for index in range(length - 1, -1, -1):
        pool[path[index] + at.COST] = 1 + _cheapest_after_a_token(arena, tokens, int(path[index]))
    return int(pool[state + at.COST])


@kernel
def _cheapest_after_a_token(arena: Arena, tokens: Tokens, state: int) -> int:
    pool, trie = arena.pool, tokens.trie
    node, cheapest = 0, 2**30
    while node >= 0 and pool[state + at.STATUS] == at.INCOMPLETE:
        byte = pool[state + at.CLOSER] - 1
        state, parent, node = int(pool[state + byte]), node, -1
        for child in range(trie[parent, CHILDREN], trie[parent + 1, CHILDREN]):
            if trie[child, SYMBOL] == byte:
                node = child
        if node >= 0 and trie[node, TOKEN] >= 0:
            cheapest = min(cheapest, int(pool[state + at.COST]))
    return cheapest


@kernel
def _reach(arena: Arena, tokens: Tokens, state: int) -> int:
    """A bound on the cost after any token. It counts bytes, and takes the shortcuts."""
    pool = arena.pool
    if not pool[state + at.REACH]:
        arena.scratch.slice_reach = 0
        count = trie_walk.survey(arena, tokens, state)[1]
        furthest = int(arena.scratch.slice_reach)
        for index in range(count):
            furthest = max(furthest, states.distance(arena, int(arena.scratch.states[index])))
        for place in threads.members(arena, int(pool[state + at.SET]))[::2]:
            if pool[(place >> 32) + op.OP] == op.SHORTCUT:
                setback = (pool[(place >> 32) + op.A] // op.KINDS + 1) * _LONGEST_CHARACTER
                furthest = max(furthest, threads.distance(arena, place) + setback)
        pool[state + at.REACH] = furthest + 1
    return int(pool[state + at.REACH])


@kernel
def _worst(arena: Arena, tokens: Tokens, state: int) -> int:
    if not arena.pool[state + at.WORST]:
        worst = 0
        for index in range(trie_walk.walk(arena, tokens, state, op.COUNTED, 0)):
            if tokens.trie[arena.scratch.nodes[index], TOKEN] >= 0:
                worst = max(worst, cost(arena, tokens, int(arena.scratch.states[index])))
        arena.pool[state + at.WORST] = worst + 1
    return int(arena.pool[state + at.WORST]) - 1


@kernel
def is_steered(arena: Arena, tokens: Tokens, state: int, room: int) -> bool:
    """Whether having only `room` tokens left rules out a token that the constraint allows."""
    if room >= op.UNLIMITED // 2 or arena.pool[state + at.STATUS] == at.FINISHED:
        return False
    same = trie_walk.representative(arena, tokens, state)
    return room <= _reach(arena, tokens, same) and room <= _worst(arena, tokens, same)


@kernel
def mask_within(arena: Arena, tokens: Tokens, state: int, room: int) -> int:
    if not is_steered(arena, tokens, state, room):
        return masks.mask_of(arena, tokens, state)
    pool, scratch = arena.pool, arena.scratch
    room = max(room, cost(arena, tokens, state))  # if it is too late, at least go the short way
    link = int(pool[state + at.STEERED])
    while link and pool[link] != room:
        link = int(pool[link + 2])
    if not link:
        base = masks.base_row(tokens, NO_TOKENS)
        masks.discard(arena)
        for index in range(trie_walk.walk(arena, tokens, state, op.COUNTED, 0)):
            node, target = int(scratch.nodes[index]), int(scratch.states[index])
            if tokens.trie[node, TOKEN] >= 0 and cost(arena, tokens, target) < room:
                masks.allow_spelled(arena, tokens, base, node)
        for end in threads.members(arena, states.end_tokens(arena, state))[1::2]:
            target = states.advance(arena, tokens, state, end)
            masks.flip(arena, base, end, target != at.DEAD and cost(arena, tokens, target) < room)
        mask, link = masks.store(arena, tokens, base), allocate(arena, 3)
        pool[link], pool[link + 1], pool[link + 2] = room, mask, pool[state + at.STEERED]
        pool[state + at.STEERED] = link
    return int(pool[link + 1])
