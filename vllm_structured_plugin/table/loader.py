"""Copies programs into the mask table's pool, each when a thread first comes to it."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program, with_identity
from vllm_structured_plugin.table.kernels.arena import ArenaFullError, Memory
from vllm_structured_plugin.table.kernels.intrinsics import Callback


class Location(NamedTuple):
    """An address that outlives the table's contents."""

    program: Program
    offset: int


class Loader:
    """It keeps no program alive: whoever has a thread in one does."""

    def __init__(self, memory: Memory) -> None:
        self._pool = memory.pool
        self._code = memory.pool.data  # Python indexes this view faster than the array
        self._pool_used = memory.scratch["pool_used"]
        self._origin_of: dict[bytes, int] = {}  # where each program lies, by its identity
        # The same, in the order of their addresses.
        self._origins: list[int] = []
        self._identities: list[bytes] = []

        self._callback = Callback(self._bind_import)
        memory.scratch["bind_import"] = ctypes.cast(self._callback, ctypes.c_void_p).value

    def clear(self) -> None:
        self._origin_of.clear()
        self._origins.clear()
        self._identities.clear()

    def address_of(self, program: Program, offset: int) -> Address:
        """Loads the program if need be, and so may raise ArenaFullError."""
        origin = self._origin_of.get(program.identity) or self._load(program)
        return Address(origin + offset)

    def location_of(self, address: Address) -> Location:
        index = bisect_right(self._origins, address) - 1
        return Location(with_identity(self._identities[index]), address - self._origins[index])

    def _load(self, program: Program) -> int:
        origin = int(self._pool_used[0])
        end = origin + program.length * op.WIDTH
        if end >= len(self._pool):
            raise ArenaFullError
        self._pool[origin:end] = np.frombuffer(program.code, np.int32)
        self._code[end] = op.FAIL  # so that the next record is never taken for an ALSO
        self._pool_used[0] = end + 1
        self._origin_of[program.identity] = origin
        self._origins.append(origin)
        self._identities.append(program.identity)
        return origin

    def _bind_import(self, address: Address) -> None:
        """A closure calls this at an IMPORT, to have it turned into a JUMP to its rule."""
        code = self._code
        rule = self.location_of(address).program.imports[code[address + op.A]]
        try:
            entry = self.address_of(rule, rule.entry)
        except ArenaFullError:
            return  # the closure finds the IMPORT unchanged, and raises this itself
        code[address + op.NEXT] = entry - address
        code[address + op.OP] = op.JUMP
