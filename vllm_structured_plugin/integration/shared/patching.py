"""Checks that a part of vLLM is as expected, and patches it."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from importlib.metadata import version

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import IncompatibleVllmError
from vllm_structured_plugin.integration.shared.patch_points import PatchPoint

_REPLACEMENT = f"_{BACKEND}_replacement"


def misfit(what: str) -> IncompatibleVllmError:
    return IncompatibleVllmError(
        f'The "{BACKEND}" backend does not fit vLLM {version("vllm")}: {what}. '
        "Install vllm>=0.35,<0.36, or choose another backend."
    )


def find(target: str) -> object:
    """Look up `module:attribute`."""
    try:
        found: object = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise misfit(f"{target} is missing ({error})") from error
    return found


def check_signature(target: str, parameters: str) -> Callable[..., object]:
    """Look up a function or a class, and compare the names, order and kinds of its parameters."""
    function = find(target)
    if not callable(function):
        raise misfit(f"{target} is not a function")
    actual = parameters_of(function)
    if actual == parameters:
        return function
    module = getattr(function, "__module__", None) or ""
    if is_vllms(module):
        raise misfit(f"{target} takes ({actual}), not ({parameters})")
    if not _stands_in_for(actual, parameters):
        raise misfit(f"{module} has made {target} take ({actual}), not ({parameters})")
    return function


def is_vllms(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


def _stands_in_for(actual: str, expected: str) -> bool:
    """Another plugin's function may add parameters, or pass some on as `*args, **kwargs`."""
    if actual.startswith(f"{expected}, "):
        return True
    passes_on = re.fullmatch(r"(.*)\*\w+, \*\*\w+", actual)
    return passes_on is not None and f"{expected}, ".startswith(passes_on[1])


def check(point: PatchPoint) -> Callable[..., object]:
    return check_signature(point.target, point.parameters)


def parameters_of(function: Callable[..., object]) -> str:
    """As they are declared, without types or defaults."""
    bare = [
        inspect.Parameter(parameter.name, parameter.kind)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).removeprefix("(").removesuffix(")")


def wrap(point: PatchPoint, replacement: Callable[..., object]) -> None:
    """Send calls to `replacement(stock, ...)`. Wrapping the same thing twice does nothing."""
    stock = check(point)
    if getattr(stock, _REPLACEMENT, None) is replacement:
        return

    @functools.wraps(stock)
    def wrapper(*args: object, **kwargs: object) -> object:
        return replacement(stock, *args, **kwargs)

    setattr(wrapper, _REPLACEMENT, replacement)
    module, _, attribute = point.target.partition(":")
    owner_name, _, name = attribute.rpartition(".")
    owner = find(f"{module}:{owner_name}")
    takes_no_self = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapper) if takes_no_self else wrapper)
