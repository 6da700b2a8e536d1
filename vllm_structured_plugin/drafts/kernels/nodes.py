"""Finds and links the nodes, and sets their guesses.

A node is a state that is reached with some spacing. Two kinds of states would be too many, and
share nodes: all the lengths of one value, and one option after every subset of the keys or items
before it.
"""

from __future__ import annotations

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.records import UNMASKED
from vllm_structured_plugin.drafts.kernels import (
    first_sets,
    gaps,
    signatures,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import AutomatonFullError, Store
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import crossings, states
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, spelling_of
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

NO_EDGE = 0
_FUEL_PER_NODE = 20
_ROOM_STEP = 8  # a string has one node for room under 8 characters, one under 16, and one more
_CLOSERS = tuple(b'",]}')

# A guess that outputs have taken that often, and with that few exceptions, counts as sure.
_SURE_COUNT = 4
_SURE_SHARE = 0.95
_LIKELY_SHARE = 0.8


@inlined
def of_state(arena: Arena, store: Store, state: StateId, spacing: int) -> int:
    key = st.key_of(st.NODE_OF_STATE, state, spacing)
    node = st.look_up(store, key)
    if node == records.NOWHERE:
        node = _find(arena, store, state, spacing)
        st.enter(store, key, node)
    return node


@inlined
def edge_of(store: Store, node: int, byte: int) -> int:
    """Return the edge that reads the byte, or NO_EDGE."""
    for edge in range(st.first_edge(node), st.edges_end(store, node), records.EDGE_SIZE):
        if byte <= st.high_of(store, edge):
            return edge if byte >= st.low_of(store, edge) else NO_EDGE
    return NO_EDGE


@kernel
def after(arena: Arena, store: Store, node: int, byte: int) -> int:
    """Link the edge for a byte, and return its target, or FORBIDDEN."""
    edge = edge_of(store, node, byte)
    if edge == NO_EDGE:
        return records.FORBIDDEN
    flags = store.edge_flags[edge]
    if flags & (st.IS_LINKED | st.IS_IGNORED):
        return int(store.words[edge + records.EDGE_TARGET])

    source = StateId(store.notes[node + st.STATE])
    state = states.step(arena, source, byte)
    is_syntax = bool(flags & st.READS_SYNTAX)
    spacing = gaps.after(store.notes[node + st.SPACING], byte, is_syntax)
    is_single = st.low_of(store, edge) == st.high_of(store, edge)
    is_option = (
        st.has(store, node, st.IS_WIDE_CHOICE) and is_single and not flags & st.IS_WHITESPACE
    )
    if state == DEAD:
        target = records.FORBIDDEN
    elif is_option and is_syntax:
        target = _of_key(arena, store, state, spacing)
    else:
        if is_option:  # what follows an item must not tell what another client took
            state = signatures.as_if_first(arena, source, state)
        target = of_state(arena, store, state, spacing)
    st.write(store, edge + records.EDGE_TARGET, target)
    store.edge_flags[edge] |= st.IS_LINKED
    return target


@kernel
def has_gap_before(arena: Arena, store: Store, node: int, byte: int) -> bool:
    """Return whether white space is likely to come first, and the grammar has room for it."""
    if not st.has(store, node, st.HAS_WHITESPACE):
        return False
    spacing = int(store.notes[node + st.SPACING])
    space = gaps.next_in_gap(spacing, byte)
    edge = NO_EDGE if space == gaps.NO_GAP else edge_of(store, node, space)
    if edge == NO_EDGE or not store.edge_flags[edge] & st.IS_WHITESPACE:
        return False
    state = StateId(store.notes[node + st.STATE])
    while space != gaps.NO_GAP and state != DEAD:
        state = states.step(arena, state, space)
        spacing = gaps.after(spacing, space, True)
        space = gaps.next_in_gap(spacing, byte)
    return state != DEAD and states.step(arena, state, byte) != DEAD


@kernel
def toward(arena: Arena, store: Store, node: int, byte: int) -> int:
    """Return what an output is likely to write next if it is bound for this byte."""
    if has_gap_before(arena, store, node, byte):
        return gaps.next_in_gap(store.notes[node + st.SPACING], byte)
    return byte


@kernel
def set_guess(arena: Arena, tokens: Tokens, store: Store, node: int, token: int) -> None:
    """Make a token the node's guess, unless the automaton forbids it there."""
    target = node
    on_some = 0  # the flags of the nodes before its bytes
    on_all = -1
    is_syntax = True
    for symbol in spelling_of(tokens, token):
        if symbol != at.AS_MARKUP:
            on_some |= store.notes[target + st.FLAGS]
            on_all &= store.notes[target + st.FLAGS]
            is_syntax &= store.edge_flags[edge_of(store, target, symbol)] & st.READS_SYNTAX != 0
            target = after(arena, store, target, symbol)
            if target == records.FORBIDDEN:
                return

    is_spacing_open = on_some & st.HAS_WHITESPACE and gaps.is_assumed(
        store.notes[node + st.SPACING]
    )
    is_forced = on_all & st.HAS_ONE_WAY and not is_spacing_open
    flags = 0
    if is_forced or (is_syntax and not st.has(store, node, st.IS_IN_VALUE | st.IS_TEXT)):
        flags |= st.IS_GUESS_LIKELY
    # A token that opens a text has rivals that go on into it, such as `"$` and `"/`.
    if not st.has(store, target, st.IS_TEXT):
        flags |= st.IS_GUESS_FORCED if is_forced else 0
        # Data, such as `null`, is never counted. So counts cannot show that it is rare.
        flags |= 0 if on_some & st.HAS_DATA else st.MAY_BECOME_SURE
    write_guess(store, node, token, target, flags)


@kernel
def write_guess(store: Store, node: int, token: int, target: int, flags: int) -> None:
    store.notes[node + st.FLAGS] &= ~(st.IS_GUESS_FORCED | st.IS_GUESS_LIKELY | st.MAY_BECOME_SURE)
    store.notes[node + st.FLAGS] |= st.IS_GUESSED | flags
    st.write(store, node + records.GUESS, token)
    st.write(store, node + records.AFTER_GUESS, target)
    rate(store, node)


@kernel
def rate(store: Store, node: int) -> None:
    """Write the node's kind, and ask for its mask if a draft model needs that."""
    kind = records.CHOICE
    if st.has(store, node, st.IS_OPEN):
        kind = records.OPEN
    elif st.has(store, node, st.IS_GUESS_FORCED) or _is_usual(store, node):
        kind = records.SURE
    st.write(store, node + records.KIND, kind)

    lacks_mask = kind != records.SURE and not st.has(store, node, st.HAS_ASKED_FOR_MASK)
    if store.wants_masks and lacks_mask and store.mask_request_count < st.MAX_MASK_REQUESTS:
        store.notes[node + st.FLAGS] |= st.HAS_ASKED_FOR_MASK
        store.mask_requests[store.mask_request_count] = node
        store.mask_request_count += 1


@inlined
def count_key(node: int, token: int) -> int:
    return st.key_of(st.COUNT_OF_TOKEN, node, token)


@inlined
def guess_count(store: Store, node: int) -> int:
    """Return how often outputs have taken the node's guess."""
    if store.notes[node + st.TOKEN_COUNT] == 0:
        return 0
    return st.look_up(store, count_key(node, store.words[node + records.GUESS]))


@inlined
def is_guess_likely(store: Store, node: int) -> bool:
    least = _LIKELY_SHARE * store.notes[node + st.TOKEN_COUNT]
    return st.has(store, node, st.IS_GUESS_LIKELY) and bool(guess_count(store, node) >= least)


@inlined
def _is_usual(store: Store, node: int) -> bool:
    count = guess_count(store, node) if st.has(store, node, st.MAY_BECOME_SURE) else 0
    return count >= _SURE_COUNT and bool(count >= _SURE_SHARE * store.notes[node + st.TOKEN_COUNT])


@kernel
def _of_key(arena: Arena, store: Store, state: StateId, spacing: int) -> int:
    """One of many keys leads to where it first did, which is most often in the usual order."""
    key = st.key_of(st.NODE_OF_KEY, signatures.of(arena, store, state), spacing)
    node = st.look_up(store, key)
    if node == records.NOWHERE:
        node = of_state(arena, store, state, spacing)
        st.enter(store, key, node)
    return node


@kernel
def _find(arena: Arena, store: Store, state: StateId, spacing: int) -> int:
    """Write a node behind the last, and keep it unless another one can stand for it."""
    node = store.word_count
    if node + first_sets.MAX_RECORD_SIZE > store.capacity:
        raise AutomatonFullError
    burn(arena.scratch, _FUEL_PER_NODE)
    for field in range(st.NOTES_SIZE):
        store.notes[node + field] = 0
    store.notes[node + st.STATE] = state
    store.notes[node + st.SPACING] = spacing
    store.words[node + records.GUESS] = records.NO_GUESS
    store.words[node + records.AFTER_GUESS] = records.NOWHERE
    store.words[node + records.KIND] = records.OPEN
    store.words[node + records.MASK] = UNMASKED
    first_sets.describe(arena, store, node, state)

    may_close = (
        st.has(store, node, st.EXPECTS_SYNTAX) and store.notes[node + st.LIKELY_BYTE] in _CLOSERS
    )
    if may_close and st.has(store, node, st.IS_OPEN) and not gaps.is_between_values(spacing):
        store.notes[node + st.FLAGS] |= st.IS_IN_VALUE
        if st.has(store, node, st.HAS_A_RANGE):
            key = _value_key(arena, store, node)
            alike = st.look_up(store, key)
            if alike != records.NOWHERE:
                return alike
            st.enter(store, key, node)
    store.word_count = max(st.edges_end(store, node), node + st.NOTES_SIZE)
    return node


@inlined
def _value_key(arena: Arena, store: Store, node: int) -> int:
    """However long a value is so far, it closes in the same way."""
    state = StateId(store.notes[node + st.STATE])
    key = st.mix(0, states.step(arena, state, store.notes[node + st.LIKELY_BYTE]))
    for edge in range(st.first_edge(node), st.edges_end(store, node), records.EDGE_SIZE):
        key = st.mix(st.mix(key, store.words[edge + records.EDGE_SYMBOLS]), store.edge_flags[edge])
    if store.wants_masks:  # only near its limit does it need another mask
        key = st.mix(key, min(crossings.free_characters(arena, state) // _ROOM_STEP, 2))
    # Two branches of a pattern may go on differently. Text has no edges that lead on.
    if not st.has(store, node, st.IS_TEXT):
        key = st.mix(key, signatures.of(arena, store, state))
    return st.key_of(st.NODE_OF_VALUE, key, store.notes[node + st.SPACING])
