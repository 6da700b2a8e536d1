"""Reads from a request's parameters what vLLM's sampler will ban."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vllm_structured_plugin.decoding.bans import Bans
from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.table.bits import allow_only, set_bit


def bans_of(params: Any, cursor: Cursor) -> Bans | None:
    special_ends = cursor.ends & cursor.vocabulary.special
    ordinary_ends = (
        cursor.ends - special_ends if params.min_tokens and special_ends else frozenset()
    )
    # Below `min_tokens` the sampler bans these everywhere, though within the value they are text.
    params._all_stop_token_ids = params.all_stop_token_ids - ordinary_ends
    # Unpickling in a worker adds these to the set above. The scheduler has a set of its own.
    params.stop_token_ids = [token for token in params.stop_token_ids if token not in ordinary_ends]
    impossible = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
    settings = {
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words_token_ids,
        "logit_bias": impossible,
        "min_tokens": ordinary_ends,
    }
    if not any(settings.values()):
        return None
    permitted = np.full(cursor.vocabulary.words, -1, np.int32)
    if params.allowed_token_ids:
        allow_only(permitted, params.allowed_token_ids)
    for token in impossible:
        set_bit(permitted, token, False)
    names = " and ".join(name for name, value in settings.items() if value)
    words = params.bad_words_token_ids or ()
    return Bans(names, permitted, words, special_ends, ordinary_ends, params.min_tokens)
