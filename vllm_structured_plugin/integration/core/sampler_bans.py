"""Reads what vLLM's sampler will ban, by a request's parameters and the server's settings."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.filters.bans import Bans
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.bits import ALL_ALLOWED, allow_only, set_bit

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams


class MaskedTokens:
    """The tokens that `--masked-token-ids` bans for the whole server."""

    def __init__(self, model_config: ModelConfig, vocabulary: Vocabulary) -> None:
        self.tokens = frozenset(model_config.masked_token_ids or ())
        self.permitted = np.full(vocabulary.words, ALL_ALLOWED, np.int32)
        for token in self.tokens:
            set_bit(self.permitted, token, False)
        self._has_byte_token = not self.tokens.isdisjoint(vocabulary.byte_tokens.values())

    def may_empty_a_usual_row(self, matcher: Matcher) -> bool:
        """A row that allows a long token also allows the token of its first byte."""
        return self._has_byte_token or not self.tokens.isdisjoint(matcher.stop_tokens)


def take_over(
    params: SamplingParams, matcher: Matcher, masked: MaskedTokens, has_sparse_rows: bool
) -> Bans | None:
    """Return the request's bans, if any could matter. One is taken out of the parameters."""
    special_stop_tokens = matcher.stop_tokens & matcher.vocabulary.special
    ordinary_stop_tokens: frozenset[int] = frozenset()
    if params.min_tokens and special_stop_tokens:
        ordinary_stop_tokens = matcher.stop_tokens - special_stop_tokens
        _hide_from_sampler(params, ordinary_stop_tokens)
    impossible = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
    settings = {
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words_token_ids,
        "logit_bias": impossible,
        "min_tokens": ordinary_stop_tokens,
    }
    names = [name for name, value in settings.items() if value]
    # Bans take a request off the quick path, which a server's setting should not do to them all.
    if masked.tokens and (names or has_sparse_rows or masked.may_empty_a_usual_row(matcher)):
        names.append("the server's masked_token_ids")
    if not names:
        return None

    permitted = np.full(matcher.vocabulary.words, ALL_ALLOWED, np.int32)
    if params.allowed_token_ids:
        allow_only(permitted, params.allowed_token_ids)
    permitted &= masked.permitted
    for token in impossible:
        set_bit(permitted, token, False)
    return Bans(
        settings=" and ".join(names),
        permitted=permitted,
        bad_words=params.bad_words_token_ids or (),
        special_stop_tokens=special_stop_tokens,
        ordinary_stop_tokens=ordinary_stop_tokens,
        min_tokens=params.min_tokens,
    )


def _hide_from_sampler(params: SamplingParams, stop_tokens: frozenset[int]) -> None:
    """Below `min_tokens` it would ban these everywhere, though within the value they are text."""
    params._all_stop_token_ids = params.all_stop_token_ids - stop_tokens
    # Unpickling in a worker adds these to the set above. The scheduler has a set of its own.
    params.stop_token_ids = [
        token for token in params.stop_token_ids or () if token not in stop_tokens
    ]
