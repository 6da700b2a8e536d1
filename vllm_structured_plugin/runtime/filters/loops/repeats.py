"""Finds the periods with which the latest tokens repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Thresholds:
    """These count tokens. A repeat must have both the copies and the span."""

    shortest_period: int = 1
    longest_period: int = 256  # a paragraph
    copies: int = 3
    span: int = 200  # 65 zeros in an array, or far more than any ruled line

    def span_of(self, period: int) -> int:
        return max(self.span, self.copies * period)

    @property
    def window(self) -> int:
        """How many of the latest tokens can matter."""
        return self.span_of(self.longest_period)

    @property
    def min_wait(self) -> int:
        """The fewest tokens after which a period that does not repeat now can be a repeat."""
        for_span = self.span - self.span // self.copies
        return max(for_span, (self.copies - 1) * self.shortest_period)


class Repeat(NamedTuple):
    period: int
    span: int  # the tokens of all its copies


class Findings(NamedTuple):
    repeats: list[Repeat]  # those past the thresholds, shortest period first
    wait: int  # for that many more tokens, there can be no other


def find(tokens: Sequence[int], thresholds: Thresholds) -> Findings:
    backwards = tokens[::-1]
    wait = thresholds.min_wait
    met: list[Repeat] = []
    repeats = []
    for period in _distances_to_equals(backwards, thresholds):
        if any(period % shorter == 0 and period <= span for shorter, span in met):
            continue  # its copies are those of the shorter period
        repeat = Repeat(period, _span(backwards, period))
        if repeat.span >= 2 * period:
            met.append(repeat)
        missing = thresholds.span_of(period) - repeat.span
        if missing > 0:
            wait = min(wait, missing)
        else:
            repeats.append(repeat)
    return Findings(repeats, wait)


def _distances_to_equals(backwards: Sequence[int], thresholds: Thresholds) -> list[int]:
    """Return how far back each earlier use of the latest token is: only those can be periods."""
    first = thresholds.shortest_period
    candidates = backwards[first : thresholds.longest_period + 1]
    if not candidates or backwards[0] not in candidates:
        return []
    latest = backwards[0]
    return [distance for distance, token in enumerate(candidates, first) if token == latest]


def _span(backwards: Sequence[int], period: int) -> int:
    span = period
    while span < len(backwards) and backwards[span] == backwards[span - period]:
        span += 1
    return span
