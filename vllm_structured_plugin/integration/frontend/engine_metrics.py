"""Takes each engine's metrics out of vLLM's statistics, and publishes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.shared import metrics

if TYPE_CHECKING:
    from vllm.config import ParallelConfig
    from vllm.v1.metrics.stats import SchedulerStats


def start_at_zero(parallel: ParallelConfig) -> None:
    for index in _engine_indices(parallel):
        metrics.start_at_zero(_engine_name(index))


@patching.replaces(patch_points.RECEIVE_STATS)
def _receive(stock: Callable[[SchedulerStats | None], None], stats: SchedulerStats | None) -> None:
    """Publish our report and remove it from the statistics, which vLLM's loggers read too."""
    if stats is not None and BACKEND in (carried := stats.ec_connector_stats or {}):
        report, engine_index = carried.pop(BACKEND)
        stats.ec_connector_stats = carried or None
        metrics.publish(report, _engine_name(engine_index))
    stock(stats)


def _engine_indices(parallel: ParallelConfig) -> range:
    """Return the engines that this front end talks to, as vLLM's engine client counts them."""
    if parallel.data_parallel_rank_local is not None:
        count = 1
    elif parallel.local_engines_only:
        count = parallel.data_parallel_size_local
    else:
        count = parallel.data_parallel_size
    return range(parallel.data_parallel_index, parallel.data_parallel_index + count)


def _engine_name(index: int) -> str:
    return f"engine_{index}"
