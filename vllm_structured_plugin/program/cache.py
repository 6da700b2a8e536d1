"""Cache values that hold a program, within a bound on the memory that they keep alive together."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

from vllm_structured_plugin.program.program import Program

Value = TypeVar("Value")


class _Entry(NamedTuple, Generic[Value]):
    value: Value
    program: Program
    other_bytes: int


class ProgramCache(Generic[Value]):
    """This LRU cache counts a rule once, even if a thousand tools import it."""

    def __init__(self, max_bytes: int) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, _Entry[Value]] = OrderedDict()
        self._holders: Counter[Program] = Counter()  # the entries and programs that hold each
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key].value

    def put(self, key: Hashable, value: Value, program: Program, other_bytes: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = _Entry(value, program, other_bytes)
            self.size_bytes += other_bytes
            self._hold(program)
            while self.size_bytes > self._max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self.size_bytes -= oldest.other_bytes
                self._release(oldest.program)

    def _hold(self, program: Program) -> None:
        self._holders[program] += 1
        if self._holders[program] == 1:
            self.size_bytes += program.own_bytes
            for rule in program.imports:
                self._hold(rule)

    def _release(self, program: Program) -> None:
        self._holders[program] -= 1
        if self._holders[program] == 0:
            del self._holders[program]
            self.size_bytes -= program.own_bytes
            for rule in program.imports:
                self._release(rule)
