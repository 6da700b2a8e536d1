"""Cancels the compile that an aborted request waits for. vLLM tells its manager of no abort."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.core.manager import PluginManager

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


@patching.replaces(patch_points.FINISH)
def _finish(stock: Callable[[Scheduler], list[Request]], scheduler: Scheduler) -> list[Request]:
    finished = stock(scheduler)
    if isinstance(scheduler.structured_output_manager, PluginManager):
        for request in finished:
            structured = request.structured_output_request
            if structured is not None and isinstance(structured._grammar, Future):
                structured._grammar.cancel()
    return finished
