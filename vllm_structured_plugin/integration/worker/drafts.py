"""Gives a model runner the map of drafts, for either kind of drafter: see `device/drafting/`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.tokenizers import cached_tokenizer_from_config

from vllm_structured_plugin.device.drafting.check import Trial
from vllm_structured_plugin.device.drafting.walker import Walker, spell
from vllm_structured_plugin.integration.shared import tokenizers
from vllm_structured_plugin.integration.worker.sizes import sizes_of

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# It checks the walker's kernels and hands the walker to the drafter, or returns the obstacle.
Connect = Callable[["GPUModelRunner", Walker, Trial], str | None]


def new_walker(runner: GPUModelRunner, connect: Connect) -> Walker | str:
    """Call it on a rank that samples, after its table is made. Returns the obstacle, if any."""
    model_config = runner.vllm_config.model_config
    tokenizer = cached_tokenizer_from_config(model_config=model_config)
    vocabulary = tokenizers.vocabulary(tokenizer, model_config.get_vocab_size())
    spellings = spell(vocabulary.pieces, vocabulary.special)
    try:
        walker = Walker(sizes_of(runner), spellings, runner.device)
    except RuntimeError as error:
        return f"the map could not be allocated: {error}"
    return connect(runner, walker, Trial(walker, spellings)) or walker
