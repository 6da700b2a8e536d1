"""Learns how many drafts are accepted, from a sample of each step's requests.

Requests are told apart by their *prospect*: how many likely guesses the draft automaton has for
their next drafts. UNGUIDED is that of a request which has only n-gram look-up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

UNGUIDED = -1  # so that it is the last row of each table

# Until the drafts show otherwise, each is taken to have this chance if those before it were right.
_LIKELY_CHANCE = 0.9
_OTHER_CHANCE = 0.5
_PRIOR_WEIGHT = 4  # in samples
_MEMORY = 128  # in samples


class Acceptance:
    """Each table has a row for each prospect."""

    def __init__(self, max_drafts: int) -> None:
        prospects = [*range(max_drafts + 1), UNGUIDED]
        self.prospect_count = len(prospects)
        drafts = np.arange(max_drafts)
        one_by_one = [np.where(drafts < row, _LIKELY_CHANCE, _OTHER_CHANCE) for row in prospects]
        self._chances: list[list[float]] = np.cumprod(one_by_one, axis=1).tolist()
        self._weights = [[_PRIOR_WEIGHT] * max_drafts for _ in prospects]
        self._prospects = deque([0], maxlen=_MEMORY)

    def add_prospects(self, prospects: Iterable[int]) -> None:
        self._prospects.extend(prospects)

    def add_outcome(self, prospect: int, drafts: int, accepted: int) -> None:
        chances = self._chances[prospect]
        weights = self._weights[prospect]
        for draft in range(drafts):
            if weights[draft] < _MEMORY:
                weights[draft] += 1
            chances[draft] += ((draft < accepted) - chances[draft]) / weights[draft]

    def fade(self) -> None:
        """Halve the weight of all samples so far, so that a few new ones can outweigh them."""
        for _ in range(len(self._prospects) // 2):
            self._prospects.popleft()
        for weights in self._weights:
            weights[:] = [max(weight // 2, _PRIOR_WEIGHT) for weight in weights]

    def shares(self) -> NDArray[np.float64]:
        """Return the share of requests that have each prospect."""
        rows = np.array(self._prospects) % len(self._chances)
        return np.bincount(rows, minlength=len(self._chances)) / len(rows)

    def chances(self) -> NDArray[np.float64]:
        """Return the chance that each draft is accepted, with all before it."""
        return np.minimum.accumulate(self._chances, axis=1, dtype=np.float64)
