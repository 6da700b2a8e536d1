"""The guard around a reasoning parser, which may be anyone's code. Every call goes through it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from vllm_structured_plugin.runtime.matcher import Matcher

logger = logging.getLogger("vllm.structured_plugin")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def guarded(
    matcher: Matcher,
    ask_parser: Callable[_Arguments, _Result],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result | None:
    """Return None and fail the request's matcher on an error, which would end the engine."""
    try:
        return ask_parser(*args, **kwargs)
    except Exception as error:
        logger.exception("The reasoning parser failed.")
        matcher.fail(f"The reasoning parser failed with {type(error).__name__}.")
        return None
