"""The tokens that the sampler will take away from a mask, which may leave it none."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_structured_plugin.table.bits import allows, set_bit


@dataclass
class Bans:
    settings: str  # their names, for the client
    permitted: Any  # a packed row
    words: Sequence[list[int]]  # the last token of each is banned after the others
    ends: Collection[int]  # the special ones
    ordinary_ends: Collection[int]
    min_tokens: int
    emptied: bool = False  # whether they left a row of the latest step empty

    def too_early(self, row: Any, produced: int) -> Collection[int]:
        """The ordinary tokens that would end the output here, before `min_tokens`."""
        would_end = produced < self.min_tokens and any(allows(row, end) for end in self.ends)
        return self.ordinary_ends if would_end else ()

    def leave_nothing(self, row: Any, produced: int, latest: list[int]) -> bool:
        """`latest` are the last of the `produced` tokens: as many as the longest word has."""
        left = row & self.permitted
        if np.count_nonzero(left) > len(self.words) + len(self.ends):
            return False
        if produced < self.min_tokens:  # vLLM then bans the end tokens, unless only they are left
            others = left.copy()
            for end in self.ends:
                set_bit(others, end, False)
            left = others if others.any() else left
        for *head, last in self.words:
            if not head or latest[-len(head) :] == head:
                set_bit(left, last, False)
        return not left.any()
