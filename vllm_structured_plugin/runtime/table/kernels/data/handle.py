"""Passes a whole table to an entry point as one integer.

numba unpacks each array of each call, which for a table's nine takes several times as long as most
calls do. So they are unpacked once, into memory that the table keeps. The *handle* is its address.
"""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import lower_builtin, type_callable

from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, Memory
from vllm_structured_plugin.runtime.table.kernels.data.scratch import SCRATCH
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens
from vllm_structured_plugin.runtime.table.kernels.support.jit import view

HANDLE_WORDS = 128  # of 64 bits. An array takes 5, and 2 for each dimension.


class Contents(NamedTuple):
    memory: Memory
    tokens: Tokens
    fuel: int  # for each call


_TYPE = numba.typeof(
    Contents(
        Memory(
            pool=np.zeros(0, np.int32),
            wide=np.zeros(0, np.int64),
            slots=np.zeros(0, np.int32),
            scratch=np.zeros(0, SCRATCH),
        ),
        Tokens(
            symbols=np.zeros(0, np.int16),
            spans=np.zeros((0, 0), np.int32),
            trie=np.zeros((0, 0), np.int32),
            promises=np.zeros((0, 0), np.int32),
            slice_automata=np.zeros((0, 0, 0), np.int8),
        ),
        fuel=0,
    )
)
_stored: dict[int, Contents] = {}  # only under NUMBA_DISABLE_JIT


def store(handle: int, contents: Contents) -> None:
    """The caller keeps the arrays alive for as long as it uses the handle."""
    _stored[handle] = contents


def load(handle: int) -> Contents:
    return _stored[handle]


@view
def opened(handle: int) -> tuple[Arena, Tokens]:
    """Begin a call from Python, with its own fuel."""
    memory, tokens, fuel = load(handle)
    arena = Arena(memory.pool, memory.wide, memory.slots, memory.scratch[0])
    arena.scratch.fuel = fuel
    return arena, tokens


def _store_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    handle, contents = arguments
    assert context.get_abi_sizeof(contents.type) <= 8 * HANDLE_WORDS, "the contents do not fit"
    builder.store(contents, builder.inttoptr(handle, contents.type.as_pointer()))
    return context.get_dummy_value()


def _load_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    return builder.load(builder.inttoptr(arguments[0], context.get_value_type(_TYPE).as_pointer()))


type_callable(store)(lambda _: lambda handle, contents: types.none(types.int64, _TYPE))
lower_builtin(store, types.int64, _TYPE)(_store_code)
type_callable(load)(lambda _: lambda handle: _TYPE(types.int64))
lower_builtin(load, types.int64)(_load_code)
