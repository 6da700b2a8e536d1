"""Kernels that find the tokens which a state allows, by walking a trie alongside it."""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels import slices, states, threads
from vllm_structured_plugin.table.kernels import tokens as vocabulary
from vllm_structured_plugin.table.kernels.arena import Arena, burn
from vllm_structured_plugin.table.kernels.jit import kernel
from vllm_structured_plugin.table.kernels.tokens import CHILDREN, SYMBOL, Tokens


@kernel
def walk(arena: Arena, tokens: Tokens, state: int, kind: int, count: int) -> int:
    """Append each live trie node and its state to the first `count` in the scratch record."""
    pool, trie, nodes, reached = arena.pool, tokens.trie, arena.scratch.nodes, arena.scratch.states
    nodes[count], reached[count] = tokens.shortcuts[kind, vocabulary.ROOT], state
    done = first = count
    count += 1
    while done < count:
        node, source = nodes[done], int(reached[done])
        done += 1
        for child in range(trie[node, CHILDREN], trie[node + 1, CHILDREN]):
            target = pool[source + trie[child, SYMBOL]]
            if not target:
                target = states.learn(arena, source, int(trie[child, SYMBOL]))
            if target != at.DEAD:
                nodes[count], reached[count] = child, target
                count += 1
    burn(arena, (count - first) // 4)
    return count


@kernel
def _promised(arena: Arena, tokens: Tokens, place: int, register: int) -> tuple[int, int]:
    """The kind of shortcut that the thread can take, and the longest token that it has room for."""
    here = place >> 32
    if arena.pool[here + op.OP] != op.SHORTCUT:
        return op.COUNTED, 0
    margin, kind = divmod(int(arena.pool[here + op.A]), op.KINDS)
    room = int(arena.pool[here + op.B] - register)
    longest = int(tokens.shortcuts[kind, vocabulary.LONGEST])
    if margin and room - margin < longest:
        return op.COUNTED, 0
    return kind, min(room, longest)


@kernel
def _part(arena: Arena, tokens: Tokens, state: int, kind: int, taking: bool) -> int:
    """The state of only the threads that take this shortcut, or of only the others."""
    members, group = threads.members(arena, int(arena.pool[state + at.SET])), arena.scratch.group
    count = 0
    for index in range(0, len(members), 2):
        if (_promised(arena, tokens, members[index], members[index + 1])[0] == kind) == taking:
            group[2 * count], group[2 * count + 1] = members[index], members[index + 1]
            count += 1
    return states.state_of(arena, threads.intern(arena, group, count) if count else 0)


@kernel
def survey(arena: Arena, tokens: Tokens, state: int) -> tuple[int, int]:
    """Returns the row of tokens that a shortcut allows, and how many trie nodes allow others."""
    members = threads.members(arena, int(arena.pool[state + at.SET]))
    best, room = op.COUNTED, 0
    for index in range(0, len(members), 2):
        kind, longest = _promised(arena, tokens, members[index], members[index + 1])
        if kind > best or (kind == best and longest > room):
            best, room = kind, longest
    if best == op.COUNTED:
        found = slices.largest_allowed(arena, tokens.slices, state)
        if found < 0:
            return vocabulary.NO_TOKENS, walk(arena, tokens, state, op.COUNTED, 0)
        row = int(tokens.shortcuts[op.KINDS + found, vocabulary.FIRST_ROW]) + 1
        return row, walk(arena, tokens, state, op.KINDS + found, 0)
    count = 0
    for taking in (True, False):
        part = _part(arena, tokens, state, best, taking)
        if part != at.DEAD:
            count = walk(arena, tokens, part, best if taking else op.COUNTED, count)
    return int(tokens.shortcuts[best, vocabulary.FIRST_ROW]) + room, count


@kernel
def representative(arena: Arena, tokens: Tokens, state: int) -> int:
    """A state with the same mask, which has forgotten the counts that are far from their limit."""
    pool, group = arena.pool, arena.scratch.group
    members = threads.members(arena, int(pool[state + at.SET]))
    longest = tokens.shortcuts[op.COUNTED, vocabulary.LONGEST]
    for index in range(0, len(members), 2):
        here, register = members[index] >> 32, members[index + 1]
        if pool[here + op.OP] == op.SHORTCUT:
            margin = pool[here + op.A] // op.KINDS
            register = 0 if pool[here + op.B] - margin - register > longest else register
        group[index], group[index + 1] = members[index], register
    return states.state_of(arena, threads.intern(arena, group, len(members) // 2))
