"""Reads the vocabulary of any of vLLM's tokenizers, once."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

from vllm_structured_plugin.common.tokenizers import read_vocabulary
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.compat import features, installation

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike
    from vllm.tokenizers.mistral import MistralTokenizer

# For each tokenizer, by the number of logits.
_vocabularies: WeakKeyDictionary[TokenizerLike, dict[int, Vocabulary]] = WeakKeyDictionary()


def vocabulary(tokenizer: TokenizerLike, logits: int) -> Vocabulary:
    by_width = _vocabularies.setdefault(tokenizer, {})
    if logits not in by_width:
        mistral = None
        if any(base.__name__ == "MistralTokenizer" for base in type(tokenizer).__mro__):
            installation.report([features.MISTRAL_TOKENIZER])  # it raises if that does not fit
            mistral = cast("MistralTokenizer", tokenizer).tokenizer
        by_width[logits] = read_vocabulary(tokenizer, logits, mistral)
    return by_width[logits]
