"""What has happened since the metrics were last collected."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from functools import partial
from threading import Lock
from typing import Any

_MOST_TIMINGS = 4096  # nobody collects them when vLLM's statistics are off


class Stats:
    def __init__(self) -> None:
        self._lock = Lock()
        self._counts: Counter[str] = Counter()
        self._timings: defaultdict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=_MOST_TIMINGS)
        )
        self._levels: dict[str, int] = {}
        self._steps: deque[tuple[float, int, int, int]] = deque(maxlen=_MOST_TIMINGS)

    def count(self, name: str, amount: int = 1) -> None:
        """A name may carry one label's value, after a slash."""
        with self._lock:
            self._counts[name] += amount

    def time(self, name: str, seconds: float) -> None:
        with self._lock:
            self._timings[name].append(seconds)

    def level(self, name: str, value: int) -> None:
        with self._lock:
            self._levels[name] = value

    def step(self, seconds: float, rows: int, misses: int, table_bytes: int) -> None:
        self._steps.append((seconds, rows, misses, table_bytes))  # too frequent for the lock

    def drain(self) -> dict[str, Any] | None:
        with self._lock:
            while self._steps:
                seconds, rows, misses, self._levels["mask_table_bytes"] = self._steps.popleft()
                self._timings["fill_seconds"].append(seconds)
                self._counts.update(mask_rows=rows, mask_table_misses=misses)
            if not (self._counts or self._timings or self._levels):
                return None
            timings = {name: list(values) for name, values in self._timings.items()}
            report = {"counts": dict(self._counts), "timings": timings, "levels": self._levels}
            self._counts.clear()
            self._timings.clear()
            self._levels = {}
        return report
