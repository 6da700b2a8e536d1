"""Reads from a request's parameters what vLLM's sampler will ban."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from vllm_structured_plugin.decoding.bans import Bans
from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.table.bits import ALL_ALLOWED, allow_only, set_bit

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


def take_over(params: SamplingParams, cursor: Cursor) -> Bans | None:
    """The request's bans, if it has any. One of them is taken out of the parameters."""
    special_ends = cursor.ends & cursor.vocabulary.special
    ordinary_ends: frozenset[int] = frozenset()
    if params.min_tokens and special_ends:
        ordinary_ends = cursor.ends - special_ends
        _hide_from_sampler(params, ordinary_ends)
    impossible = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
    settings = {
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words_token_ids,
        "logit_bias": impossible,
        "min_tokens": ordinary_ends,
    }
    names = [name for name, value in settings.items() if value]
    if not names:
        return None

    permitted = np.full(cursor.vocabulary.words, ALL_ALLOWED, np.int32)
    if params.allowed_token_ids:
        allow_only(permitted, params.allowed_token_ids)
    for token in impossible:
        set_bit(permitted, token, False)
    return Bans(
        settings=" and ".join(names),
        permitted=permitted,
        bad_words=params.bad_words_token_ids or (),
        special_ends=special_ends,
        ordinary_ends=ordinary_ends,
        min_tokens=params.min_tokens,
    )


def _hide_from_sampler(params: SamplingParams, ends: frozenset[int]) -> None:
    """Below `min_tokens` it would ban these everywhere, though within the value they are text."""
    params._all_stop_token_ids = params.all_stop_token_ids - ends
    # Unpickling in a worker adds these to the set above. The scheduler has a set of its own.
    params.stop_token_ids = [token for token in params.stop_token_ids or () if token not in ends]
