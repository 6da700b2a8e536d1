"""The kernels that Python calls for each step."""

from __future__ import annotations

from typing import Any

from vllm_structured_plugin.masks import arena as at
from vllm_structured_plugin.masks import rows, states, steering
from vllm_structured_plugin.masks.arena import Arena
from vllm_structured_plugin.masks.jit import kernel
from vllm_structured_plugin.masks.tokens import Tokens

# A request's line in the plan of a step. Its drafts follow, padded with -1.
STATE = 0  # 0 if its rows are filled elsewhere
ROOM = 1  # how many tokens it may still produce
FIRST_FED = 2  # drafts before this one are reasoning, which the constraint does not see
FIRST_MASKED = 3  # rows before this one get FREE_MASK
FREE_MASK = 4
SPENT = 5  # the fuel that its rows took
MISSES = 6  # how many of its masks were not in the table
DRAFTS = 7


@kernel
def fill(
    arena: Arena, tokens: Tokens, plan: Any, out: Any, held: Any, anything: int, fuel: int
) -> None:
    """Write each request's rows. `held` has the mask that each row of `out` holds, or 0."""
    stride = plan.shape[1] - DRAFTS + 1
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
                mask = steering.mask_within(arena, tokens, state, int(line[ROOM]) - position)
                line[MISSES] += mask >= before
            index = request * stride + position
            if held[index] != mask:
                rows.write(arena.pool, mask, int(held[index]), out[index])
                held[index] = mask
            if state == at.DEAD or position == stride - 1:
                continue
            draft = int(line[DRAFTS + position])
            if not _allows(out[index], draft):
                state = at.DEAD
            elif position >= line[FIRST_FED]:
                state = states.advance(arena, tokens, state, draft)
        line[SPENT] = fuel - arena.scratch.fuel


@kernel
def _allows(row: Any, token: int) -> bool:
    return 0 <= token < 32 * len(row) and bool(row[token >> 5] >> (token & 31) & 1)


@kernel
def advance(arena: Arena, tokens: Tokens, state: int, token: int, fuel: int) -> int:
    arena.scratch.fuel = fuel
    return states.advance(arena, tokens, state, token)
