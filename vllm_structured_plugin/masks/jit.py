"""How kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Kernels allocate nothing, so numba's reference counting is switched off.

    They keep the GIL: a step's fill is short, and getting the GIL back can take 5 ms.
    """
    options = {"_nrt": False, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder for the cache is writable
        return cast(Function, numba.njit(**options)(function))


def view(function: Function) -> Function:
    """A kernel that returns a slice. Without reference counting, it has to be inlined."""
    return cast(Function, numba.njit(inline="always")(function))


def specialised(function: Function, *example: Any) -> Function:
    """Compile now, and skip the look-up by argument types, which costs more than most calls."""
    if not hasattr(function, "compile"):  # NUMBA_DISABLE_JIT
        return function
    return cast(Function, function.compile(tuple(map(numba.typeof, example))))
