"""The tokens that the sampler will take away from a mask, which may leave it none."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_structured_plugin.runtime.batch.mirror import RequestRows
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit


@dataclass(frozen=True)
class Bans:
    settings: str  # their names, for the client
    permitted: Bitmask  # by `allowed_token_ids`, `logit_bias` and `masked_token_ids`
    bad_words: Sequence[list[int]]  # the last token of each is banned after the others
    special_stop_tokens: Collection[int]
    ordinary_stop_tokens: Collection[int]  # which we ban below `min_tokens`, in the sampler's place
    min_tokens: int

    def apply(self, rows: RequestRows, output: Sequence[int], free_rows: int) -> bool:
        """Adjust the rows that follow the output. False if the bans leave one of them empty.

        In the first `free_rows`, no token can end the output.
        """
        longest_word = max(map(len, self.bad_words), default=1)
        latest = list(output[-longest_word:])
        for position, draft in rows.walk():
            is_too_early = len(output) + position < self.min_tokens
            if is_too_early and position >= free_rows and self._may_end(rows, position):
                for token in self.ordinary_stop_tokens:
                    set_bit(rows.edit(position), token, False)
            if self._leave_nothing(rows.read(position), latest, is_too_early=is_too_early):
                # Give the sampler something to pick; the constraint will then reject it.
                rows.allow_all_from(position)
                return False
            latest.append(draft)
        return True

    def _may_end(self, rows: RequestRows, position: int) -> bool:
        return any(rows.allows(position, end) for end in self.special_stop_tokens)

    def _leave_nothing(self, bitmask: Bitmask, latest: list[int], *, is_too_early: bool) -> bool:
        left = bitmask & self.permitted
        max_banned = len(self.bad_words) + len(self.special_stop_tokens)
        if np.count_nonzero(left) > max_banned:
            return False
        if is_too_early:  # vLLM then bans the stop tokens, unless only they are left
            without_ends = left.copy()
            for end in self.special_stop_tokens:
                set_bit(without_ends, end, False)
            if without_ends.any():
                left = without_ends
        for *head, last in self.bad_words:
            if not head or latest[-len(head) :] == head:
                set_bit(left, last, False)
        return not left.any()
