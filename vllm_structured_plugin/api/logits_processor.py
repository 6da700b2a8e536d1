"""Applies a grammar to `generate` in transformers."""

from __future__ import annotations

import math
import operator
from itertools import compress, count, takewhile
from typing import TYPE_CHECKING

import numpy as np

from vllm_structured_plugin.api.matcher import Matcher
from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.runtime.table.bits import ALL_ALLOWED, Bitmask

if TYPE_CHECKING:
    import torch

_RULED_OUT = (
    "Another logits processor has ruled out every token that the grammar allows. "
    "Check settings such as min_new_tokens, bad_words_ids and forced_eos_token_id."
)
_NO_TOKEN = (
    "The tokenizer has no token for the text that must come next. "
    "Use a constraint whose characters are all in its vocabulary."
)


class LogitsProcessor:
    """Masks each sequence of a batch by its own tokens, so padding and beams need no setting.

    Make one for each call of `generate`. If it is used again, it starts afresh at prompts that do
    not look like the next step of the last call.
    """

    def __init__(self, start: Matcher) -> None:
        self._start = start
        self._prompts: list[list[int]] = []
        self._latest: list[list[int]] = []
        self._matchers: list[Matcher] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        outputs = self._outputs(input_ids.tolist())
        bitmasks = np.stack(list(map(_bitmask_after, self._matchers, outputs)))
        # A model may have more logits than its tokenizer has tokens. The rest are forbidden.
        width = scores.shape[-1]
        allowed = np.unpackbits(bitmasks.view(np.uint8), axis=1, count=width, bitorder="little")
        masked = scores.masked_fill(input_ids.new_tensor(allowed) == 0, -math.inf)
        self._check_empty_rows(masked, bitmasks)
        return masked

    def _check_empty_rows(self, masked: torch.Tensor, bitmasks: Bitmask) -> None:
        """One beam may run out of tokens, but not every sequence of a prompt."""
        is_empty = masked.isneginf().all(dim=-1).tolist()
        for row in compress(count(), is_empty):
            siblings = (prompt == self._prompts[row] for prompt in self._prompts)
            if self._matchers[row].is_finished:
                masked[row] = 0  # padding will replace its token, but one must be sampled
            elif all(compress(is_empty, siblings)):
                raise MatchError(_RULED_OUT if bitmasks[row].any() else _NO_TOKEN)

    def _outputs(self, sequences: list[list[int]]) -> list[list[int]]:
        """Return the tokens after each prompt. The first call of a generation has only prompts."""
        if not self._continues(sequences) or self._goes_back_to_forbidden_tokens(sequences):
            self._prompts = sequences
            self._matchers = [self._start.fork() for _ in sequences]
        self._latest = sequences
        return [sequence[len(self._prompts[0]) :] for sequence in sequences]

    def _continues(self, sequences: list[list[int]]) -> bool:
        """Return whether each sequence adds at most a token to a start of one in the last call."""
        if len(sequences) != len(self._prompts):
            return False
        for sequence, prompt, own in zip(sequences, self._prompts, self._latest, strict=True):
            known = sequence[:-1]
            has_parent = any(earlier[: len(known)] == known for earlier in (own, *self._latest))
            if not has_parent or sequence[: len(prompt)] != prompt:
                return False
        return True

    def _goes_back_to_forbidden_tokens(self, sequences: list[list[int]]) -> bool:
        """Return whether these are new prompts that only look like a step: "Hi", then "Hi there".

        A draft may be forbidden too, but it makes the sequence longer than in the last call.
        """
        if len(sequences[0]) > len(self._latest[0]):
            return False
        outputs = (sequence[len(self._prompts[0]) :] for sequence in sequences)
        return not any(map(_move_to, self._matchers, outputs))


def _move_to(matcher: Matcher, output: list[int]) -> bool:
    """Return whether the output is allowed. In a beam search, it may have been another row's."""
    seen = matcher.tokens
    shared = len(seen)
    if output[:shared] != seen:
        shared = sum(takewhile(bool, map(operator.eq, seen, output)))
    matcher.rollback(len(seen) - shared)
    return matcher.accept(output[shared:])


def _bitmask_after(matcher: Matcher, output: list[int]) -> Bitmask:
    if _move_to(matcher, output):
        return matcher.fill_bitmask()
    # This is a beam that has no chance, or the padding of a sequence that was stopped early.
    return np.full_like(matcher.fill_bitmask(), ALL_ALLOWED)
