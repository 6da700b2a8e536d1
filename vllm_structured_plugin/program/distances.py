"""Fill in each instruction's DISTANCE, by which outputs are steered to a close.

That is the smallest number of bytes from the instruction to its rule's RETURN, where a token
that is read by its id counts as one. It is found by Dijkstra's search, from every RETURN backwards.
"""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import WIDTH, Address
from vllm_structured_plugin.program.program import Program

_FAR = 2**30  # for an instruction that leads to no RETURN


class _Measured(NamedTuple):
    program: Program
    distance: int  # of its entry


# A program that many import, such as a tool's, is measured once.
_measured: WeakKeyDictionary[Program, _Measured] = WeakKeyDictionary()


def measured(program: Program) -> Program:
    for rule in program.with_imports():
        if rule not in _measured:
            _measured[rule] = _measure(rule, [_measured[other] for other in rule.imports])
    return _measured[program].program


def _measure(program: Program, imports: list[_Measured]) -> _Measured:
    code = array("i", program.code)
    predecessors = _predecessors(code)
    queue: list[tuple[int, Address]] = []  # a heap of distances, each with its instruction
    for address in map(Address, range(0, len(code), WIDTH)):
        code[address + op.DISTANCE] = _FAR
        if code[address + op.OP] == op.RETURN:
            queue.append((0, address))
        elif code[address + op.OP] == op.IMPORT:
            queue.append((imports[code[address + op.A]].distance, address))
    heapq.heapify(queue)
    while queue:
        distance, address = heapq.heappop(queue)
        if distance < code[address + op.DISTANCE]:
            code[address + op.DISTANCE] = distance
            for predecessor in predecessors[address]:
                heapq.heappush(queue, (_distance_of(code, predecessor, distance), predecessor))
    rules = tuple(rule.program for rule in imports)
    with_distances = Program.of(code.tobytes(), program.entry, rules)
    return _Measured(with_distances, code[program.entry + op.DISTANCE])


def _predecessors(code: array[int]) -> defaultdict[int, list[Address]]:
    """Return the instructions that lead straight to each address."""
    predecessors: defaultdict[int, list[Address]] = defaultdict(list)
    owner = Address(0)
    for address in map(Address, range(0, len(code), WIDTH)):
        opcode = code[address + op.OP]
        if opcode in (op.RETURN, op.FAIL, op.SEPARATOR, op.IMPORT):
            continue
        if opcode != op.ALSO:  # which is a part of the reading instruction above it
            owner = address
        predecessors[op.next_address(code, address)].append(owner)
        if opcode in (op.FORK, op.CALL):
            predecessors[op.target_address(code, address)].append(owner)
    return predecessors


def _distance_of(code: array[int], address: Address, onward: int) -> int:
    """Return an instruction's distance by way of a successor whose distance is `onward`."""
    opcode = code[address + op.OP]
    if op.reads_a_byte(opcode) or op.reads_a_token(opcode):
        return onward + 1
    if opcode == op.JUMP:
        return onward + code[address + op.B]
    if opcode == op.END_ENTRY:
        return onward + op.entry_reserve(code, address)
    if opcode == op.FORK and code[address + op.B]:
        ways = op.target_address(code, address), op.next_address(code, address)
        return max(code[way + op.DISTANCE] for way in ways)
    if opcode == op.CALL:
        # Both parts count, so this is at least _FAR until the search has reached both.
        rule = op.target_address(code, address)
        after = op.next_address(code, address)
        return code[rule + op.DISTANCE] + code[after + op.DISTANCE]
    return onward
