"""Publishes the plugin's metrics on vLLM's own /metrics. docs/operating.md describes each.

Code records an event in its process's `Stats`, under a name from the lists below. The front end
publishes its own, and those that each engine core sends inside vLLM's statistics.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple, get_args

from prometheus_client import Counter, Gauge, Histogram

from vllm_structured_plugin.common.errors import Category
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.common.stats import Report

FRONT_END = "front_end"  # the label `process` has this value, or an engine's name


# Each metric's description, by the processes that record it.
_FRONT_END_METRICS = {
    "relaxed_constraints": "Requests whose constraint is enforced only in part.",
    "relaxed_tools": "Tools whose schema is enforced only in part, once for each request.",
}
_CORE_METRICS = {
    "mask_rows": "Mask rows that were filled.",
    "mask_table_misses": "Rows whose mask was not in the table, and was computed.",
    "mask_table_clears": "Times that the mask table was full, and was emptied.",
    "mask_table_bytes": "Size of what the mask table holds.",
    "mask_bytes_sent": "Bytes of masks and ids that went to the workers.",
    "fill_seconds": "Time to fill one step's masks.",
    "device_table_clears": "Times that the workers' table of masks was full, and was emptied.",
    "draft_map_clears": "Times that the draft automaton was full, and was emptied.",
    "requests_failed": "Requests that ended because they could not be constrained further.",
    "outputs_steered": "Outputs that finish_within_budget steered to a close.",
    "outputs_with_loops_ended": "Outputs in which end_loops closed a value.",
    "repeats_dropped": "Repeated items and keys that were left out of a text.",
}
_SHARED_METRICS = {
    "refusals": "Constraints that were refused.",
    "compile_cache_lookups": "Look-ups in the cache of compiled constraints.",
    "compile_cache_bytes": "Size of the cache of compiled constraints.",
    "compile_seconds": "Time to compile a new constraint.",
}
_DESCRIPTIONS = _FRONT_END_METRICS | _CORE_METRICS | _SHARED_METRICS

# A metric is a counter, unless it is among these.
_GAUGES = ("compile_cache_bytes", "mask_table_bytes")
_HISTOGRAM_BUCKETS = {
    "compile_seconds": (0.005, 0.02, 0.1, 0.5, 2, 10),
    "fill_seconds": (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 1),
}


class _Label(NamedTuple):
    name: str
    values: tuple[str, ...]


# These counters have a second label, beside `process`.
_LABELS = {
    "refusals": _Label("reason", (*get_args(Category), "option")),
    "compile_cache_lookups": _Label("result", ("hit", "miss")),
}


def start_at_zero(process: str) -> None:
    """Create a process's series. One that appeared with its first event would raise no alert."""
    own_metrics = _FRONT_END_METRICS if process == FRONT_END else _CORE_METRICS
    for name in own_metrics | _SHARED_METRICS:
        if name in _GAUGES:
            _gauge(name).labels(process).set(0)  # several API servers show it only once it is set
        elif name in _HISTOGRAM_BUCKETS:
            _histogram(name).labels(process)
        elif name in _LABELS:
            for value in _LABELS[name].values:
                _counter(name).labels(process, value)
        else:
            _counter(name).labels(process)


def publish(report: Report | None, process: str) -> None:
    if report is None:
        return
    for key, amount in report["counts"].items():
        name, *label_values = key.split("/")
        _counter(name).labels(process, *label_values).inc(amount)
    for name, value in report["levels"].items():
        _gauge(name).labels(process).set(value)
    for name, timings in report["timings"].items():
        for seconds in timings:
            _histogram(name).labels(process).observe(seconds)


# Each collector is registered at first use, which keeps them all out of the engine core.
@cache
def _counter(name: str) -> Counter:
    labels = ["process", _LABELS[name].name] if name in _LABELS else ["process"]
    return Counter(name, _DESCRIPTIONS[name], labels, namespace=BACKEND)


@cache
def _gauge(name: str) -> Gauge:
    description = _DESCRIPTIONS[name]
    return Gauge(name, description, ["process"], namespace=BACKEND, multiprocess_mode="mostrecent")


@cache
def _histogram(name: str) -> Histogram:
    buckets = _HISTOGRAM_BUCKETS[name]
    return Histogram(name, _DESCRIPTIONS[name], ["process"], namespace=BACKEND, buckets=buckets)
