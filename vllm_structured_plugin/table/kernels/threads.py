"""Kernels on sets of threads: naming them, and running them until each waits for a byte."""

from __future__ import annotations

from typing import Any

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.kernels.arena import Arena, ArenaFullError, TooComplexError, burn
from vllm_structured_plugin.table.kernels.jit import kernel, view

LOW_HALF = 2**32 - 1
_FAR = 2**30


@view
def members(arena: Arena, name: int) -> Any:
    start = name + at.THREADS
    return arena.sets[start : start + 2 * arena.sets[name + at.SIZE]]


@kernel
def distance(arena: Arena, place: int) -> int:
    """The fewest bytes that take this thread to the end of the output."""
    below = arena.sets[(place & LOW_HALF) + at.DISTANCE]
    return min(int(arena.pool[(place >> 32) + op.DISTANCE] + below), _FAR)


@kernel
def _mix(value: int) -> int:
    folded = int((value ^ (value >> 31)) & 0x7FFFFFFF)
    return folded * 0x9E3779B1 >> 16


@kernel
def intern(arena: Arena, threads: Any, count: int) -> int:
    """The name of the set of the first `count` threads."""
    sets, scratch, slot = arena.sets, arena.scratch, 0
    for index in range(2 * count):
        slot = _mix(slot + int(threads[index]))
    while True:
        slot = (slot + 1) & (len(arena.slots) - 1)
        name = int(arena.slots[slot])
        if not name:
            break
        same = sets[name + at.SIZE] == count
        for index in range(2 * count if same else 0):
            same &= sets[name + at.THREADS + index] == threads[index]
        if same:
            return name

    name = int(scratch.sets_used)
    if name + at.THREADS + 2 * count > len(sets) or 2 * scratch.set_count > len(arena.slots):
        raise ArenaFullError
    scratch.sets_used += at.THREADS + 2 * count
    scratch.set_count += 1
    arena.slots[slot] = name
    nearest = _FAR
    for index in range(0, 2 * count, 2):
        sets[name + at.THREADS + index] = threads[index]
        sets[name + at.THREADS + index + 1] = threads[index + 1]
        nearest = min(nearest, distance(arena, threads[index]))
    below = threads[0] & LOW_HALF if count else 0
    sets[name + at.SIZE], sets[name + at.STATE], sets[name + at.DISTANCE] = count, 0, nearest
    sets[name + at.ENDS] = sets[below + at.ENDS] if below else name
    return name


@kernel
def begin(arena: Arena) -> None:
    """Start a new set: `visit` each of its threads, then `settle`."""
    arena.scratch.stamp += 1
    arena.scratch.visited_count = 0


@kernel
def visit(scratch: Any, place: int, register: int) -> None:
    count, slot = scratch.visited_count, _mix(_mix(int(place)) + int(register))
    while True:
        slot = (slot + 1) & (2 * at.MOST_THREADS - 1)
        if scratch.seen[slot] >> 20 != scratch.stamp:
            break
        index = 2 * (scratch.seen[slot] & (2**20 - 1))
        if scratch.visited[index] == place and scratch.visited[index + 1] == register:
            return
    if count == at.MOST_THREADS:
        raise TooComplexError
    scratch.seen[slot] = scratch.stamp << 20 | count
    scratch.visited[2 * count], scratch.visited[2 * count + 1] = place, register
    scratch.visited_count = count + 1


@kernel
def settle(arena: Arena) -> int:
    """Run the visited threads until each rests. Returns their set, or 0 if none is left."""
    pool, scratch = arena.pool, arena.scratch
    done = resting = calls = 0
    while done < scratch.visited_count:
        place, register = scratch.visited[2 * done], scratch.visited[2 * done + 1]
        done += 1
        here, below = place >> 32, place & LOW_HALF
        code, a = pool[here + op.OP], int(pool[here + op.A])
        onward = place + (int(pool[here + op.NEXT]) << 32)
        if code <= op.ALSO or code == op.SHORTCUT:
            scratch.resting[2 * resting], scratch.resting[2 * resting + 1] = place, register
            resting += 1
        elif code == op.RETURN:
            callers = members(arena, below)
            burn(arena, len(callers) // 2)
            for index in range(0, len(callers), 2):
                visit(scratch, callers[index], callers[index + 1])
        elif code == op.CALL and pool[(onward >> 32) + op.OP] == op.RETURN:
            visit(scratch, place + (a << 32), 0)  # a tail call needs no frame
        elif code == op.CALL:
            scratch.calls[2 * calls], scratch.calls[2 * calls + 1] = place, register
            calls += 1
        elif code == op.COUNT:
            if register < a:
                visit(scratch, onward, register + pool[here + op.B])
        elif code == op.CLAIM:
            if not register >> a & 1:
                visit(scratch, onward, register | 1 << a)
        elif code == op.JUMP or code == op.FORK or (code == op.ROOM and _bits(register) < a):
            visit(scratch, onward, register)
            if code == op.FORK:
                visit(scratch, place + (a << 32), register)
        while calls and done == scratch.visited_count:
            calls = _call_one_rule(arena, calls)
    burn(arena, done)
    return intern(arena, scratch.resting, resting) if resting else 0


@kernel
def _call_one_rule(arena: Arena, calls: int) -> int:
    """All callers of a rule share one thread in it, which keeps ambiguity from multiplying."""
    pool, scratch = arena.pool, arena.scratch
    burn(arena, calls // 4)
    rule = callers = waiting = 0
    for index in range(calls):
        place, register = scratch.calls[2 * index], scratch.calls[2 * index + 1]
        here = int(place >> 32)
        rule = rule or here + int(pool[here + op.A])
        if here + pool[here + op.A] == rule:
            scratch.group[2 * callers] = place + (int(pool[here + op.NEXT]) << 32)
            scratch.group[2 * callers + 1] = register
            callers += 1
        else:
            scratch.calls[2 * waiting], scratch.calls[2 * waiting + 1] = place, register
            waiting += 1
    visit(scratch, rule << 32 | intern(arena, scratch.group, callers), 0)
    return waiting


@kernel
def _bits(register: int) -> int:
    count = 0
    while register:
        register &= register - 1
        count += 1
    return count
