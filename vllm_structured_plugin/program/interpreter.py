"""Run a program the plain way: slowly, with no table and nothing to load.

`check` traces texts with the interpreter, and the tests compare the mask table with it. It forbids
a duplicate entry only at its last byte, whereas a mask also forbids what can lead to nothing else.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program, flattened


class _Scope(NamedTuple):
    values: frozenset[bytes] = frozenset()  # of the entries that have ended
    text: bytes | None = None  # of the one that is open

    def after(self, byte: int) -> _Scope:
        return self if self.text is None else _Scope(self.values, self.text + bytes([byte]))


class _Thread(NamedTuple):
    address: Address
    register: int
    caller: _Thread | None  # what it becomes when its rule returns
    scopes: tuple[_Scope, ...] = ()  # outermost first; a caller has none of its own


# The threads that wait to read. None is among them if one has returned from the program.
State: TypeAlias = frozenset[_Thread | None]


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._code = flattened(program)
        self.start = self._epsilon_closure([_Thread(Address(program.entry), 0, None)])

    def step(self, state: State, byte: int) -> State:
        """Return the state after the byte, which is empty if the byte is forbidden."""
        code = self._code
        moved: list[_Thread | None] = [
            _Thread(
                op.next_address(code, address),
                thread.register,
                thread.caller,
                tuple(scope.after(byte) for scope in thread.scopes),
            )
            for thread in self._byte_readers(state)
            for address in op.range_addresses(code, thread.address)
            if code[address + op.A] <= byte <= code[address + op.B]
        ]
        return self._epsilon_closure(moved)

    def step_by_id(self, state: State, token: int) -> State:
        """Return the state of the threads that read this token whole, and not by its bytes."""
        code = self._code
        moved: list[_Thread | None] = [
            thread._replace(address=op.next_address(code, thread.address))
            for thread in filter(None, state)
            if op.reads_a_token(code[thread.address + op.OP])
            and code[thread.address + op.A] <= token <= code[thread.address + op.B]
        ]
        return self._epsilon_closure(moved)

    def next_bytes(self, state: State) -> set[int]:
        code = self._code
        return {
            byte
            for thread in self._byte_readers(state)
            for address in op.range_addresses(code, thread.address)
            for byte in range(code[address + op.A], code[address + op.B] + 1)
        }

    @staticmethod
    def is_complete(state: State) -> bool:
        return None in state

    def _byte_readers(self, state: State) -> list[_Thread]:
        threads = filter(None, state)
        return [thread for thread in threads if op.reads_a_byte(self._code[thread.address + op.OP])]

    def _waits(self, thread: _Thread) -> bool:
        opcode = self._code[thread.address + op.OP]
        return op.reads_a_byte(opcode) or op.reads_a_token(opcode)

    def _epsilon_closure(self, threads: list[_Thread | None]) -> State:
        code = self._code
        pending = [(thread, 0) for thread in threads]  # each with its ending
        seen: set[tuple[_Thread | None, int]] = set()
        waiting: list[_Thread | None] = []
        while pending:
            thread, ending = pending.pop()
            if (thread, ending) in seen:
                continue
            seen.add((thread, ending))
            if thread is None or self._waits(thread):
                waiting.append(thread)
                continue
            opcode = code[thread.address + op.OP]
            if opcode == op.ENDING:
                ending = code[thread.address + op.A]
            elif opcode == op.UNLESS_ENDING and op.rules_out_ending(code, thread.address, ending):
                continue
            pending += ((successor, ending) for successor in self._successors(thread))
        return frozenset(waiting)

    def _successors(self, thread: _Thread) -> list[_Thread | None]:
        """Return what the thread becomes by an instruction that reads nothing."""
        code = self._code
        address, register, caller, scopes = thread
        operand = code[address + op.A]
        then = op.next_address(code, address)
        onward = _Thread(then, register, caller, scopes)
        match code[address + op.OP]:
            case op.RETURN:
                return [caller and caller._replace(scopes=scopes)]
            case op.CALL if op.is_tail_call(code, address):
                return [_Thread(op.target_address(code, address), 0, caller, scopes)]
            case op.CALL:
                if code[then + op.OP] == op.END_SCOPE:
                    scopes = (*scopes, _Scope())
                after_call = _Thread(then, register, caller)
                return [_Thread(op.target_address(code, address), 0, after_call, scopes)]
            case op.FORK:
                return [onward, onward._replace(address=op.target_address(code, address))]
            case op.JUMP | op.SHORTCUT | op.ENDING | op.UNLESS_ENDING:
                return [onward]
            case op.END_LOOSE_SCOPE | op.BEGIN_LOOSE_ENTRY | op.END_LOOSE_ENTRY:
                return [onward]
            case op.COUNT if register < operand:
                return [onward._replace(register=register + code[address + op.B])]
            case op.FEWER if register.bit_count() < operand:
                return [onward]
            case op.CLAIM if not register & (1 << operand):
                return [onward._replace(register=register | (1 << operand))]
            case op.SET_BIT:
                return [onward._replace(register=register | (1 << operand))]
            case op.CLEAR_BIT:
                return [onward._replace(register=register & ~(1 << operand))]
            case op.UNLESS_BIT if not register & (1 << operand):
                return [onward]
            case op.REMAINDER:
                return [onward._replace(register=(register + code[address + op.B]) % operand)]
            case op.END_SCOPE:
                return [onward._replace(scopes=scopes[:-1])]
            case op.BEGIN_ENTRY:
                return [onward._replace(scopes=(*scopes[:-1], _Scope(scopes[-1].values, b"")))]
            case op.END_ENTRY:
                values, text = scopes[-1]
                value = entries.value_of(entries.whole_lexemes(operand, text or b""))
                if value not in values:
                    return [onward._replace(scopes=(*scopes[:-1], _Scope(values | {value})))]
        return []
