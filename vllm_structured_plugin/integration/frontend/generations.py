"""Records the constrained generations that a handler sets up for the current HTTP request.

`routes` checks each of them before the answer begins.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.sampling_params import BeamSearchParams, SamplingParams

Check = Callable[["GenerateBaseServing", RequestLog], Awaitable[None]]


class Generation(NamedTuple):
    check: Check  # raises what the engine's client would raise later
    log: RequestLog


_recorded: ContextVar[list[Generation]] = ContextVar("generations")


@contextmanager
def recording() -> Iterator[list[Generation]]:
    """Yield a list that gets one entry for each prompt that is recorded within the block."""
    recorded: list[Generation] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def record(request_id: str, params: SamplingParams | BeamSearchParams, check: Check) -> None:
    """Record a generation, if it has a constraint and a handler is running."""
    recorded = _recorded.get(None)
    if recorded is None or params.structured_outputs is None:
        return
    log = recorded[0].log if recorded else RequestLog(request_id)
    log.attach(params)
    recorded.append(Generation(check, log))
