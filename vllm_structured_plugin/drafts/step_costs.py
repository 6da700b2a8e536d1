"""Measures what the engine's steps cost, whatever the GPU, the model and its quantization are.

A step's time hardly grows with its tokens while the GPU waits for the weights, and then grows in
proportion. The steps that an engine runs anyway, with and without prompts, trace that curve.
"""

from __future__ import annotations

from collections import defaultdict, deque
from itertools import islice
from statistics import median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SIMILAR_LOAD = 1.25  # the ratio up to which two numbers of requests count as the same

_MIN_STEPS = 8
_RECENT_STEPS = 256
_LATEST_STEPS = 32
_STEPS_PER_SIZE = 5
_SLOPE_STEPS = 4096  # after which a step says nothing of what a token costs
_MIN_SECONDS = 1e-6

# What stands for a clock where each rank has a scheduler, and all must come to the same plan.
_NOMINAL_TOKEN_SECONDS = 30e-6
_NOMINAL_FIXED_TOKENS = 200  # a step takes as long as that many more tokens would
_NOMINAL_CONTEXT_SHARE = 0.5  # and reading a request's context, as long as that part of one


class Step(NamedTuple):
    requests: int
    tokens: int
    prompt_tokens: int  # of those
    seconds: float


class _PerToken(NamedTuple):
    seconds: float
    step_number: int


class Curve(NamedTuple):
    """A step's seconds by its number of tokens, at one load."""

    tokens: list[int]
    seconds: list[float]
    max_slope: float

    def at(self, tokens: NDArray[np.float64]) -> NDArray[np.float64]:
        """Beyond the sizes that were measured, each token is taken to cost the most that it can."""
        within = np.clip(tokens, self.tokens[0], self.tokens[-1])
        seconds = np.interp(within, self.tokens, self.seconds) + (tokens - within) * self.max_slope
        return np.maximum(seconds, tokens * self.max_slope)


class StepCosts:
    """Each figure is a median, so that a compile or a pause of the collector does not move it."""

    def __init__(self) -> None:
        self._recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self._step_number = 0
        self._by_size: dict[int, deque[_PerToken]] = defaultdict(
            lambda: deque(maxlen=_STEPS_PER_SIZE)
        )

    def add(self, requests: int, tokens: int, prompt_tokens: int, seconds: float | None) -> None:
        """Take a step that has ended. Without `seconds`, a typical server's are assumed."""
        if seconds is None:
            work = _NOMINAL_FIXED_TOKENS + tokens + _NOMINAL_CONTEXT_SHARE * requests
            seconds = work * _NOMINAL_TOKEN_SECONDS
        step = Step(requests, tokens, prompt_tokens, max(seconds, _MIN_SECONDS))

        # If the host stalls, the GPU gets on with the next step, which then looks too short.
        before = self._recent[-1] if self._recent else step
        of_both = (before.seconds + step.seconds) / (before.tokens + step.tokens)
        self._step_number += 1
        per_token = _PerToken(max(step.seconds / tokens, of_both), self._step_number)
        self._by_size[_size_of(tokens)].append(per_token)
        self._recent.append(step)

    def latest_prompt_tokens(self) -> NDArray[np.int64]:
        latest = islice(reversed(self._recent), _LATEST_STEPS)
        return np.array([step.prompt_tokens for step in latest])

    def curve(self, requests: int) -> Curve | None:
        """Return None until there have been some steps at about that load."""
        by_size: dict[int, list[Step]] = defaultdict(list)
        for step in self._recent:
            if is_similar_load(requests, step.requests):
                by_size[_size_of(step.tokens)].append(step)
        groups = [steps for _, steps in sorted(by_size.items()) if len(steps) > 1]
        if sum(map(len, groups)) < _MIN_STEPS:
            return None

        max_slope = self._max_slope()
        tokens = [median_high(step.tokens for step in steps) for steps in groups]
        seconds = [median_high(step.seconds for step in steps) for steps in groups]

        # Going outwards from the commonest size, keep each slope between zero and the most.
        commonest = groups.index(max(groups, key=len))
        for index in (*range(commonest + 1, len(groups)), *reversed(range(commonest))):
            inner = index - 1 if index > commonest else index + 1
            steepest = seconds[inner] + (tokens[index] - tokens[inner]) * max_slope
            _, seconds[index], _ = sorted((seconds[inner], seconds[index], steepest))
        return Curve(tokens, seconds, max_slope)

    def guessed_curve(self) -> Curve | None:
        """Return a line through the latest steps, for a load that has not been measured yet."""
        if len(self._recent) < _MIN_STEPS:
            return None
        max_slope = self._max_slope()
        latest = islice(reversed(self._recent), _MIN_STEPS)
        fixed = median_high(step.seconds - max_slope * step.tokens for step in latest)
        return Curve([0], [max(fixed, 0.0)], max_slope)

    def _max_slope(self) -> float:
        """A step has a fixed cost too, so a token adds no more than its share of the fullest."""
        oldest = self._step_number - _SLOPE_STEPS
        by_size = [
            [seconds for seconds, number in steps if number > oldest]
            for steps in self._by_size.values()
        ]
        confirmed = [of_size for of_size in by_size if len(of_size) > 1]
        return min(map(median_high, confirmed or filter(None, by_size)))


def is_similar_load(requests: int, other: int) -> bool:
    return requests <= other * _SIMILAR_LOAD and other <= requests * _SIMILAR_LOAD


def _size_of(tokens: int) -> int:
    """Return a class of sizes, of which there are two for each doubling."""
    return (tokens * tokens).bit_length()
