"""Lets a request's history skip the tokens that end no entry, as it catches up with the output.

Python takes tens of microseconds to find the scopes of a new state, and in a new schema nearly
every byte leads to one. But until an entry ends, the history needs to know only which of its scopes
have closed, and where the open entry began.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.runtime.table.ids import DEAD, NO_SET, SetId, StateId
from vllm_structured_plugin.runtime.table.kernels import bloom, states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_STACK_SETS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, spelling_of
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

_MAX_SCOPES = 62  # a bit for each must fit in a signed 64-bit integer


@kernel
def skip(
    arena: Arena,
    tokens: Tokens,
    state: StateId,
    output: NDArray[np.int64],
    scopes: NDArray[np.int64],
) -> tuple[int, StateId, int]:
    """Read valid tokens, from a state in which no entry has a byte yet.

    It stops before one that ends an entry, or begins any but a plain string. Returns how many it
    has read, the state after them, and the bytes in the open entry. Of the state's `scopes`, those
    that have closed become NO_SET, since a later scope may have the same id.
    """
    if len(scopes) > _MAX_SCOPES:
        return 0, state, 0
    scan = bloom.scan_of(bloom.NO_FILTER)
    count = 0
    for token in output:
        onward, _ = bloom.read(arena, tokens, state, int(token), scan, bloom.NO_FILTER, True)
        if onward.mode == bloom.UNSURE:
            break
        target = _past(arena, tokens, state, int(token), scopes)
        if target == DEAD:
            break
        state = target
        scan = onward
        count += 1
    return count, state, scan.length if scan.mode == bloom.IN_STRING else 0


@inlined
def _past(
    arena: Arena, tokens: Tokens, state: StateId, token: int, scopes: NDArray[np.int64]
) -> StateId:
    """Return the state after the token, or DEAD, with `scopes` unchanged, if it must be read."""
    closed = 0  # a bit for each of the scopes
    state = states.before_token(arena, tokens, state, token)
    for symbol in spelling_of(tokens, token):
        source = states.set_of(arena, state)
        state = states.step(arena, state, int(symbol))
        if state == DEAD or states.flags_of(arena, state) & at.AT_ENTRY_END:
            return DEAD
        target = states.set_of(arena, state)
        if len(scopes) == 0 or _have_same_callers(arena, source, target):
            continue
        if threads.reachable(arena, target, arena.scratch.stack_sets) == MAX_STACK_SETS:
            return DEAD
        for index in range(len(scopes)):
            if not threads.was_reached(arena, SetId(scopes[index])):
                closed |= 1 << index
    for index in range(len(scopes)):
        if closed >> index & 1:
            scopes[index] = NO_SET
    return state


@inlined
def _have_same_callers(arena: Arena, first: SetId, second: SetId) -> bool:
    if threads.size(arena, first) != threads.size(arena, second):
        return False
    for index in range(threads.size(arena, first)):
        callers = threads.member(arena, first, index).callers
        if callers != threads.member(arena, second, index).callers:
            return False
    return True
