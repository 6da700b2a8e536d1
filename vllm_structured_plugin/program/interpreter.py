"""Runs a program the plain way: slowly, with no table and nothing to load.

`check` traces texts with it, and the tests hold the mask table to it.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program, flattened


class _Thread(NamedTuple):
    address: Address
    register: int
    caller: _Thread | None  # what it becomes when its rule returns


# The threads that wait for a byte. None is among them if one has returned from the program.
State: TypeAlias = frozenset[_Thread | None]


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._code = flattened(program)
        self.start = self._epsilon_closure([_Thread(Address(program.entry), 0, None)])

    def step(self, state: State, byte: int) -> State:
        """Empty if the byte is forbidden."""
        code = self._code
        moved: list[_Thread | None] = [
            _Thread(op.next_address(code, address), thread.register, thread.caller)
            for thread in filter(None, state)
            for address in op.range_addresses(code, thread.address)
            if code[address + op.A] <= byte <= code[address + op.B]
        ]
        return self._epsilon_closure(moved)

    def next_bytes(self, state: State) -> set[int]:
        code = self._code
        return {
            byte
            for thread in filter(None, state)
            for address in op.range_addresses(code, thread.address)
            for byte in range(code[address + op.A], code[address + op.B] + 1)
        }

    @staticmethod
    def is_complete(state: State) -> bool:
        return None in state

    def _epsilon_closure(self, pending: list[_Thread | None]) -> State:
        seen: set[_Thread | None] = set()
        waiting: list[_Thread | None] = []
        while pending:
            thread = pending.pop()
            if thread in seen:
                continue
            seen.add(thread)
            if thread is None or op.reads_a_byte(self._code[thread.address + op.OP]):
                waiting.append(thread)
            else:
                pending += self._successors(thread)
        return frozenset(waiting)

    def _successors(self, thread: _Thread) -> list[_Thread | None]:
        """What the thread becomes by an instruction that reads nothing."""
        code = self._code
        address, register, caller = thread
        operand = code[address + op.A]
        then = op.next_address(code, address)
        match code[address + op.OP]:
            case op.RETURN:
                return [caller]
            case op.CALL if op.is_tail_call(code, address):
                return [_Thread(op.target_address(code, address), 0, caller)]
            case op.CALL:
                after_call = _Thread(then, register, caller)
                return [_Thread(op.target_address(code, address), 0, after_call)]
            case op.FORK:
                other = op.target_address(code, address)
                return [_Thread(then, register, caller), _Thread(other, register, caller)]
            case op.JUMP | op.SHORTCUT:
                return [_Thread(then, register, caller)]
            case op.COUNT if register < operand:
                return [_Thread(then, register + code[address + op.B], caller)]
            case op.FEWER if register.bit_count() < operand:
                return [_Thread(then, register, caller)]
            case op.CLAIM if not register & (1 << operand):
                return [_Thread(then, register | (1 << operand), caller)]
        return []
