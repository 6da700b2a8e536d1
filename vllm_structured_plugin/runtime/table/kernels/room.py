"""The *room* of a state in an entry's JSON string: how many bytes can come before it has to close.

A string with room to outgrow all earlier entries can always be made new. So it is a repeat only
once it is closed, and no token before that needs to be tried.
"""

from __future__ import annotations

from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import crossings, states
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, spelling_of
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

ENDLESS = 2**30
QUOTE = ord('"')
BACKSLASH = ord("\\")

_MAX_DEPTH = 64  # bytes. The search stops there, or after this many states:
_MAX_STATES = 256
_MAX_ESCAPE_LENGTH = len(r"\u0041")  # for one byte of the value
_FUEL_PER_STATE = 32  # to try every byte


@inlined
def of(arena: Arena, state: StateId) -> int:
    """Return a lower bound on the state's room. This may use up the latest walk of a trie."""
    if arena.pool[state + at.ROOM] == 0:
        arena.pool[state + at.ROOM] = 1 + _search(arena, state)
    return int(arena.pool[state + at.ROOM]) - 1


@inlined
def after_quote(arena: Arena, state: StateId) -> int:
    """Return the room in an entry that starts here, or 0 if it cannot be a string."""
    in_quotes = states.step(arena, state, QUOTE)
    return of(arena, in_quotes) if _is_in_entry(arena, in_quotes) else 0


@kernel
def after_crossing(arena: Arena, tokens: Tokens, state: StateId) -> int:
    """Return the least room that a crossing token leaves. The state must have such tokens."""
    if arena.pool[state + at.CROSSING_ROOM] == 0:
        listed = arena.pool[state + at.CROSSINGS]
        least = ENDLESS
        for index in range(arena.pool[listed + at.LIST_LENGTH]):
            token = int(arena.pool[listed + at.LIST_TOKENS + index])
            least = min(least, _after_token(arena, tokens, state, token))
        arena.pool[state + at.CROSSING_ROOM] = 1 + least
    return int(arena.pool[state + at.CROSSING_ROOM]) - 1


@kernel
def _after_token(arena: Arena, tokens: Tokens, state: StateId, token: int) -> int:
    """0 unless all that it has of a new entry is white space and the opening quote."""
    spelling = spelling_of(tokens, token)
    has_begun = False
    for index in range(len(spelling)):
        symbol = int(spelling[index])
        if has_begun and symbol == QUOTE and index == len(spelling) - 1:
            break
        state = states.step(arena, state, symbol)
        is_at_start = bool(states.flags_of(arena, state) & at.AT_ENTRY_START)
        is_in_gap = is_at_start and symbol <= ord(" ")
        if has_begun and _is_in_entry(arena, state) and not is_in_gap:
            return 0
        has_begun = is_at_start
    return max(after_quote(arena, state) - len(spelling), 0) if has_begun else 0


@kernel
def _search(arena: Arena, start: StateId) -> int:
    """Breadth first. A state in the queue is negated if a backslash has just come."""
    queue = arena.scratch.walk_states
    queue[0] = start
    count = 1
    level_end = 1
    depth = 0
    bytes_for_one = 1
    least = ENDLESS
    done = 0
    while done < count:
        if done == level_end:
            depth += 1
            level_end = count
        is_escaped = queue[done] < 0
        state = StateId(abs(queue[done]))
        done += 1
        reached = depth // bytes_for_one
        if depth == _MAX_DEPTH or count > _MAX_STATES:
            return min(least, reached)
        free = crossings.free_characters(arena, state)
        if free > 0:
            least = min(least, reached + free)
            continue

        burn(arena.scratch, _FUEL_PER_STATE)
        latest = 0
        for byte in range(at.AS_MARKUP):
            target = states.step(arena, state, byte)
            if not _is_in_entry(arena, target) or (byte == QUOTE and not is_escaped):
                continue
            queued = int(target)
            if byte == BACKSLASH and not is_escaped:
                queued = -queued
                bytes_for_one = _MAX_ESCAPE_LENGTH
            if queued != latest and not _is_queued(arena, count, queued):
                queue[count] = queued
                count += 1
            latest = queued
        if latest == 0:
            return min(least, reached)
    return least


@inlined
def _is_queued(arena: Arena, count: int, queued: int) -> bool:
    for index in range(count):  # noqa: SIM110 - a kernel has no generators
        if arena.scratch.walk_states[index] == queued:
            return True
    return False


@inlined
def _is_in_entry(arena: Arena, state: StateId) -> bool:
    return state != DEAD and bool(states.flags_of(arena, state) & at.IN_ENTRY)
