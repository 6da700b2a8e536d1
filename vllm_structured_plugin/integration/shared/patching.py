"""Checks that a part of vLLM is as expected, and patches it."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import IncompatibleVllmError


def misfit(what: str) -> IncompatibleVllmError:
    return IncompatibleVllmError(
        f'The "{BACKEND}" backend does not fit vLLM {version("vllm")}: {what}. '
        "Install vllm>=0.35,<0.36, or choose another backend."
    )


def require(path: str, *parameters: str) -> Any:
    """Look up `module:attribute`, and check the names of its first parameters."""
    module, _, attribute = path.partition(":")
    try:
        found = importlib.import_module(module)
        for name in filter(None, attribute.split(".")):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise misfit(f"{path} is missing ({error})") from error
    if parameters:
        actual = tuple(inspect.signature(found).parameters)  # type: ignore[arg-type]
        if actual[: len(parameters)] != parameters:
            raise misfit(f"{path} takes {actual}, not {parameters}")
    return found


def wrap(path: str, replacement: Callable[..., Any], *parameters: str) -> None:
    """Send calls to `replacement(stock, ...)`. Wrapping the same thing twice does nothing."""
    stock = require(path, *parameters)
    if getattr(stock, "_replacement", None) is replacement:
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    wrapper._replacement = replacement  # type: ignore[attr-defined]
    module, _, attribute = path.partition(":")
    owner, _, name = attribute.rpartition(".")
    setattr(require(f"{module}:{owner}"), name, wrapper)
