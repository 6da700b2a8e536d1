"""What kernels need and numba lacks. Each is a plain function, and then its machine code."""

from __future__ import annotations

import ctypes

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import lower_builtin, type_callable

Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)

_INT64 = ir.IntType(64)


def pointer_to(callback: ctypes._CData) -> int:
    """Return an address for `call_back`. Unlike `ctypes.cast`, this makes no cycle."""
    return ctypes.c_size_t.from_address(ctypes.addressof(callback)).value


def bit_count(bits: int) -> int:
    """They must not be negative."""
    return int(bits).bit_count()


def call_back(pointer: int, argument: int) -> None:
    """Call the `Callback` at this address. An exception in it is printed, and not raised."""
    Callback(int(pointer))(argument)


def word_at(address: int, index: int) -> int:
    """Read from an array of 64-bit words, which its owner keeps alive."""
    return ctypes.c_int64.from_address(int(address + 8 * index)).value


def set_word_at(address: int, index: int, value: int) -> None:
    ctypes.c_int64.from_address(int(address + 8 * index)).value = value


def _bit_count_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    return builder.ctpop(arguments[0])


def _call_back_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    pointer, argument = arguments
    function_type = ir.FunctionType(ir.VoidType(), [_INT64])
    builder.call(builder.inttoptr(pointer, function_type.as_pointer()), [argument])
    return context.get_dummy_value()


def _word_at_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    address, index = arguments
    return builder.load(builder.gep(builder.inttoptr(address, _INT64.as_pointer()), [index]))


def _set_word_at_code(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
) -> ir.Value:
    address, index, value = arguments
    builder.store(value, builder.gep(builder.inttoptr(address, _INT64.as_pointer()), [index]))
    return context.get_dummy_value()


type_callable(bit_count)(lambda _: lambda bits: types.int64(types.int64))
lower_builtin(bit_count, types.int64)(_bit_count_code)
type_callable(call_back)(lambda _: lambda pointer, argument: types.none(types.int64, types.int64))
lower_builtin(call_back, types.int64, types.int64)(_call_back_code)
type_callable(word_at)(lambda _: lambda address, index: types.int64(types.int64, types.int64))
lower_builtin(word_at, types.int64, types.int64)(_word_at_code)
type_callable(set_word_at)(lambda _: lambda address, index, value: types.none(*[types.int64] * 3))
lower_builtin(set_word_at, *[types.int64] * 3)(_set_word_at_code)
