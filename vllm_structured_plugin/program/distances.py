"""Fills in each instruction's DISTANCE, by which outputs are steered to a close."""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import WIDTH, Program

_FAR = 2**30


def measured(program: Program) -> Program:
    """Dijkstra's search, from every RETURN backwards. A CALL waits for both of its parts."""
    code = array("i", program.code)
    # For each address: who depends on it, on what else, and what that adds.
    users: defaultdict[int, list[tuple[int, int | None, int]]] = defaultdict(list)
    queue = []
    reader = 0
    for here in range(0, len(code), WIDTH):
        kind, a, b, step = code[here : here + op.DISTANCE]
        code[here + op.DISTANCE] = _FAR
        if kind == op.RETURN:
            queue.append((0, here))
        elif kind <= op.ALSO:
            reader = reader if kind == op.ALSO else here
            users[here + step].append((reader, None, 1))
        elif kind == op.CALL:
            users[here + step].append((here, here + a, 0))
            users[here + a].append((here, here + step, 0))
        elif kind != op.FAIL:
            users[here + step].append((here, None, b if kind == op.CLAIM else 0))
            if kind == op.FORK:
                users[here + a].append((here, None, 0))
    while queue:
        distance, here = heapq.heappop(queue)
        if distance < code[here + op.DISTANCE]:
            code[here + op.DISTANCE] = distance
            for user, partner, extra in users[here]:
                rest = extra if partner is None else code[partner + op.DISTANCE]
                heapq.heappush(queue, (distance + rest, user))
    return Program(code.tobytes(), program.entry)
