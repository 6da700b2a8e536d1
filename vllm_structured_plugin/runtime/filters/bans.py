"""Notices when the sampler's own bans would leave a row with no token."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit


@dataclass
class Bans:
    settings: str  # their names, for the client
    permitted: Bitmask  # by `allowed_token_ids`, `logit_bias` and `masked_token_ids`
    bad_words: Sequence[list[int]]  # the last token of each is banned after the others
    special_stop_tokens: Collection[int]
    ordinary_stop_tokens: Collection[int]  # which we ban below `min_tokens`, in the sampler's place
    min_tokens: int
    left_nothing: bool = False  # in the latest step

    def narrow(self, output: Sequence[int], free_rows: int, row: Row) -> Narrowing:
        """Filter the rows that follow the output. No token can end it in the first `free_rows`."""
        longest_word = max(map(len, self.bad_words), default=1)
        latest = list(output[-longest_word:])
        while True:
            is_too_early = len(output) + row.position < self.min_tokens
            would_end_too_early = is_too_early and row.position >= free_rows
            if would_end_too_early and any(map(row.allows, self.special_stop_tokens)):
                row.forbid(self.ordinary_stop_tokens)
            self.left_nothing = self._leave_nothing(row.read(), latest, is_too_early=is_too_early)
            # An open row gives the sampler something to pick, which the constraint then rejects.
            row.is_given_up = self.left_nothing
            latest.append((yield))

    def _leave_nothing(self, bitmask: Bitmask, latest: list[int], *, is_too_early: bool) -> bool:
        left = bitmask & self.permitted
        max_banned = len(self.bad_words) + len(self.special_stop_tokens)
        if np.count_nonzero(left) > max_banned:
            return False
        if is_too_early:  # vLLM then bans the stop tokens, unless only they are left
            without_stops = left.copy()
            for stop in self.special_stop_tokens:
                set_bit(without_stops, stop, False)
            if without_stops.any():
                left = without_stops
        for *head, last in self.bad_words:
            if not head or latest[-len(head) :] == head:
                set_bit(left, last, False)
        return not left.any()
