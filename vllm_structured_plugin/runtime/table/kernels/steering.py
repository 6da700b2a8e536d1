"""Steering, for `finish_within_budget`: masks that leave an output enough tokens to end validly.

Some token always lowers a state's need (see `completions.py`). So an output is never stranded if
it is allowed only the tokens after which the need still fits the tokens left.

To find those, every token is tried. Two quicker bounds usually show that none is ruled out.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, MaskId, StateId
from vllm_structured_plugin.runtime.table.kernels import (
    classes,
    masks,
    named,
    states,
    threads,
    trie_walk,
)
from vllm_structured_plugin.runtime.table.kernels.completions import tokens_needed
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, allocate
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_PLAIN_STATES
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    EMPTY_ROW,
    LONGEST,
    NO_PROMISE,
    NO_TOKEN,
    TOKEN,
    TWIN,
    Tokens,
    token_count,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import FAR

_MAX_CHARACTER_LENGTH = len(r"\u0000")  # in bytes, as a completion spells it
# An output with no budget has UNLIMITED tokens left, less the position of a draft.
_NO_BUDGET = op.UNLIMITED // 2
_FIRST_PRINTABLE = 0x20
_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_NO_LINK = 0


@inlined
def has_budget(tokens_left: int) -> bool:
    return tokens_left < _NO_BUDGET


@kernel
def _longest_completion(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return a bound on the distance after any one token. It uses the promises, so it is quick."""
    pool = arena.pool
    if pool[state + at.MAX_COMPLETION_LENGTH] == 0:
        allowed = trie_walk.find_allowed(arena, tokens, state)
        longest = allowed.slice_completion
        for index in range(allowed.node_count):
            target = StateId(arena.scratch.walk_states[index])
            longest = max(longest, states.distance(arena, target))
        set_id = states.set_of(arena, state)
        for index in range(threads.size(arena, set_id)):
            thread = threads.member(arena, set_id, index)
            if threads.is_at_shortcut(arena, thread):
                # A promised token may stop within a character, and make the whole margin due.
                characters = 1 + op.shortcut_margin(pool, thread.address)
                setback = characters * _MAX_CHARACTER_LENGTH
                longest = max(longest, threads.distance(arena, thread) + setback)
            elif op.reads_a_token(pool[thread.address + op.OP]):
                longest = max(longest, threads.distance(arena, thread))
        pool[state + at.MAX_COMPLETION_LENGTH] = 1 + longest
    return int(pool[state + at.MAX_COMPLETION_LENGTH]) - 1


