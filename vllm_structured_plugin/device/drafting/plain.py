"""This is the reference implementation of the walker and its kernels, for one request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting import records as at
from vllm_structured_plugin.device.drafting.records import FORBIDDEN, NO_GUESS, NOWHERE
from vllm_structured_plugin.device.drafting.step import DraftUpdate


class PlainWalker:
    def __init__(self, spellings: Sequence[Sequence[int]]) -> None:
        self.words: list[int] = []
        self._spellings = spellings

    def install(self, step: DraftUpdate) -> None:
        self.words[step.start :] = step.new_words.tolist()
        for address, word in step.changes.T.tolist():
            self.words[address] = word

    def after(self, node: int, tokens: Sequence[int]) -> int:
        """Return the node after some tokens, or NOWHERE if the automaton forbids one."""
        for token in tokens:
            node = max(self.follow(node, token), NOWHERE)
        return node

    def follow(self, node: int, token: int) -> int:
        """Return the node after one token, or FORBIDDEN."""
        if token == self.words[node + at.GUESS]:
            return self.words[node + at.AFTER_GUESS]
        if not 0 <= token < len(self._spellings):
            return FORBIDDEN
        for symbol in self._spellings[token]:
            if node != FORBIDDEN:
                node = self._read(node, symbol)
        return node

    def improved(self, node: int, looked_up: Sequence[int], has_match: bool) -> list[int]:
        """Return the drafts. Look-up leads where the model has a choice, until the two disagree."""
        drafts = list(looked_up)
        is_looking = has_match
        for position, found in enumerate(looked_up):
            guess = self.words[node + at.GUESS]
            if is_looking and found != guess:
                may_lead = self.words[node + at.KIND] == at.OPEN or guess == NO_GUESS
                is_looking = may_lead and self.follow(node, found) != FORBIDDEN
            token = found if is_looking else guess
            if token == NO_GUESS:
                break
            drafts[position] = token
            node = self.follow(node, token)
        return drafts

    def guided(self, node: int, logits: torch.Tensor, row: NDArray[np.int32]) -> torch.Tensor:
        """Return a guided copy of one row of logits, on the host. `row` is the node's bitmask."""
        result = logits.to("cpu", copy=True)
        if self.words[node + at.KIND] == at.SURE:
            result[:] = at.FORBIDDEN_LOGIT
        elif self.words[node + at.MASK]:
            allowed = np.unpackbits(row.view(np.uint8), count=len(result), bitorder="little")
            result[torch.from_numpy(allowed == 0)] = at.FORBIDDEN_LOGIT
        else:
            return result
        guess = self.words[node + at.GUESS]
        if 0 <= guess < len(result):
            result[guess] = max(float(logits[guess]), at.MIN_GUESS_LOGIT)
        return result

    def _read(self, node: int, symbol: int) -> int:
        for number in range(self.words[node + at.EDGE_COUNT]):
            edge = node + at.EDGES + number * at.EDGE_SIZE
            high, low = divmod(self.words[edge + at.EDGE_SYMBOLS], 1 << at.SYMBOL_BITS)
            if low <= symbol <= high:
                return self.words[edge + at.EDGE_TARGET]
        return FORBIDDEN
