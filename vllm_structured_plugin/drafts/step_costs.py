"""Measures what the engine's steps cost, whatever the GPU, the model and its quantization are."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from statistics import median_high

_RECENT_STEPS = 9
_STEPS_PER_SIZE = 5

# What stands for a clock where each rank has a scheduler, and all must come to the same plan.
_NOMINAL_TOKEN_SECONDS = 30e-6
_NOMINAL_FIXED_TOKENS = 200  # a step takes as long as that many more tokens would
_NOMINAL_CONTEXT_SHARE = 0.5  # and reading a request's context, as long as that part of one


class StepCosts:
    """Each figure is a median, so that a compile or a pause of the collector does not move it."""

    def __init__(self) -> None:
        # By the bit length of a step's number of tokens.
        self._seconds_per_token: dict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_STEPS_PER_SIZE)
        )
        # Each step's seconds, and how many of its tokens were of prompts.
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)

    @property
    def are_known(self) -> bool:
        return len(self._recent) == _RECENT_STEPS

    def add(self, seconds: float | None, requests: int, tokens: int, prompt_tokens: int) -> None:
        """Take a step that has ended. Without `seconds`, a typical server's are assumed."""
        if seconds is None:
            work = _NOMINAL_FIXED_TOKENS + tokens + _NOMINAL_CONTEXT_SHARE * requests
            seconds = work * _NOMINAL_TOKEN_SECONDS
        self._seconds_per_token[tokens.bit_length()].append(seconds / tokens)
        self._recent.append((seconds, prompt_tokens))

    def token_seconds(self) -> float:
        """Return the most that one more token can add to a step.

        A step has a fixed cost too, so a token costs no more than its share of the fullest steps.
        """
        return min(map(median_high, self._seconds_per_token.values()), default=math.inf)

    def decode_seconds(self, token_seconds: float) -> float:
        """Return what a recent step would have taken without its prompts, which no draft saves."""
        return median_high(
            max(seconds - token_seconds * prompt_tokens, 0.0)
            for seconds, prompt_tokens in self._recent
        )

    def share_without_prompts(self) -> float:
        return sum(prompt_tokens == 0 for _, prompt_tokens in self._recent) / len(self._recent)