@kernel
def _max_tokens_needed(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return the highest need after any one token. It tries every token, so it is slow."""
    if arena.pool[state + at.MAX_TOKENS_NEEDED] == 0:
        if states.flags_of(arena, state) & at.NAMES_TOKENS:
            most = _try_with_named(arena, tokens, state, masks.begin(arena, tokens, EMPTY_ROW), 0)
        else:
            most = _max_needed_in_walk(arena, tokens, trie_walk.walk_all(arena, tokens, state))
        arena.pool[state + at.MAX_TOKENS_NEEDED] = 1 + most
    return int(arena.pool[state + at.MAX_TOKENS_NEEDED]) - 1


@kernel
def _max_needed_in_walk(arena: Arena, tokens: Tokens, node_count: int) -> int:
    scratch = arena.scratch
    most = 0
    for index in range(node_count):
        if tokens.trie[scratch.walk_nodes[index], TOKEN] != NO_TOKEN:
            most = max(most, tokens_needed(arena, tokens, StateId(scratch.walk_states[index])))
    return most


@kernel
def _need_bound(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return a bound on the need after any one token, or FAR. It is quick within a string.

    A long `minLength` makes a new state of every character, too many to try every token in each.
    """
    if arena.pool[state + at.NEED_BOUND] == 0:
        bound = FAR
        if trie_walk.is_within_string(arena, tokens, state):
            node_count = trie_walk.walk_past_string(arena, tokens, state)
            bound = _max_needed_in_walk(arena, tokens, node_count)
            bound = max(bound, _max_needed_after_plain_text(arena, tokens, state))
        arena.pool[state + at.NEED_BOUND] = 1 + bound
    return int(arena.pool[state + at.NEED_BOUND]) - 1


@kernel
def _max_needed_after_plain_text(arena: Arena, tokens: Tokens, start: StateId) -> int:
    """Return the highest need after a token's length of text with no quote or escape."""
    reached = arena.scratch.plain_states
    reached[0] = start
    count = 1
    done = 0
    most = 0
    for _ in range(tokens.promises[NO_PROMISE, LONGEST]):
        level_end = count
        while done < level_end:
            state = StateId(reached[done])
            done += 1
            class_map = states.class_map_of(arena, state)
            byte = _FIRST_PRINTABLE
            while byte < at.AS_MARKUP:
                if byte in (_QUOTE, _BACKSLASH):
                    byte += 1
                    continue
                target = states.step_by(arena, state, class_map, byte)
                byte = classes.next_class(arena, class_map, byte)
                if target != DEAD and not _is_among(reached, count, target):
                    if count == MAX_PLAIN_STATES:
                        return FAR
                    reached[count] = target
                    count += 1
    for index in range(count):
        most = max(most, tokens_needed(arena, tokens, StateId(reached[index])))
    return most


@inlined
def _is_among(listed: NDArray[np.int32], count: int, state: StateId) -> bool:
    index = count - 1  # it is likeliest among the latest
    while index >= 0 and listed[index] != state:
        index -= 1
    return index >= 0


@kernel
def is_steered(arena: Arena, tokens: Tokens, state: StateId, tokens_left: int) -> bool:
    """Return whether having so few tokens left rules out a token that the constraint allows."""
    if not has_budget(tokens_left) or states.status(arena, state) == at.FINISHED:
        return False
    representative = trie_walk.representative(arena, tokens, state)
    left_after_a_token = tokens_left - 1
    # At worst, a completion takes a token for each of its bytes, and then the stop token.
    if left_after_a_token >= _longest_completion(arena, tokens, representative) + 1:
        return False
    if left_after_a_token >= _need_bound(arena, tokens, representative):
        return False
    return left_after_a_token < _max_tokens_needed(arena, tokens, representative)


@kernel
def mask_within(arena: Arena, tokens: Tokens, state: StateId, tokens_left: int) -> MaskId:
    """Return the state's mask without the tokens after which it could not end in time."""
    if not is_steered(arena, tokens, state, tokens_left):
        return masks.mask_of(arena, tokens, state)
    pool = arena.pool
    # If it is too late already, at least go the shortest way.
    tokens_left = max(tokens_left, tokens_needed(arena, tokens, state))
    link = int(pool[state + at.STEERED_MASKS])
    while link != _NO_LINK and pool[link + at.LINK_TOKENS_LEFT] != tokens_left:
        link = int(pool[link + at.LINK_OLDER])
    if link == _NO_LINK:
        mask = _compute_steered_mask(arena, tokens, state, tokens_left)
        link = allocate(arena, at.LINK_SIZE)
        pool[link + at.LINK_TOKENS_LEFT] = tokens_left
        pool[link + at.LINK_MASK] = mask
        pool[link + at.LINK_OLDER] = pool[state + at.STEERED_MASKS]
        pool[state + at.STEERED_MASKS] = link
    return MaskId(pool[link + at.LINK_MASK])


@kernel
def _compute_steered_mask(arena: Arena, tokens: Tokens, state: StateId, tokens_left: int) -> MaskId:
    base = masks.begin(arena, tokens, EMPTY_ROW)
    if states.flags_of(arena, state) & at.NAMES_TOKENS:
        _try_with_named(arena, tokens, state, base, tokens_left)
    else:
        _allow_those_that_fit(arena, tokens, state, base, tokens_left)
    stop_tokens = states.stop_tokens_of(arena, state)
    for index in range(threads.size(arena, stop_tokens)):
        end = threads.member(arena, stop_tokens, index).register
        target = states.advance(arena, tokens, state, end)
        fits = target != DEAD and tokens_needed(arena, tokens, target) < tokens_left
        masks.set_allowed(arena, base, end, fits)
    return masks.finish(arena, tokens, base)


@inlined
def _allow_those_that_fit(
    arena: Arena, tokens: Tokens, state: StateId, base: int, tokens_left: int
) -> None:
    for index in range(trie_walk.walk_all(arena, tokens, state)):
        node = int(arena.scratch.walk_nodes[index])
        target = StateId(arena.scratch.walk_states[index])
        is_token = tokens.trie[node, TOKEN] != NO_TOKEN
        if is_token and tokens_needed(arena, tokens, target) < tokens_left:
            masks.allow_node(arena, tokens, base, node)


@kernel
def _try_with_named(
    arena: Arena, tokens: Tokens, state: StateId, base: int, tokens_left: int
) -> int:
    """Allow the tokens that fit, in a state that names some. Return the highest need after any."""
    set_id = states.set_of(arena, state)
    most = 0
    # The ids between two boundaries lead to one state, unless their bytes are read as well.
    first = 0
    while first < token_count(tokens):
        end = named.next_boundary(arena, tokens, set_id, first)
        if named.is_named(arena, set_id, first):
            target = states.state_of(arena, named.after(arena, set_id, first))
            most = max(most, tokens_needed(arena, tokens, target))
            if tokens_needed(arena, tokens, target) < tokens_left:
                masks.allow_range(arena, tokens, base, first, end)
        first = end
    for index in range(trie_walk.walk_all(arena, tokens, state)):
        token = int(tokens.trie[arena.scratch.walk_nodes[index], TOKEN])
        while token != NO_TOKEN:
            target = StateId(arena.scratch.walk_states[index])
            if named.is_named(arena, set_id, token):
                target = states.advance(arena, tokens, state, token)
            if target != DEAD:  # as a stop token may be, which the caller sees to
                needed = tokens_needed(arena, tokens, target)
                most = max(most, needed)
                masks.set_allowed(arena, base, token, needed < tokens_left)
            token = int(tokens.spans[token, TWIN])
    return most
