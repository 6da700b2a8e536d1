"""On Cohere's route, a shortened call is answered like a text that a stop string has ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.shared.messages import MARKS

_Reason = TypeVar("_Reason")


def install() -> None:
    patching.wrap(patch_points.COHERE, _finish_reason)


def _finish_reason(
    stock: Callable[[str | None, int | str | None], _Reason],
    reason: str | None,
    stop_reason: int | str | None,
) -> _Reason:
    is_shortened_call = reason == "tool_calls" and stop_reason in MARKS
    return stock("stop" if is_shortened_call else reason, stop_reason)
