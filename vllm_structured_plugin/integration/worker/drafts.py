"""Spells the model's tokens in the symbols of the draft automaton. See `device/drafting/`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm.tokenizers import cached_tokenizer_from_config

from vllm_structured_plugin.device.drafting.walker import spell
from vllm_structured_plugin.integration.shared import tokenizers

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def token_spellings(runner: GPUModelRunner) -> list[Sequence[int]]:
    model_config = runner.vllm_config.model_config
    tokenizer = cached_tokenizer_from_config(model_config=model_config)
    vocabulary = tokenizers.vocabulary(tokenizer, model_config.get_vocab_size())
    return spell(vocabulary.pieces, vocabulary.special)
