"""A matcher, as the class that vLLM declares for a grammar."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.runtime.matcher import Matcher

if TYPE_CHECKING:
    import torch


class PluginGrammar(StructuredOutputGrammar):
    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return self.matcher.accept(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self.matcher.valid_prefix(tokens)]

    def rollback(self, num_tokens: int) -> None:
        self.matcher.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.matcher.fill(bitmask[batch_index].numpy())
        if self.matcher.failure:
            raise MatchError(self.matcher.failure)

    def is_terminated(self) -> bool:
        return self.matcher.is_finished

    def reset(self) -> None:
        self.rollback(len(self.matcher.tokens))
