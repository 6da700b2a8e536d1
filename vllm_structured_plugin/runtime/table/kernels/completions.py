"""A state's shortest completion, and the tokens that it needs.

The completion is found by always taking the byte that leaves the least distance, and it needs the
fewest tokens that spell it. So some token always lowers the need. Where the completion would repeat
an entry, the program names a reserve, and that is added.

A state that names tokens is left by a whole token: one that it names, or that of a single byte.
Only so does the completion follow the threads that take a token for its id.

The program must have its distances.
"""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import classes, named, states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_COMPLETION_BYTES
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    FIRST_CHILD,
    NO_PROMISE,
    NO_TOKEN,
    ROOT,
    SYMBOL,
    TOKEN,
    Tokens,
    first_child_from,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import FAR
from vllm_structured_plugin.runtime.table.limits import TooComplexError

_FIRST_PRINTABLE = 0x20
_NO_STEP = -1
_FIRST_TOKEN = 256  # a step of a completion is a byte, or else this plus a token
_NO_NODE = -1


@kernel
def _next_step(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return the next step of an incomplete state's shortest completion."""
    if arena.pool[state + at.NEXT_STEP] == 0:
        best = _nearest_byte(arena, state)
        if states.flags_of(arena, state) & at.NAMES_TOKENS:
            best = _nearest_token(arena, tokens, state, best)
        if best == _NO_STEP:
            raise TooComplexError
        arena.pool[state + at.NEXT_STEP] = 1 + best
    return int(arena.pool[state + at.NEXT_STEP]) - 1


@inlined
def _nearest_byte(arena: Arena, state: StateId) -> int:
    best = _NO_STEP
    nearest = FAR + 1
    class_map = states.class_map_of(arena, state)
    # Of equals, prefer what can be printed.
    for byte, end in ((_FIRST_PRINTABLE, at.AS_MARKUP), (0, _FIRST_PRINTABLE)):
        while byte < end:
            target = states.step_by(arena, state, class_map, byte)
            if target != DEAD and states.distance(arena, target) < nearest:
                best = byte
                nearest = states.distance(arena, target)
            byte = classes.next_class(arena, class_map, byte)
    return best


@kernel
def _nearest_token(arena: Arena, tokens: Tokens, state: StateId, byte: int) -> int:
    """Return the step by the best of the named tokens and the byte's own."""
    best = _NO_STEP
    nearest = FAR + 1
    root = int(tokens.promises[NO_PROMISE, ROOT])
    node = _NO_NODE if byte == _NO_STEP else _child(tokens, root, byte)
    if node != _NO_NODE and tokens.trie[node, TOKEN] != NO_TOKEN:
        best = _FIRST_TOKEN + int(tokens.trie[node, TOKEN])
        nearest = states.distance(arena, states.step(arena, state, byte)) + 1
    set_id = states.set_of(arena, state)
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        token, end = named.ids_of(arena, thread)
        if threads.distance(arena, thread) < nearest:
            while token < end and states.advance(arena, tokens, state, token) == DEAD:
                token += 1
            if token < end:
                best = _FIRST_TOKEN + token
                nearest = threads.distance(arena, thread)
    return best


@kernel
def _after_step(arena: Arena, tokens: Tokens, state: StateId) -> StateId:
    step = _next_step(arena, tokens, state)
    if step < _FIRST_TOKEN:
        return states.step(arena, state, step)
    return states.advance(arena, tokens, state, step - _FIRST_TOKEN)


@kernel
def tokens_needed(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return the tokens that it takes to complete the output and end it."""
    pool = arena.pool
    completion = arena.scratch.completion
    # Follow the completion until the need is known, and then work backwards.
    length = 0
    onward = state
    while pool[onward + at.TOKENS_NEEDED] == 0 and states.status(arena, onward) == at.INCOMPLETE:
        if length == MAX_COMPLETION_BYTES:
            raise TooComplexError
        completion[length] = onward
        length += 1
        onward = _after_step(arena, tokens, onward)
    if states.status(arena, onward) == at.COMPLETE:
        pool[onward + at.TOKENS_NEEDED] = 1
    for index in range(length - 1, -1, -1):
        earlier = StateId(completion[index])
        pool[earlier + at.TOKENS_NEEDED] = 1 + _min_needed_after_a_token(arena, tokens, earlier)
    return int(pool[state + at.TOKENS_NEEDED])


@kernel
def _min_needed_after_a_token(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return the least need after any token that spells the completion's start, or FAR.

    The later states of the completion must have their TOKENS_NEEDED.
    """
    if states.flags_of(arena, state) & at.NAMES_TOKENS:
        return int(arena.pool[_after_step(arena, tokens, state) + at.TOKENS_NEEDED])
    node = int(tokens.promises[NO_PROMISE, ROOT])
    fewest = FAR
    reserve = 0
    while states.status(arena, state) == at.INCOMPLETE:
        byte = _next_step(arena, tokens, state)
        node = _child(tokens, node, byte) if byte < _FIRST_TOKEN else _NO_NODE
        if node == _NO_NODE:
            break
        reserve += _reserve_at(arena, state)
        state = states.step(arena, state, byte)
        if tokens.trie[node, TOKEN] != NO_TOKEN:
            fewest = min(fewest, reserve + int(arena.pool[state + at.TOKENS_NEEDED]))
    return fewest


@inlined
def _reserve_at(arena: Arena, state: StateId) -> int:
    reserve = 0
    if states.flags_of(arena, state) & at.AT_ENTRY_END:
        set_id = states.set_of(arena, state)
        for index in range(threads.size(arena, set_id)):
            address = threads.member(arena, set_id, index).address
            if arena.pool[address + op.OP] == op.END_ENTRY:
                reserve = max(reserve, op.entry_reserve(arena.pool, address))
    return reserve


@inlined
def _child(tokens: Tokens, node: int, symbol: int) -> int:
    end = int(tokens.trie[node + 1, FIRST_CHILD])
    child = first_child_from(tokens, int(tokens.trie[node, FIRST_CHILD]), end, symbol)
    return child if child < end and tokens.trie[child, SYMBOL] == symbol else _NO_NODE
