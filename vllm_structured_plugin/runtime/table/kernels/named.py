"""Threads that read a whole token, which the program names by its id.

All else in the table moves by symbols. So before a token's symbols are read, each thread that names
the token calls a rule that reads as many bytes as it has, of any kind. That rule is a tail of the
*skipping code*, which lies after the vocabulary's rows. The threads that name no such
token end at the first symbol.
"""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import NO_SET, SetId
from vllm_structured_plugin.runtime.table.kernels import closure, threads
from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP, Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_THREADS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    Tokens,
    spelling_of,
    token_count,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.limits import TooComplexError

_THREADS_PER_FUEL = 4  # comparing a token with a range is less work than running a thread


def skipping_code(longest_token: int) -> list[int]:
    """Return readers of so many bytes, and a RETURN. As markup, they take a special token too."""
    return [op.MARKUP, 0, 255, op.WIDTH, 0] * longest_token + [op.RETURN, 0, 0, 0, 0]


@inlined
def ids_of(arena: Arena, thread: Thread) -> tuple[int, int]:
    """Return the first id that a thread names, and the one after its last. They may be equal."""
    pool = arena.pool
    if not op.reads_a_token(pool[thread.address + op.OP]):
        return 0, 0
    return int(pool[thread.address + op.A]), int(pool[thread.address + op.B]) + 1


@kernel
def before_symbols(
    arena: Arena, tokens: Tokens, set_id: SetId, token: int, is_special_stop: bool
) -> SetId:
    """Return the set with one more thread if any names the token, and else the same set."""
    spelling = spelling_of(tokens, token)
    callers = _continuations(arena, set_id, token, is_special_stop)
    if callers == NO_SET or len(spelling) == 0:
        return set_id
    count = threads.size(arena, set_id)
    if count == MAX_THREADS:
        raise TooComplexError
    for index in range(count):
        threads.write(arena.scratch.new_set, index, threads.member(arena, set_id, index))
    length = len(spelling) // 2 if spelling[0] == AS_MARKUP else len(spelling)
    skipping = Address(arena.scratch.skipping_end - op.WIDTH * length)
    threads.write(arena.scratch.new_set, count, Thread(skipping, callers, 0))
    return threads.intern(arena, arena.scratch.new_set, count + 1)


@kernel
def after(arena: Arena, set_id: SetId, token: int) -> SetId:
    """Return the threads after a token that none reads by its bytes, and that is no stop token."""
    callers = _continuations(arena, set_id, token, False)
    closure.begin(arena.scratch)
    closure.visit(arena.scratch, Address(arena.scratch.skipping_end), callers, 0)
    return closure.finish(arena)


@kernel
def next_boundary(arena: Arena, tokens: Tokens, set_id: SetId, token: int) -> int:
    """Return the next id that other threads name than this one, or else the end of all ids."""
    boundary = token_count(tokens)
    burn(arena.scratch, 1 + threads.size(arena, set_id) // _THREADS_PER_FUEL)
    for index in range(threads.size(arena, set_id)):
        for bound in ids_of(arena, threads.member(arena, set_id, index)):
            if token < bound < boundary:
                boundary = bound
    return boundary


@kernel
def is_named(arena: Arena, set_id: SetId, token: int) -> bool:
    burn(arena.scratch, threads.size(arena, set_id) // _THREADS_PER_FUEL)
    for index in range(threads.size(arena, set_id)):
        first, end = ids_of(arena, threads.member(arena, set_id, index))
        if first <= token < end:
            return True
    return False


@kernel
def _continuations(arena: Arena, set_id: SetId, token: int, is_special_stop: bool) -> SetId:
    """Return what the threads that name the token become after it, or NO_SET if none does."""
    count = 0
    burn(arena.scratch, 1 + threads.size(arena, set_id) // _THREADS_PER_FUEL)
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        first, end = ids_of(arena, thread)
        is_passed_over = is_special_stop and arena.pool[thread.address + op.OP] == op.TOKEN_RANGE
        if first <= token < end and not is_passed_over:
            then = op.next_address(arena.pool, thread.address)
            threads.write(
                arena.scratch.new_set, count, Thread(then, thread.callers, thread.register)
            )
            count += 1
    if count == 0:
        return NO_SET
    return threads.intern(arena, arena.scratch.new_set, count)
