"""How kernels are compiled, and the rules that follow from that.

- A kernel allocates nothing, since numba's reference counting is off. It works in the arena.
- No index is checked. NUMBA_BOUNDSCHECK=1 turns checks on, though a negative index still wraps
  around and a slice is still clipped. NUMBA_DISABLE_JIT=1 runs kernels as Python, for a debugger.
- An exception may leave a kernel at any point, and the table lives on. So finish a record before
  you store its id, and reset scratch memory before its use, not after.
- An AssertionError is caught nowhere and stops the engine, which is better than wrong masks for
  every request. Assert only what no request can bring about. What is true only if a program was
  written correctly, or is costly to test, is asserted under `if CHECKED`.
- Kernels keep the GIL: a step's fill is short, and getting the GIL back can take 5 ms.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

import numba
from numba.core.typing.templates import infer_global

from vllm_structured_plugin.device import records
from vllm_structured_plugin.device.drafting import records as draft_records
from vllm_structured_plugin.device.drafting import step as draft_step
from vllm_structured_plugin.program import instructions
from vllm_structured_plugin.runtime.table import bits, ids, limits
from vllm_structured_plugin.runtime.table.kernels.support.cache import KeyedCache, cache_key

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

CHECKED = bool(numba.config.BOUNDSCHECK)
# The modules outside the folders of kernels that those use. The cache's key covers them.
OUTSIDE_MODULES = (instructions, bits, ids, limits, records, draft_records, draft_step)

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_dispatchers: list[object] = []  # numba itself holds them only weakly


def kernel(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a function to be compiled when a kernel calls it. To Python it stays plain."""
    _register(function, inline=False)
    return function


def inlined(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a kernel that is copied into its callers, for the innermost loops."""
    _register(function, inline=True)
    return function


def view(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a kernel that returns arrays. Without reference counts, numba has to inline it."""
    dispatcher: Callable[Parameters, Result] = numba.njit(inline="always")(function)
    return dispatcher


def entry_point(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a kernel that Python calls. It is cached on disk, with all that it calls."""
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = numba.njit(**_OPTIONS)(function)
    key = cache_key(sources_of(function), bounds_checked=CHECKED)
    with suppress(RuntimeError):  # nowhere to write, so each process compiles for itself
        dispatcher._cache = KeyedCache(function, key)
    cached: Callable[Parameters, Result] = dispatcher
    return cached


def compiled(
    function: Callable[Parameters, Result], *examples: Parameters.args, **_: Parameters.kwargs
) -> Callable[Parameters, Result]:
    """Compile an entry point for the types of the examples.

    The result skips numba's look-up by argument types, which costs more than most calls. So it
    must be given just those types, and arrays that are contiguous.
    """
    if hasattr(function, "compile"):  # not under NUMBA_DISABLE_JIT
        function = function.compile(tuple(map(numba.typeof, examples)))
    return function


def sources_of(function: Callable[..., object]) -> list[Path]:
    """Return the files that the function's compiled code may depend on."""
    folders = {Path(inspect.getfile(function)).parent, Path(__file__).parents[1]}
    within = [source for folder in folders for source in folder.rglob("*.py")]
    return [*within, *(Path(inspect.getfile(module)) for module in OUTSIDE_MODULES)]


def _register(function: Callable[..., object], *, inline: bool) -> None:
    if numba.config.DISABLE_JIT:
        return
    # Python never calls the dispatcher, so no time is spent on compiling a wrapper for that.
    dispatcher = numba.njit(no_cpython_wrapper=True, forceinline=inline, **_OPTIONS)(function)
    dispatcher.get_call_template = partial(_with_plain_integers, dispatcher.get_call_template)
    _dispatchers.append(dispatcher)
    infer_global(function, numba.typeof(dispatcher))  # where a kernel names it, use the dispatcher


def _with_plain_integers(
    resolve: Callable[[tuple[object, ...], Mapping[str, object]], object],
    argument_types: Iterable[object],
    keyword_types: Mapping[str, object],
) -> object:
    """numba would compile a kernel again for each integer width and each constant it is given."""
    plain = (numba.types.unliteral(kind) for kind in argument_types)
    widened = (numba.int64 if isinstance(kind, numba.types.Integer) else kind for kind in plain)
    return resolve(tuple(widened), keyword_types)


for _function in (*instructions.KERNEL_FUNCTIONS, *bits.KERNEL_FUNCTIONS):
    _register(_function, inline=True)
