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
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache is writable
        compiled = numba.njit(**options)(function)
    if hasattr(compiled, "get_call_template"):  # not under NUMBA_DISABLE_JIT
        compiled.get_call_template = partial(_with_plain_integers, compiled.get_call_template)
    return cast(Function, compiled)


def _with_plain_integers(resolve: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """numba would compile a kernel again for each integer width and each constant it is given."""
    plain = (numba.types.unliteral(kind) for kind in arguments)
    widened = (numba.int64 if isinstance(kind, numba.types.Integer) else kind for kind in plain)
    return resolve(tuple(widened), keywords)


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
