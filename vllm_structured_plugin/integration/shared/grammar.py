"""A cursor, as the class that vLLM declares for a grammar."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.runtime.matcher import Cursor

if TYPE_CHECKING:
    import torch


class PluginGrammar(StructuredOutputGrammar):
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return self.cursor.accept(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self.cursor.valid_prefix(tokens)]

    def rollback(self, num_tokens: int) -> None:
        self.cursor.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.cursor.fill(bitmask[batch_index].numpy())
        if self.cursor.failure:
            raise MatchError(self.cursor.failure)

    def is_terminated(self) -> bool:
        return self.cursor.is_finished

    def reset(self) -> None:
        self.rollback(len(self.cursor.tokens))
