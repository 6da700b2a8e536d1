"""Turns the timings into a table, over the schemas that all contenders serve."""

import statistics

SLOW_MASK_US = 2000
COLUMNS = [
    "contender",
    "schemas served",
    "µs a mask: mean",
    "p50",
    "p99",
    "worst",
    "masks over 2 ms",
    "ms to the first mask: p50",
    "p99",
    "worst",
]


def summary(measured):
    """Return a row for each contender, or none if no schema is served by all."""
    served_by_all = [timings for timings in zip(*measured.values(), strict=True) if all(timings)]
    rows = []
    for name, timings in zip(measured, zip(*served_by_all, strict=True), strict=False):
        served = sum(timing is not None for timing in measured[name])
        masks = [1e6 * seconds for timing in timings for seconds in timing.masks]
        slow = sum(mask > SLOW_MASK_US for mask in masks)
        first = [1e3 * timing.to_first_mask for timing in timings]
        rows.append([name, served, statistics.fmean(masks), *_spread(masks), slow, *_spread(first)])
    return rows


def _spread(values):
    """Return the median, the 99th percentile and the largest."""
    ordered = sorted(values)
    return statistics.median(ordered), ordered[int(0.99 * len(ordered))], ordered[-1]
