"""How kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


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


def bound(
    function: Callable[..., Result], first: tuple[Any, ...], *example: Any
) -> partial[Result]:
    """Compile now, and skip the look-up by argument types, which costs more than most calls."""
    if hasattr(function, "compile"):  # not under NUMBA_DISABLE_JIT
        function = function.compile(tuple(map(numba.typeof, (*first, *example))))
    return partial(function, *first)
