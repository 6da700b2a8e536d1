"""A state's *crossing* tokens: those that run on into a new entry, and may be stuck in it.

Whether one is depends on the entries that a request has written, so `filters/unique/` tries it.
Most tokens that begin an entry are no such case. After `","` any string may follow, and no request
can have used them all.
"""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, allocate, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    FIRST_CHILD,
    NO_TOKEN,
    TOKEN,
    TWIN,
    Tokens,
    spelling_of,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

NO_LIST = 0

_QUOTE = ord('"')
_PAST_A_START = DEAD  # in place of a node's state, which in a walk is never DEAD


@kernel
def find(arena: Arena, tokens: Tokens, state: StateId, node_count: int) -> int:
    """Store their list, and return where it lies. It uses up the walk for the state's mask."""
    nodes = arena.scratch.walk_nodes
    count = _list_crossing(arena, tokens, state, node_count)
    if count == 0:
        return NO_LIST

    listed = allocate(arena, at.LIST_TOKENS)
    arena.pool[listed + at.LIST_ENDS_AN_ENTRY] = False
    for index in range(count):
        token = int(nodes[index])
        if _ends_an_entry(arena, tokens, state, token):
            arena.pool[listed + at.LIST_ENDS_AN_ENTRY] = True
        while token != NO_TOKEN:
            arena.pool[allocate(arena, 1)] = token
            token = int(tokens.spans[token, TWIN])
    arena.pool[listed + at.LIST_LENGTH] = arena.scratch.pool_used - listed - at.LIST_TOKENS
    return listed


@inlined
def _list_crossing(arena: Arena, tokens: Tokens, state: StateId, node_count: int) -> int:
    """Write the tokens over the walk's nodes, and return how many there are.

    Only those at or below a node where an entry starts are tried, which are few of a long walk.
    """
    nodes = arena.scratch.walk_nodes
    node_states = arena.scratch.walk_states
    count = 0
    later = 0  # the nodes ascend, and so do their children
    for index in range(node_count):
        reached = StateId(node_states[index])
        if reached != _PAST_A_START and not states.flags_of(arena, reached) & at.AT_ENTRY_START:
            continue
        node = nodes[index]
        later = max(later, index + 1)
        while later < node_count and nodes[later] < tokens.trie[node + 1, FIRST_CHILD]:
            if nodes[later] >= tokens.trie[node, FIRST_CHILD]:
                node_states[later] = _PAST_A_START
            later += 1
        burn(arena.scratch, 1)
        token = int(tokens.trie[node, TOKEN])
        if token != NO_TOKEN and _crosses(arena, tokens, state, token):
            nodes[count] = token
            count += 1
    return count


@kernel
def _ends_an_entry(arena: Arena, tokens: Tokens, state: StateId, token: int) -> bool:
    for symbol in spelling_of(tokens, token):
        state = states.step(arena, state, int(symbol))
        if states.flags_of(arena, state) & at.AT_ENTRY_END:
            return True
    return False


@kernel
def _crosses(arena: Arena, tokens: Tokens, state: StateId, token: int) -> bool:
    is_in_first_gap = bool(states.flags_of(arena, state) & at.AT_ENTRY_START)
    has_begun = False
    for symbol in spelling_of(tokens, token):
        state = states.step(arena, state, int(symbol))
        if state == DEAD:
            return False
        flags = states.flags_of(arena, state)
        if has_begun and flags & at.AT_ENTRY_END:
            return True
        if not flags & at.AT_ENTRY_START:
            is_in_first_gap = False
        elif not is_in_first_gap:
            has_begun = True
    if not has_begun or not states.flags_of(arena, state) & at.IN_ENTRY:  # as after `{}`
        return False
    if free_characters(arena, state) > 0:
        return False
    in_quotes = states.step(arena, state, _QUOTE)
    return in_quotes == DEAD or free_characters(arena, in_quotes) == 0


@kernel
def free_characters(arena: Arena, state: StateId) -> int:
    """Return how many characters of any plain kind may follow within a JSON string."""
    pool = arena.pool
    set_id = states.set_of(arena, state)
    most = 0
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        address = thread.address
        if (
            threads.is_at_shortcut(arena, thread)
            and op.shortcut_kind(pool, address) == op.IN_STRING
        ):
            left = op.shortcut_limit(pool, address) - max(thread.register, 0)
            left -= op.shortcut_margin(pool, address)
            if op.shortcut_horizon(pool, address) != op.NO_HORIZON:
                left = min(left, op.shortcut_horizon(pool, address))
            most = max(most, left)
    return most
