"""Copies programs into the mask table's pool, each when a thread first comes to it."""

from __future__ import annotations

from array import array
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program, with_identity
from vllm_structured_plugin.runtime.table.kernels.data.arena import Memory
from vllm_structured_plugin.runtime.table.limits import TableFullError

_MARKERS = 0  # where they lie, as if they were a program


class Loader:
    """It keeps no program alive: whoever has a thread in one does."""

    def __init__(self, memory: Memory) -> None:
        # Python indexes these views faster than the arrays.
        self._code = memory.pool.data
        self._pool_used = memory.scratch["pool_used"].data
        self._origin_of: dict[bytes, int] = {}  # where each program lies, by its identity
        self._identity_at: dict[int, bytes] = {}  # and the other way round
        self._origins = array("q", [_MARKERS])  # in ascending order

    def clear(self) -> None:
        self._origin_of.clear()
        self._identity_at.clear()
        del self._origins[1:]

    def origin_of(self, program: Program | None) -> int:
        """Load the program if need be, and return its address. May raise TableFullError."""
        if program is None:
            return _MARKERS
        return self._origin_of.get(program.identity) or self._load(program)

    def entry_of(self, program: Program) -> Address:
        return Address(self.origin_of(program) + program.entry)

    def program_at(self, origin: int) -> Program | None:
        return None if origin == _MARKERS else with_identity(self._identity_at[origin])

    def origins_at(self, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the origin of each address's program."""
        origins = np.frombuffer(self._origins, np.int64)
        return origins[np.searchsorted(origins, addresses, side="right") - 1]

    def bind_import(self, address: Address) -> None:
        """A closure calls this at an IMPORT, to have it turned into a JUMP to its rule."""
        code = self._code
        origin = self._origins[bisect_right(self._origins, address) - 1]
        rule = with_identity(self._identity_at[origin]).imports[code[address + op.A]]
        try:
            entry = self.entry_of(rule)
        except TableFullError:
            return  # the closure finds the IMPORT unchanged, and raises this itself
        code[address + op.NEXT] = entry - address
        code[address + op.OP] = op.JUMP

    def _load(self, program: Program) -> int:
        origin = self._pool_used[0]
        end = origin + program.length * op.WIDTH
        if end >= len(self._code):
            raise TableFullError
        self._code[origin:end] = memoryview(program.code).cast("i")
        self._code[end] = op.FAIL  # so that the next record is never taken for an ALSO
        self._pool_used[0] = end + 1
        self._origin_of[program.identity] = origin
        self._origins.append(origin)
        self._identity_at[origin] = program.identity
        return origin
