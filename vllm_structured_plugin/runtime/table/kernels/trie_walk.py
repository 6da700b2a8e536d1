"""Finds the tokens that a state allows, by walking a trie alongside it.

A forbidden byte cuts off a whole branch, so a state that allows few tokens is quick. One that
allows most is quick if a promise covers them (see `tokens.py`), since only the rest are walked.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import classes, slices, states, threads
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    BESIDE_STRING,
    EMPTY_ROW,
    FIRST_CHILD,
    LONGEST,
    NO_PROMISE,
    ROOT,
    SYMBOL,
    Tokens,
    first_child_from,
    promised_row,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread

_NODES_PER_FUEL = 4  # following a known transition is less work than running a thread
_FEW_CHILDREN = 8  # trying so many is quicker than a binary search


class Allowed(NamedTuple):
    """The tokens that a state allows: those of a row, and those at the nodes of the walk."""

    row: int  # one of the vocabulary's
    node_count: int  # in `scratch.walk_nodes`, where they ascend
    slice_completion: int  # if the row is a slice's, the greatest distance after its tokens


class _Shortcut(NamedTuple):
    promise: int
    characters: int  # it holds for the tokens that have at most this many


@kernel
def find_allowed(arena: Arena, tokens: Tokens, state: StateId) -> Allowed:
    """Stop tokens are taken for the text that they spell, so the caller must see to them."""
    promise, characters = _best_shortcut(arena, tokens, state)
    if promise == NO_PROMISE:
        proof = slices.largest_allowed(arena, tokens, state)
        row = EMPTY_ROW
        if proof.promise != NO_PROMISE:
            row = promised_row(tokens, proof.promise, proof.longest_token)
        node_count = _walk(arena, tokens, state, proof.promise, 0)
        return Allowed(row, node_count, proof.longest_completion)

    # The shortcut's trie lacks the tokens that it rules out, which other threads may well allow.
    node_count = 0
    others = _part(arena, tokens, state, promise, False)
    if others != DEAD:
        # A key's pattern may allow most tokens, but those in the string's row need no second try.
        is_whole_row = promise == op.IN_STRING and characters == tokens.promises[promise, LONGEST]
        node_count = _walk(arena, tokens, others, BESIDE_STRING if is_whole_row else NO_PROMISE, 0)
    takers = _part(arena, tokens, state, promise, True)
    node_count = _walk(arena, tokens, takers, promise, node_count)
    return Allowed(promised_row(tokens, promise, characters), node_count, 0)


@inlined
def walk_all(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Try every token, to have the state after each. Returns the number of nodes in the walk."""
    return _walk(arena, tokens, state, NO_PROMISE, 0)


@kernel
def is_within_string(arena: Arena, tokens: Tokens, state: StateId) -> bool:
    """Return whether all of the state's threads take the shortcut of a JSON string."""
    return _part(arena, tokens, state, op.IN_STRING, False) == DEAD


@inlined
def walk_past_string(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Do as `walk_all` does, for just the tokens that may end a string or hold an escape."""
    return _walk(arena, tokens, state, op.IN_STRING, 0)


@kernel
def _walk(arena: Arena, tokens: Tokens, state: StateId, promise: int, first: int) -> int:
    """List the live nodes of the promise's trie from index `first` on. Returns where they end.

    The list is also the queue of a breadth-first search. `indexing.py` has checked that it fits.
    """
    trie = tokens.trie
    nodes = arena.scratch.walk_nodes
    node_states = arena.scratch.walk_states
    nodes[first] = tokens.promises[promise, ROOT]
    node_states[first] = state
    done = first
    end = first + 1
    while done < end:
        node = nodes[done]
        source = StateId(node_states[done])
        done += 1
        child = int(trie[node, FIRST_CHILD])
        children_end = int(trie[node + 1, FIRST_CHILD])
        if child == children_end:
            continue
        class_map = states.class_map_of(arena, source)
        while child < children_end:
            symbol = int(trie[child, SYMBOL])
            target = states.step_by(arena, source, class_map, symbol)
            child += 1
            if target != DEAD:
                nodes[end] = child - 1
                node_states[end] = target
                end += 1
            elif children_end - child > _FEW_CHILDREN:  # so skip the rest of the dead class
                following = classes.next_class(arena, class_map, symbol)
                child = first_child_from(tokens, child, children_end, following)
    burn(arena.scratch, (end - first) // _NODES_PER_FUEL)
    return end


@inlined
def _best_shortcut(arena: Arena, tokens: Tokens, state: StateId) -> _Shortcut:
    """Return the shortcut of the highest kind, and of those the one for the longest tokens."""
    set_id = states.set_of(arena, state)
    best = _Shortcut(NO_PROMISE, 0)
    for index in range(threads.size(arena, set_id)):
        shortcut = _shortcut_of(arena, tokens, threads.member(arena, set_id, index))
        if (shortcut.promise, shortcut.characters) > (best.promise, best.characters):
            best = shortcut
    return best


@inlined
def _shortcut_of(arena: Arena, tokens: Tokens, thread: Thread) -> _Shortcut:
    if not threads.is_at_shortcut(arena, thread):
        return _Shortcut(NO_PROMISE, 0)
    kind = op.shortcut_kind(arena.pool, thread.address)
    margin = op.shortcut_margin(arena.pool, thread.address)
    characters_left = op.shortcut_limit(arena.pool, thread.address) - thread.register
    longest_token = int(tokens.promises[kind, LONGEST])
    horizon = op.shortcut_horizon(arena.pool, thread.address)
    if horizon != op.NO_HORIZON and horizon < longest_token:
        return _Shortcut(NO_PROMISE, 0)
    # Within the margin, it depends on its characters whether a token is allowed.
    if margin > 0 and characters_left - margin < longest_token:
        return _Shortcut(NO_PROMISE, 0)
    return _Shortcut(kind, min(characters_left, longest_token))


@kernel
def _part(arena: Arena, tokens: Tokens, state: StateId, promise: int, takes_it: bool) -> StateId:
    """Return the state of only the threads that take this shortcut, or of only the others."""
    set_id = states.set_of(arena, state)
    count = 0
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        if (_shortcut_of(arena, tokens, thread).promise == promise) == takes_it:
            threads.write(arena.scratch.new_set, count, thread)
            count += 1
    if count == 0:
        return DEAD
    if count == threads.size(arena, set_id):
        return state
    return states.state_of(arena, threads.intern(arena, arena.scratch.new_set, count))


@kernel
def representative(arena: Arena, tokens: Tokens, state: StateId) -> StateId:
    """Return a state with the same mask, but without counts that are far from their limit.

    Without it, each character of a string with a `maxLength` would take a mask of its own.
    """
    set_id = states.set_of(arena, state)
    count = threads.size(arena, set_id)
    longest_token = tokens.promises[NO_PROMISE, LONGEST]
    has_forgotten = False
    for index in range(count):
        thread = threads.member(arena, set_id, index)
        if threads.is_at_shortcut(arena, thread):
            limit = op.shortcut_limit(arena.pool, thread.address)
            margin = op.shortcut_margin(arena.pool, thread.address)
            if thread.register + longest_token < limit - margin:
                thread = Thread(thread.address, thread.callers, threads.FORGOTTEN)
                has_forgotten = True
        threads.write(arena.scratch.new_set, index, thread)
    if not has_forgotten:
        return state
    return states.state_of(arena, threads.intern(arena, arena.scratch.new_set, count))
