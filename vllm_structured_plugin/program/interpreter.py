"""Runs a program the plain way: slowly, with no table and nothing to load."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import TypeAlias

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Program

# An address, a register, and the thread to return to. None has returned from the program.
_Thread: TypeAlias = "tuple[int, int, _Thread] | None"
State: TypeAlias = "frozenset[_Thread]"


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._code = array("i", program.code)
        self.start = self._settle([(program.entry, 0, None)])

    def step(self, state: State, byte: int) -> State:
        """Empty if the byte is forbidden."""
        return self._settle(
            [then for low, high, then in self._ranges(state) if low <= byte <= high]
        )

    def next_bytes(self, state: State) -> set[int]:
        return {byte for low, high, _ in self._ranges(state) for byte in range(low, high + 1)}

    @staticmethod
    def is_complete(state: State) -> bool:
        return None in state

    def _ranges(self, state: State) -> Iterator[tuple[int, int, _Thread]]:
        code = self._code
        for here, register, caller in filter(None, state):
            while True:
                yield (
                    code[here + op.A],
                    code[here + op.B],
                    (here + code[here + op.NEXT], register, caller),
                )
                here += op.WIDTH
                if here == len(code) or code[here + op.OP] != op.ALSO:
                    break

    def _settle(self, stack: list[_Thread]) -> State:
        seen: set[_Thread] = set()
        while stack:
            if (thread := stack.pop()) not in seen:
                seen.add(thread)
                stack.extend(self._successors(*thread) if thread else ())
        return frozenset(t for t in seen if t is None or self._code[t[0] + op.OP] <= op.ALSO)

    def _successors(self, here: int, register: int, caller: _Thread) -> list[_Thread]:
        kind, a, b, offset = self._code[here : here + op.DISTANCE]
        then = here + offset
        match kind:
            case op.RETURN:
                return [caller]
            case op.CALL:
                is_tail = self._code[then + op.OP] == op.RETURN
                return [(here + a, 0, caller if is_tail else (then, register, caller))]
            case op.FORK:
                return [(then, register, caller), (here + a, register, caller)]
            case op.JUMP | op.SHORTCUT:
                return [(then, register, caller)]
            case op.COUNT if register < a:
                return [(then, register + b, caller)]
            case op.ROOM if register.bit_count() < a:
                return [(then, register, caller)]
            case op.CLAIM if not register >> a & 1:
                return [(then, register | 1 << a, caller)]
        return []
