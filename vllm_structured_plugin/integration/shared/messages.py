"""Carries the engine's verdict on a stop string to the front end, inside `stop_reason`."""

from __future__ import annotations

import json

from vllm_structured_plugin.decoding.stop_strings import Hit

STEERED = "finish_within_budget"
_MARK = "\0stop:"


def pack(hit: Hit, *, steered: bool) -> str:
    return _MARK + json.dumps([*hit, steered])


def unpack(reason: object) -> tuple[Hit, str] | None:
    """The stop string to cut the text at, and the reason to show."""
    if not (isinstance(reason, str) and reason.startswith(_MARK)):
        return None
    stop, later, filler, steered = json.loads(reason.removeprefix(_MARK))
    return Hit(stop, later, filler), STEERED if steered else stop
