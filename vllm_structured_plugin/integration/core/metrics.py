"""Sends the engine's metrics to the front end, inside vLLM's statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import patch_points, patching

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.metrics.stats import SchedulerStats

    from vllm_structured_plugin.serving.service import Service


@patching.replaces(patch_points.SEND_STATS)
def _send(
    stock: Callable[[Scheduler], SchedulerStats | None], scheduler: Scheduler
) -> SchedulerStats | None:
    stats = stock(scheduler)
    # Another engine in this process may have vLLM's own manager, which has no service.
    service: Service | None = getattr(scheduler.structured_output_manager, "service", None)
    if stats is None or service is None:
        return stats
    if report := service.stats.drain():
        sent = report, scheduler.parallel_config.data_parallel_index
        # vLLM sends its statistics with every step, and this field is a free-form dictionary.
        stats.ec_connector_stats = {**(stats.ec_connector_stats or {}), BACKEND: sent}
    return stats
