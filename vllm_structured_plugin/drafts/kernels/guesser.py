"""Gives nodes their first guesses: the text that the grammar forces, and then makes likely."""

from __future__ import annotations

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.drafts.kernels import (
    nodes,
    splitting,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import StateId
from vllm_structured_plugin.runtime.table.kernels import states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import NO_TOKEN, Tokens
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

# Where a text is cut, what follows might be a part of its last tokens. They are guessed later.
_CUT_MARGIN = 16
_FUEL_PER_BYTE = 15


@kernel
def guess(arena: Arena, tokens: Tokens, store: Store, start: int) -> None:
    """Set the guess of this node, and of those along its likely text that have none."""
    length = _write_likely_text(arena, store, start)
    burn(arena.scratch, _FUEL_PER_BYTE * length)
    splitting.index_text(tokens, store, length)

    # The model may split the text otherwise, so a node within a token needs a guess too.
    for offset in range(length - _CUT_MARGIN if length == st.MAX_TEXT_LENGTH else length):
        node = int(store.text_nodes[offset])
        if not st.has(store, node, st.IS_GUESSED):
            token = splitting.first_token(store, offset)
            if token != NO_TOKEN:
                nodes.set_guess(arena, tokens, store, node, token)

    if not st.has(store, start, st.IS_GUESSED):
        _guess_named_token(arena, tokens, store, start)
    if not st.has(store, start, st.IS_GUESSED):
        may_stop = states.status(arena, store.notes[start + st.STATE]) == at.COMPLETE
        is_last = may_stop and store.words[start + records.EDGE_COUNT] == 0
        token = store.stop_token if may_stop else records.NO_GUESS
        nodes.write_guess(
            store, start, token, records.NOWHERE, st.IS_GUESS_LIKELY if is_last else 0
        )


@kernel
def _guess_named_token(arena: Arena, tokens: Tokens, store: Store, node: int) -> None:
    """Guess a token that the constraint names, where the output cannot end and has no text."""
    state = StateId(store.notes[node + st.STATE])
    if states.status(arena, state) != at.INCOMPLETE or st.has(store, node, st.IS_OPEN):
        return
    set_id = states.set_of(arena, state)
    for index in range(threads.size(arena, set_id)):
        address = threads.member(arena, set_id, index).address
        if arena.pool[address + op.OP] == op.TOKEN:
            token = int(arena.pool[address + op.A])
            target = states.advance(arena, tokens, state, token)
            after = records.NOWHERE
            if states.status(arena, target) != at.FINISHED:
                after = nodes.of_state(arena, store, target, store.notes[node + st.SPACING])
            is_forced = threads.size(arena, set_id) == 1
            flags = st.IS_GUESS_FORCED | st.IS_GUESS_LIKELY if is_forced else 0
            nodes.write_guess(store, node, token, after, flags)
            return


@inlined
def _write_likely_text(arena: Arena, store: Store, node: int) -> int:
    """Write the text up to the next free value, with each byte's node. Return its length."""
    for length in range(st.MAX_TEXT_LENGTH):
        byte = int(store.notes[node + st.LIKELY_BYTE])
        if byte == st.NO_BYTE:
            return length
        if length and _enters_value(store, store.text_nodes[length - 1], node):
            return length
        byte = nodes.toward(arena, store, node, byte)
        store.text[length] = byte
        store.text_nodes[length] = node
        node = nodes.after(arena, store, node, byte)
        if node == records.FORBIDDEN:
            return length
    return st.MAX_TEXT_LENGTH


@inlined
def _enters_value(store: Store, before: int, node: int) -> bool:
    """Return whether the model's own bytes are likely to come here, and to end the token."""
    enters_text = st.has(store, node, st.IS_TEXT) and not st.has(store, before, st.IS_TEXT)
    has_no_end_near = enters_text and not st.has(store, node, st.EXPECTS_SYNTAX)
    return st.has(store, node, st.IS_IN_VALUE) or has_no_end_near
