"""Follows an output's tokens, to learn its spacing and which tokens of syntax outputs take.

Data is never counted, so no client's value is drafted for another.
"""

from __future__ import annotations

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.drafts.kernels import (
    first_sets,
    gaps,
    nodes,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import states
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, spelling_of
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel


@inlined
def follow(
    arena: Arena, tokens: Tokens, store: Store, state: StateId, spacing: int, token: int
) -> tuple[StateId, int]:
    """Learn from a token. Return the state after it, which may be DEAD, and the spacing."""
    target = states.before_token(arena, tokens, state, token)
    onward = spacing
    is_all_syntax = True
    has_gap = False
    spelling = spelling_of(tokens, token)
    for symbol in spelling:
        is_syntax = states.reads_as_syntax(arena, target, symbol)
        is_all_syntax &= is_syntax
        has_gap |= is_syntax and gaps.is_whitespace(symbol)
        onward = gaps.after(onward, symbol, is_syntax)
        target = states.step(arena, target, symbol)
        if target == DEAD:  # as after a stop token
            return DEAD, spacing

    for index in range(len(spelling) - 1):
        if spelling[index] == first_sets.QUOTE and spelling[index + 1] == first_sets.QUOTE:
            is_all_syntax = False  # an empty string is all punctuation, and yet a value
    if len(spelling) and (is_all_syntax or has_gap):
        node = nodes.of_state(arena, store, state, spacing)
        if token != store.words[node + records.GUESS]:
            _link(arena, tokens, store, node, token)
        if is_all_syntax:
            _count(arena, tokens, store, node, token)
    return target, onward


@kernel
def _link(arena: Arena, tokens: Tokens, store: Store, node: int, token: int) -> None:
    """Link the token's edges, since its white space may be off the explorer's ways."""
    for symbol in spelling_of(tokens, token):
        if node != records.FORBIDDEN:
            node = nodes.after(arena, store, node, symbol)


@inlined
def _count(arena: Arena, tokens: Tokens, store: Store, node: int, token: int) -> None:
    """Count a token that an output took here. The commonest becomes the node's guess."""
    key = nodes.count_key(node, token)
    count = st.look_up(store, key) + 1
    st.enter(store, key, count)
    store.notes[node + st.TOKEN_COUNT] += 1
    is_guess = token == store.words[node + records.GUESS]
    if not is_guess and count >= nodes.guess_count(store, node):
        nodes.set_guess(arena, tokens, store, node, token)
    elif store.wants_masks:  # only a draft model tells a choice from a sure guess
        nodes.rate(store, node)
