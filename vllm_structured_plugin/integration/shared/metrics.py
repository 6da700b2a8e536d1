"""The plugin's figures on vLLM's own /metrics.

The engine core's reach the front end inside the statistics that vLLM sends with every step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import Counter, Gauge, Histogram

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import Category
from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.patch_points import Core, FrontEnd

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

FRONT_END = "front_end"
_CARRIER = "ec_connector_stats"  # a free-form dictionary; our key is taken out again on arrival
_COUNTERS = {
    "refusals": ("Constraints that were refused.", "reason"),
    "relaxed_constraints": ("Requests whose constraint is enforced only in part.",),
    "relaxed_tools": ("Tools whose schema is enforced only in part, once for each request.",),
    "compile_cache_lookups": ("Look-ups in the cache of compiled constraints.", "result"),
    "mask_rows": ("Mask rows that were filled.",),
    "mask_table_misses": ("Rows whose mask was not in the table, and was computed.",),
    "mask_table_clears": ("Times that the mask table was full, and was emptied.",),
    "requests_failed": ("Requests that ended because they could not be constrained further.",),
    "outputs_steered": ("Outputs that finish_within_budget steered to a close.",),
}
_GAUGES = {
    "compile_cache_bytes": "Size of the cache of compiled constraints.",
    "mask_table_bytes": "Size of what the mask table holds.",
}
_HISTOGRAMS = {
    "compile_seconds": ("Time to compile a new constraint.", (0.005, 0.02, 0.1, 0.5, 2, 10)),
    "fill_seconds": (
        "Time to fill one step's masks.",
        (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 1),
    ),
}
_LABEL_VALUES = {
    "refusals": (*get_args(Category), "option"),
    "compile_cache_lookups": ("hit", "miss"),
}
_IN_EVERY_PROCESS = {"refusals", "compile_cache_lookups", "compile_cache_bytes", "compile_seconds"}
_IN_FRONT_END_ONLY = {"relaxed_constraints", "relaxed_tools"}


def install_sender() -> None:
    _require_carrier()
    patching.wrap(Core.SEND_STATS, _send)


def install_receiver() -> None:
    _require_carrier()
    patching.wrap(FrontEnd.RECEIVE_STATS, _receive)


def start_at_zero(parallel: ParallelConfig) -> None:
    """A series that first appears with its first event shows no increase, and raises no alert."""
    for name in _IN_EVERY_PROCESS | _IN_FRONT_END_ONLY:
        _create_series(name, FRONT_END)
    for index in _engine_indices(parallel):
        for name in _metrics().keys() - _IN_FRONT_END_ONLY:
            _create_series(name, _engine(index))


def publish(report: dict[str, Any] | None, process: str) -> None:
    if not report:
        return
    metrics = _metrics()
    for key, amount in report["counts"].items():
        name, *label = key.split("/")
        metrics[name].labels(process, *label).inc(amount)
    for name, value in report["levels"].items():
        metrics[name].labels(process).set(value)
    for name, timings in report["timings"].items():
        for seconds in timings:
            metrics[name].labels(process).observe(seconds)


@cache
def _metrics() -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for name, (meaning, *labels) in _COUNTERS.items():
        metrics[name] = Counter(f"{BACKEND}_{name}", meaning, ["process", *labels])
    for name, meaning in _GAUGES.items():
        metrics[name] = Gauge(
            f"{BACKEND}_{name}", meaning, ["process"], multiprocess_mode="mostrecent"
        )
    for name, (meaning, buckets) in _HISTOGRAMS.items():
        metrics[name] = Histogram(f"{BACKEND}_{name}", meaning, ["process"], buckets=buckets)
    return metrics


def _create_series(name: str, process: str) -> None:
    metric = _metrics()[name]
    if name in _LABEL_VALUES:
        for value in _LABEL_VALUES[name]:
            metric.labels(process, value)
    elif name in _GAUGES:
        metric.labels(process).set(0)  # several API servers show only a gauge that has been set
    else:
        metric.labels(process)


def _engine_indices(parallel: ParallelConfig) -> range:
    """The engines that this front end talks to, as vLLM's engine client counts them."""
    if parallel.data_parallel_rank_local is not None:
        count = 1
    elif parallel.local_engines_only:
        count = parallel.data_parallel_size_local
    else:
        count = parallel.data_parallel_size
    return range(parallel.data_parallel_index, parallel.data_parallel_index + count)


def _engine(index: int) -> str:
    return f"engine_{index}"


def _require_carrier() -> None:
    if _CARRIER not in patching.find("vllm.v1.metrics.stats:SchedulerStats").__dataclass_fields__:
        raise patching.misfit(f"SchedulerStats has no {_CARRIER}")


def _send(stock: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    stats = stock(scheduler, *args, **kwargs)
    service = getattr(scheduler.structured_output_manager, "service", None)
    if stats is not None and service and (report := service.stats.drain()):
        engine = _engine(scheduler.parallel_config.data_parallel_index)
        setattr(stats, _CARRIER, {**(getattr(stats, _CARRIER) or {}), BACKEND: (report, engine)})
    return stats


def _receive(stock: Callable[..., None], processor: Any, scheduler_stats: Any) -> None:
    carried = getattr(scheduler_stats, _CARRIER, None)
    if carried and BACKEND in carried:
        publish(*carried.pop(BACKEND))
        setattr(scheduler_stats, _CARRIER, carried or None)
    stock(processor, scheduler_stats)
