"""Kernels on states. A state is a set of threads, and learns its transitions as they are tried."""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import threads
from vllm_structured_plugin.table.kernels.arena import Arena, allocate, burn
from vllm_structured_plugin.table.kernels.jit import kernel
from vllm_structured_plugin.table.kernels.tokens import START, Tokens

_FUEL_PER_STATE = 150  # mostly for its memory


@kernel
def state_of(arena: Arena, name: int) -> int:
    if not name:
        return at.DEAD
    if not arena.sets[name + at.STATE]:
        state = allocate(arena, at.STATE_SIZE)
        record = arena.pool[state : state + at.STATE_SIZE]
        for index in range(at.STATE_SIZE):
            record[index] = 0
        record[at.SET] = name
        for address in threads.members(arena, name)[::2]:
            if address >> 32 == at.AT_BOTTOM:
                record[at.STATUS] = at.COMPLETE
            elif address >> 32 == at.AT_FINISH:
                record[at.STATUS] = at.FINISHED
        arena.sets[name + at.STATE] = state
        burn(arena, _FUEL_PER_STATE)
    return int(arena.sets[name + at.STATE])


@kernel
def start(arena: Arena, entry: int, ends: int) -> int:
    bottom = _alone(arena, at.AT_BOTTOM, ends)
    threads.begin(arena)
    threads.visit(arena.scratch, entry << 32 | bottom, 0)
    return state_of(arena, threads.settle(arena))


@kernel
def _alone(arena: Arena, address: int, below: int) -> int:
    arena.scratch.group[0], arena.scratch.group[1] = address << 32 | below, 0
    return threads.intern(arena, arena.scratch.group, 1)


@kernel
def opened(arena: Arena, state: int) -> int:
    """The state's threads, with each shortcut replaced by what it stands for."""
    pool = arena.pool
    if not pool[state + at.OPENED]:
        name = int(pool[state + at.SET])
        members, found = threads.members(arena, name), False
        for index in range(0, len(members), 2):
            found |= pool[(members[index] >> 32) + op.OP] == op.SHORTCUT
        if found:
            threads.begin(arena)
            for index in range(0, len(members), 2):
                place = members[index]
                if pool[(place >> 32) + op.OP] == op.SHORTCUT:
                    place += int(pool[(place >> 32) + op.NEXT]) << 32
                threads.visit(arena.scratch, place, members[index + 1])
            name = threads.settle(arena) or threads.intern(arena, members, 0)
        pool[state + at.OPENED] = name
    return int(pool[state + at.OPENED])


@kernel
def learn(arena: Arena, state: int, symbol: int) -> int:
    """Work out a transition, and with it those of the neighbouring bytes that go the same way."""
    pool = arena.pool
    members = threads.members(arena, opened(arena, state))
    lowest, highest = (symbol, symbol) if symbol >= at.AS_MARKUP else (0, 255)
    ranges = 0
    threads.begin(arena)
    for index in range(0, len(members), 2):
        place, register = members[index], members[index + 1]
        here, below = int(place >> 32), place & threads.LOW_HALF
        if symbol >= at.AS_MARKUP:
            role = pool[here + op.OP]
            if role == op.MARKUP or (role > op.MARKUP and symbol == at.AS_MARKUP):
                threads.visit(arena.scratch, place, register)
            continue
        more = here >= at.RESERVED
        while more:
            low, high = int(pool[here + op.A]), int(pool[here + op.B])
            if symbol < low:
                highest = min(highest, low - 1)
            elif symbol > high:
                lowest = max(lowest, high + 1)
            else:
                lowest, highest = max(lowest, low), min(highest, high)
                threads.visit(
                    arena.scratch, here + int(pool[here + op.NEXT]) << 32 | below, register
                )
            here += op.WIDTH
            ranges += 1
            more = pool[here + op.OP] == op.ALSO
    burn(arena, 1 + ranges // 4)
    target = state_of(arena, threads.settle(arena)) if arena.scratch.visited_count else at.DEAD
    known = pool[state + lowest : state + highest + 1]
    for index in range(len(known)):
        known[index] = target
    return target


@kernel
def step(arena: Arena, state: int, symbol: int) -> int:
    return int(arena.pool[state + symbol]) or learn(arena, state, symbol)


@kernel
def distance(arena: Arena, state: int) -> int:
    return int(arena.sets[arena.pool[state + at.SET] + at.DISTANCE])


@kernel
def end_tokens(arena: Arena, state: int) -> int:
    """The set whose registers are the tokens that end this state's output."""
    return int(arena.sets[arena.pool[state + at.SET] + at.ENDS])


@kernel
def advance(arena: Arena, tokens: Tokens, state: int, token: int) -> int:
    """The state after a token, or DEAD."""
    if token < 0 or token >= len(tokens.spans) - 1:
        return at.DEAD
    ends, is_end = end_tokens(arena, state), False
    for end in threads.members(arena, ends)[1::2]:
        is_end |= end == token
    if not (is_end and arena.pool[state + at.STATUS] != at.INCOMPLETE):
        spelling = tokens.symbols[tokens.spans[token, START] : tokens.spans[token + 1, START]]
        if not len(spelling):
            return at.DEAD
        for symbol in spelling:
            is_literal = is_end and symbol == at.AS_MARKUP
            state = step(arena, state, at.AS_LITERAL if is_literal else int(symbol))
            if state == at.DEAD:
                return at.DEAD
        # Within the value an ordinary end token is just text. A special one may only be the
        # last of a tag's markup, as some chat formats have it.
        if not is_end or spelling[0] != at.AS_MARKUP:
            return state
        if arena.pool[state + at.STATUS] != at.COMPLETE:
            return at.DEAD
    return state_of(arena, _alone(arena, at.AT_FINISH, ends))
