"""Patches one function of vLLM, which a check has found to fit."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import checks
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint

_Function = Callable[..., object]
_Replacement = TypeVar("_Replacement", bound=_Function)

_REPLACEMENT = f"_{BACKEND}_replacement"
_ONLY_BY_NAME = sys.maxsize  # stands for the position of a parameter that has none

_declared: defaultdict[str, list[tuple[PatchPoint, _Function]]] = defaultdict(list)  # by module


def replaces(point: PatchPoint) -> Callable[[_Replacement], _Replacement]:
    """Declare a patch, which is applied once the whole of its feature is known to fit.

    A function is a replacement as `wrap` describes it. A subclass takes the name of vLLM's class.
    """

    def declare(replacement: _Replacement) -> _Replacement:
        _declared[replacement.__module__].append((point, replacement))
        return replacement

    return declare


def apply(module: str) -> None:
    """Apply the patches that one of our modules has declared."""
    for point, replacement in _declared[module]:
        if isinstance(replacement, type):
            setattr(sys.modules[point.module], replacement.__bases__[0].__name__, replacement)
        else:
            wrap(point, replacement)


def wrap(point: PatchPoint, replacement: _Function, subclass: type | None = None) -> None:
    """Send calls to `replacement(stock, *values)`, with the values that the point reads.

    `stock` takes those same values, changed or not, and calls vLLM's function with them. Every
    other argument goes to that function unread, so vLLM may add, move or rename it. A value that
    the caller has left out is None.

    With a `subclass`, the method is patched there, and not in the class that the point names.
    Wrapping the same thing twice does nothing.
    """
    module, _, path = point.target.partition(":")
    owner_name, _, name = path.rpartition(".")
    named_owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    owner = subclass or named_owner
    stock = getattr(owner, name)
    if getattr(stock, _REPLACEMENT, None) is replacement:
        return
    wrapper = functools.wraps(stock)(_wrapper(stock, replacement, _positions(point)))
    setattr(wrapper, _REPLACEMENT, replacement)
    takes_no_self = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapper) if takes_no_self else wrapper)


def _positions(point: PatchPoint) -> dict[str, int]:
    """Return the index of each parameter that the point reads, in the installed vLLM."""
    signature = checks.signature_of(point.target)
    assert signature is not None, "a feature is checked before it is patched"
    positions = {
        name: position
        for position, (name, parameter) in enumerate(signature.parameters.items())
        if parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    }
    return {name: positions.get(name, _ONLY_BY_NAME) for name in point.reads.split()}


def _wrapper(stock: _Function, replacement: _Function, positions: dict[str, int]) -> _Function:
    count = len(positions)
    are_leading = list(positions.values()) == list(range(count))

    def wrapper(*args: object, **kwargs: object) -> object:
        if are_leading and len(args) == count and not kwargs:
            return replacement(stock, *args)  # for speed, since some run for every token
        given = [
            args[position] if position < len(args) else kwargs.get(name)
            for name, position in positions.items()
        ]

        def call_stock(*values: object) -> object:
            new_args = list(args)
            new_kwargs = dict(kwargs)
            for (name, position), old, new in zip(positions.items(), given, values, strict=True):
                if position < len(args):
                    new_args[position] = new
                elif new is not old:
                    new_kwargs[name] = new
            return stock(*new_args, **new_kwargs)

        return replacement(call_stock, *given)

    return wrapper
