"""Extends the automaton ahead of an output, the likeliest nodes first.

It is Dijkstra's search. The likely byte costs 1, and any other is a detour that costs more. An edge
is linked only when the search takes it, since most are never taken.
"""

from __future__ import annotations

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.drafts.kernels import (
    first_sets,
    guesser,
    nodes,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

BYTES_PER_TOKEN = 4
_DATA_DETOUR = 8  # such as another value of an enum, after which the ways soon meet
_SYNTAX_DETOUR = 16  # such as another key, after which they may never; times the choices
_MAX_DETOUR = 64
_FUEL_PER_VISIT = 6
_WHOLE = 10**9  # the reach of a search that has come to the end of every way

# An item of the queue packs a cost, a node, and an edge to take from there as its offset, or 0.
_OFFSET_BITS = 10
_NODE_BITS = 32


@inlined
def is_due(store: Store, node: int) -> bool:
    is_near_end = store.notes[node + st.REACH] < store.horizon
    return bool(is_near_end) and not st.has(store, node, st.IS_SEARCHED)


@kernel
def explore(arena: Arena, tokens: Tokens, store: Store, start: int, fuel_to_keep: int) -> None:
    """Search until only that much fuel is left. Another call goes on from there."""
    limit = store.horizon * 3 // 2  # so that the next few steps need no search
    store.search_number += 1
    store.queue_length = 0
    _push(store, 0, start, 0)
    visit_count = 0
    reach = _WHOLE
    while store.queue_length:
        cost, node, offset = _pop(store)
        if offset == 0 and store.notes[node + st.VISITED_IN] == store.search_number:
            continue
        is_done = cost >= limit or visit_count == st.MAX_VISITS
        if is_done or arena.scratch.fuel < fuel_to_keep:
            store.notes[start + st.FLAGS] |= st.IS_SEARCHED if is_done else 0
            reach = cost
            break
        if offset:
            _take_edge(arena, store, cost, node, node + offset)
            continue

        burn(arena.scratch, _FUEL_PER_VISIT)
        store.notes[node + st.VISITED_IN] = store.search_number
        store.visits[visit_count, 0] = node
        store.visits[visit_count, 1] = cost
        visit_count += 1
        if store.notes[node + st.REACH] < _WHOLE // 2:
            if not st.has(store, node, st.IS_GUESSED):
                guesser.guess(arena, tokens, store, node)
            _queue_ways(store, cost, node)

    for index in range(visit_count):
        known = store.visits[index, 0] + st.REACH
        store.notes[known] = max(store.notes[known], reach - store.visits[index, 1])


@inlined
def _queue_ways(store: Store, cost: int, node: int) -> None:
    choices = 0
    for edge in range(st.first_edge(node), st.edges_end(store, node), records.EDGE_SIZE):
        choices += store.edge_flags[edge] & (st.READS_SYNTAX | st.IS_WHITESPACE) == st.READS_SYNTAX
    for edge in range(st.first_edge(node), st.edges_end(store, node), records.EDGE_SIZE):
        if not store.edge_flags[edge] & (st.IS_WHITESPACE | st.IS_IGNORED):
            _push(store, cost + _cost(store, node, edge, choices), node, edge - node)

    after_guess = int(store.words[node + records.AFTER_GUESS])  # it may have been learnt
    if after_guess != records.NOWHERE:
        _push(store, cost + BYTES_PER_TOKEN, after_guess, 0)


@inlined
def _cost(store: Store, node: int, edge: int, choices: int) -> int:
    low = st.low_of(store, edge)
    if low <= store.notes[node + st.LIKELY_BYTE] <= st.high_of(store, edge):
        return 1
    if not store.edge_flags[edge] & st.READS_SYNTAX:
        return _DATA_DETOUR
    if st.has(store, node, st.IS_TEXT) and low == first_sets.QUOTE:
        return _MAX_DETOUR  # it closes a key that the schema does not name
    return min(_SYNTAX_DETOUR * choices, _MAX_DETOUR)  # the more there are, the less likely is each


@inlined
def _take_edge(arena: Arena, store: Store, cost: int, node: int, edge: int) -> None:
    """Link the way over an edge, after the likely white space, and queue the nodes on it."""
    byte = st.low_of(store, edge)
    target = node
    for _ in range(st.MAX_TEXT_LENGTH):
        written = nodes.toward(arena, store, target, byte)
        target = nodes.after(arena, store, target, written)
        if target == records.FORBIDDEN:
            return
        _push(store, cost, target, 0)
        if written == byte:
            # An output that leaves the white space out is still followed, if in the wrong spacing.
            if not store.edge_flags[edge] & st.IS_LINKED:
                st.write(store, edge + records.EDGE_TARGET, target)
            return


@kernel
def _push(store: Store, cost: int, node: int, offset: int) -> None:
    """Add to the binary heap. If it is full, the search ends before it could need more."""
    if store.queue_length == st.MAX_QUEUED:
        return
    item = (cost << _NODE_BITS | node) << _OFFSET_BITS | offset
    index = store.queue_length
    store.queue_length += 1
    while index and store.queue[(index - 1) // 2] > item:
        store.queue[index] = store.queue[(index - 1) // 2]
        index = (index - 1) // 2
    store.queue[index] = item


@inlined
def _pop(store: Store) -> tuple[int, int, int]:
    queue = store.queue
    cheapest = int(queue[0])
    store.queue_length -= 1
    last = queue[store.queue_length]
    index = 0
    while 2 * index + 1 < store.queue_length:
        child = 2 * index + 1
        child += child + 1 < store.queue_length and queue[child + 1] < queue[child]
        if queue[child] >= last:
            break
        queue[index] = queue[child]
        index = child
    queue[index] = last
    node = cheapest >> _OFFSET_BITS & ((1 << _NODE_BITS) - 1)
    return cheapest >> (_NODE_BITS + _OFFSET_BITS), node, cheapest & ((1 << _OFFSET_BITS) - 1)
