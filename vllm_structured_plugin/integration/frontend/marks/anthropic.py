"""Reports a shortened call on `/v1/messages` like one that a stop string has cut."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.shared.messages import MARKS

_Reason = TypeVar("_Reason")


@patching.replaces(patch_points.ANTHROPIC)
def _stop_reason(
    stock: Callable[[int | str | None, bool], _Reason],
    stop_reason: int | str | None,
    tool_complete: bool,
) -> _Reason:
    return stock(stop_reason, tool_complete and stop_reason not in MARKS)
