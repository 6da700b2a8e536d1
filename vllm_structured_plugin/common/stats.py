"""What has happened since the metrics were last collected."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from functools import partial
from threading import Lock
from typing import TypedDict

# Nobody collects them when vLLM's statistics are off, so only the latest are kept.
_MAX_TIMINGS = 4096


class Report(TypedDict):
    """By the metrics' names. It crosses from the engine core in msgpack, so it is plain data."""

    counts: dict[str, int]  # what to add to each counter
    timings: dict[str, list[float]]  # the seconds that each histogram is to observe
    levels: dict[str, int]  # the latest value of each gauge


class Stats:
    """Any thread may write to it. `integration/shared/metrics.py` lists the names."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._counts: Counter[str] = Counter()
        self._timings: defaultdict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=_MAX_TIMINGS)
        )
        self._levels: dict[str, int] = {}
        # The arguments of `step`. A named tuple would add 0.2 µs to each of the scheduler's steps.
        self._steps: deque[tuple[float, int, int, int, int]] = deque(maxlen=_MAX_TIMINGS)

    def count(self, name: str, amount: int = 1) -> None:
        """A name may carry one label's value, after a slash: `refusals/invalid`."""
        with self._lock:
            self._counts[name] += amount

    def time(self, name: str, seconds: float) -> None:
        with self._lock:
            self._timings[name].append(seconds)

    def level(self, name: str, value: int) -> None:
        with self._lock:
            self._levels[name] = value

    def step(
        self, seconds: float, rows: int, misses: int, table_bytes: int, sent_bytes: int
    ) -> None:
        """Record a step. This takes no lock, since a deque's append is atomic."""
        self._steps.append((seconds, rows, misses, table_bytes, sent_bytes))

    def drain(self) -> Report | None:
        """Hand over all that was recorded, and start afresh. None if there is nothing."""
        with self._lock:
            self._add_steps()
            if not (self._counts or self._timings or self._levels):
                return None
            report = Report(
                counts=dict(self._counts),
                timings={name: list(values) for name, values in self._timings.items()},
                levels=dict(self._levels),
            )
            self._counts.clear()
            self._timings.clear()
            self._levels.clear()
        return report

    def _add_steps(self) -> None:
        while self._steps:
            seconds, rows, misses, table_bytes, sent_bytes = self._steps.popleft()
            self._timings["fill_seconds"].append(seconds)
            self._counts["mask_rows"] += rows
            self._counts["mask_table_misses"] += misses
            self._counts["mask_bytes_sent"] += sent_bytes
            self._levels["mask_table_bytes"] = table_bytes
