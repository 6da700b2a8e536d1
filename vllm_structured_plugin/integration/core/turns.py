"""Gives each turn of streaming input its own constraint. vLLM would keep the first turn's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.core.manager import PluginManager

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


@patching.replaces(patch_points.NEXT_TURN)
def _next_turn(
    stock: Callable[[Scheduler, Request], bool], scheduler: Scheduler, session: Request
) -> bool:
    if not stock(scheduler, session):
        return False
    manager = scheduler.structured_output_manager
    if not isinstance(manager, PluginManager):
        return True
    # The turn came as a request of its own, which knows only the new part of the prompt.
    # The manager may still be setting that one up, and writing to its parameters.
    params = copy.copy(session.sampling_params)
    session.sampling_params = params
    session.structured_output_request = StructuredOutputRequest.from_sampling_params(params)
    if session.use_structured_output:
        session.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        manager.start_turn(session)
    return True


@patching.replaces(patch_points.UNBLOCK)
def _unblock(
    stock: Callable[[Scheduler, Request], bool], scheduler: Scheduler, request: Request
) -> bool:
    """Forget why the last turn stopped. When a queued turn begins, that is yet to be sent."""
    if request.resumable and isinstance(scheduler.structured_output_manager, PluginManager):
        request.stop_reason = None
    return stock(scheduler, request)
