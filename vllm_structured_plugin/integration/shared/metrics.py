"""The plugin's figures on vLLM's own /metrics. docs/operating.md describes each.

Code records an event in its process's `Stats`, under a name from the lists below. The front end
publishes its own, and those that each engine core sends inside vLLM's statistics.
"""

from __future__ import annotations

from enum import Flag, auto
from functools import cache
from typing import NamedTuple, get_args

from prometheus_client import Counter, Gauge, Histogram

from vllm_structured_plugin.common.errors import Category
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.common.stats import Report

FRONT_END = "front_end"  # the label `process` has this value, or an engine's name


class _Source(Flag):
    """The processes that record a metric."""

    FRONT_END = auto()
    CORE = auto()
    BOTH = FRONT_END | CORE


class _Label(NamedTuple):
    name: str
    values: tuple[str, ...]


class _Metric(NamedTuple):
    name: str
    source: _Source
    meaning: str
    label: _Label | None = None  # only of a counter, beside `process`
    buckets: tuple[float, ...] = ()  # only of a histogram, in seconds


_COUNTERS = (
    _Metric(
        "refusals",
        _Source.BOTH,
        "Constraints that were refused.",
        _Label("reason", (*get_args(Category), "option")),
    ),
    _Metric(
        "relaxed_constraints",
        _Source.FRONT_END,
        "Requests whose constraint is enforced only in part.",
    ),
    _Metric(
        "relaxed_tools",
        _Source.FRONT_END,
        "Tools whose schema is enforced only in part, once for each request.",
    ),
    _Metric(
        "compile_cache_lookups",
        _Source.BOTH,
        "Look-ups in the cache of compiled constraints.",
        _Label("result", ("hit", "miss")),
    ),
    _Metric("mask_rows", _Source.CORE, "Mask rows that were filled."),
    _Metric(
        "mask_table_misses", _Source.CORE, "Rows whose mask was not in the table, and was computed."
    ),
    _Metric(
        "mask_table_clears", _Source.CORE, "Times that the mask table was full, and was emptied."
    ),
    _Metric("mask_bytes_sent", _Source.CORE, "Bytes of masks and ids that went to the workers."),
    _Metric(
        "device_table_clears",
        _Source.CORE,
        "Times that the workers' table of masks was full, and was emptied.",
    ),
    _Metric(
        "draft_map_clears", _Source.CORE, "Times that the map of drafts was full, and was emptied."
    ),
    _Metric(
        "requests_failed",
        _Source.CORE,
        "Requests that ended because they could not be constrained further.",
    ),
    _Metric(
        "outputs_steered", _Source.CORE, "Outputs that finish_within_budget steered to a close."
    ),
    _Metric("outputs_with_loops_ended", _Source.CORE, "Outputs in which end_loops closed a value."),
    _Metric(
        "repeats_dropped", _Source.CORE, "Repeated items and keys that were left out of a text."
    ),
)
_GAUGES = (
    _Metric("compile_cache_bytes", _Source.BOTH, "Size of the cache of compiled constraints."),
    _Metric("mask_table_bytes", _Source.CORE, "Size of what the mask table holds."),
)
_HISTOGRAMS = (
    _Metric(
        "compile_seconds",
        _Source.BOTH,
        "Time to compile a new constraint.",
        buckets=(0.005, 0.02, 0.1, 0.5, 2, 10),
    ),
    _Metric(
        "fill_seconds",
        _Source.CORE,
        "Time to fill one step's masks.",
        buckets=(1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 1),
    ),
)


class _Collectors(NamedTuple):
    """Prometheus's objects, by the names above."""

    counters: dict[str, Counter]
    gauges: dict[str, Gauge]
    histograms: dict[str, Histogram]


def start_at_zero(process: str) -> None:
    """A series that first appears with its first event shows no increase, and raises no alert."""
    _create_series(_Source.FRONT_END if process == FRONT_END else _Source.CORE, process)


def publish(report: Report | None, process: str) -> None:
    if report is None:
        return
    collectors = _collectors()
    for key, amount in report["counts"].items():
        name, *label_values = key.split("/")
        collectors.counters[name].labels(process, *label_values).inc(amount)
    for name, value in report["levels"].items():
        collectors.gauges[name].labels(process).set(value)
    for name, timings in report["timings"].items():
        for seconds in timings:
            collectors.histograms[name].labels(process).observe(seconds)


@cache
def _collectors() -> _Collectors:
    """Registered at first use, which keeps them out of the engine core."""
    return _Collectors(
        {metric.name: _counter(metric) for metric in _COUNTERS},
        {metric.name: _gauge(metric) for metric in _GAUGES},
        {metric.name: _histogram(metric) for metric in _HISTOGRAMS},
    )


def _counter(metric: _Metric) -> Counter:
    labels = ["process", metric.label.name] if metric.label else ["process"]
    return Counter(f"{BACKEND}_{metric.name}", metric.meaning, labels)


def _gauge(metric: _Metric) -> Gauge:
    name = f"{BACKEND}_{metric.name}"
    return Gauge(name, metric.meaning, ["process"], multiprocess_mode="mostrecent")


def _histogram(metric: _Metric) -> Histogram:
    name = f"{BACKEND}_{metric.name}"
    return Histogram(name, metric.meaning, ["process"], buckets=metric.buckets)


def _create_series(source: _Source, process: str) -> None:
    collectors = _collectors()
    for metric in _recorded_by(source, _COUNTERS):
        counter = collectors.counters[metric.name]
        if metric.label:
            for value in metric.label.values:
                counter.labels(process, value)
        else:
            counter.labels(process)
    for metric in _recorded_by(source, _GAUGES):
        # Several API servers show only a gauge that has been set.
        collectors.gauges[metric.name].labels(process).set(0)
    for metric in _recorded_by(source, _HISTOGRAMS):
        collectors.histograms[metric.name].labels(process)


def _recorded_by(source: _Source, metrics: tuple[_Metric, ...]) -> list[_Metric]:
    return [metric for metric in metrics if source in metric.source]
