"""The kernels that Python calls. Each call gets its own fuel."""

from __future__ import annotations

from typing import Any

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import masks, states, steering, threads
from vllm_structured_plugin.table.kernels.arena import Arena, Memory
from vllm_structured_plugin.table.kernels.jit import kernel, view
from vllm_structured_plugin.table.kernels.tokens import START, Tokens

# A request's line in the plan of a step. Its drafts follow, padded with -1.
STATE = 0  # 0 if its rows are filled elsewhere
TOKENS_LEFT = 1  # how many tokens it may still produce
FIRST_FED = 2  # drafts before this one are reasoning, which the constraint does not see
FIRST_MASKED = 3  # rows before this one get FREE_MASK
FREE_MASK = 4
SPENT = 5  # the fuel that its rows took
DRAFTS = 6


@kernel
def fill(
    memory: Memory, tokens: Tokens, fuel: int, plan: Any, out: Any, held: Any, anything: int
) -> tuple[int, int, int]:
    """Write each request's rows. `held` has the mask that each row of `out` holds, or 0.

    Returns how many masks were new, the most fuel that a request took, and the bytes in use.
    """
    misses = most_spent = 0
    arena, stride = _fuelled(memory, fuel), plan.shape[1] - DRAFTS + 1
    for request in range(len(plan)):
        arena.scratch.progress, arena.scratch.fuel = request, fuel
        line = plan[request]
        state = int(line[STATE])
        for position in range(stride if state else 0):
            if state == at.DEAD:
                mask = anything
            elif position < line[FIRST_MASKED]:
                mask = int(line[FREE_MASK])
            else:
                before = arena.scratch.pool_used
                mask = steering.mask_within(arena, tokens, state, int(line[TOKENS_LEFT]) - position)
                misses += mask >= before
            index = request * stride + position
            if held[index] != mask:
                masks.write(arena.pool, mask, int(held[index]), out[index])
                held[index] = mask
            if state == at.DEAD or position == stride - 1:
                continue
            draft = int(line[DRAFTS + position])
            if not _allows(out[index], draft):
                state = at.DEAD
            elif position >= line[FIRST_FED]:
                state = states.advance(arena, tokens, state, draft)
        line[SPENT] = fuel - arena.scratch.fuel
        most_spent = max(most_spent, line[SPENT])
    return misses, most_spent, 4 * arena.scratch.pool_used + 8 * arena.scratch.sets_used


@kernel
def _allows(row: Any, token: int) -> bool:
    return 0 <= token < 32 * len(row) and bool(row[token >> 5] >> (token & 31) & 1)


@kernel
def advance(memory: Memory, tokens: Tokens, fuel: int, state: int, token: int) -> int:
    return states.advance(_fuelled(memory, fuel), tokens, state, token)


@kernel
def is_steered(memory: Memory, tokens: Tokens, fuel: int, state: int, room: int) -> bool:
    return steering.is_steered(_fuelled(memory, fuel), tokens, state, room)


@kernel
def step(memory: Memory, fuel: int, state: int, byte: int) -> int:
    return states.step(_fuelled(memory, fuel), state, byte)


@kernel
def cost(memory: Memory, tokens: Tokens, fuel: int, state: int) -> int:
    return steering.cost(_fuelled(memory, fuel), tokens, state)


@kernel
def start(memory: Memory, fuel: int, entry: int, ends: int) -> int:
    return states.start(_fuelled(memory, fuel), entry, ends)


@kernel
def intern(memory: Memory, fuel: int, words: Any) -> int:
    return threads.intern(_fuelled(memory, fuel), words, len(words) // 2)


@kernel
def state_of(memory: Memory, fuel: int, name: int) -> int:
    return states.state_of(_fuelled(memory, fuel), name)


@kernel
def opened(memory: Memory, fuel: int, state: int) -> int:
    return states.opened(_fuelled(memory, fuel), state)


@kernel
def syntax_bytes(memory: Memory, tokens: Tokens, fuel: int, state: int, token: int) -> int:
    """A bit for each byte of a valid token, set if it is JSON's syntax there rather than data."""
    arena, bits = _fuelled(memory, fuel), 0
    first = int(tokens.spans[token, START])
    for index in range(min(tokens.spans[token + 1, START] - first, op.REGISTER_BITS)):
        symbol = int(tokens.symbols[first + index])
        if state == at.DEAD or symbol == at.AS_MARKUP:
            return 0
        for place in threads.members(arena, states.opened(arena, state))[::2]:
            here = place >> 32
            more = here >= at.RESERVED and arena.pool[here + op.OP] == op.SYNTAX
            while more:
                bits |= int(arena.pool[here + op.A] <= symbol <= arena.pool[here + op.B]) << index
                here += op.WIDTH
                more = arena.pool[here + op.OP] == op.ALSO
        state = states.step(arena, state, symbol)
    return bits


@view
def _fuelled(memory: Memory, fuel: int) -> Arena:
    arena = Arena(memory[0], memory[1], memory[2], memory[3][0])
    arena.scratch.fuel = fuel
    return arena
