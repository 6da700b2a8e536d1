"""The backend and its grammars, as the classes that vLLM declares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
)

from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.errors import MatchError
from vllm_structured_plugin.integration.shared import params, selection

if TYPE_CHECKING:
    from vllm_structured_plugin.decoding.bans import Bans
    from vllm_structured_plugin.integration.core.reasoning import ReasoningPhase
    from vllm_structured_plugin.integration.core.stop_check import Ending


class PluginGrammar(StructuredOutputGrammar):
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        # The manager sets these for the requests that need them.
        self.ending: Ending | None = None
        self.bans: Bans | None = None
        self.reasoning: ReasoningPhase | None = None
        self.has_budget = False
        self.is_plain = True  # none of them

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return self.cursor.accept(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self.cursor.valid_prefix(tokens)]

    def rollback(self, num_tokens: int) -> None:
        self.cursor.rollback(num_tokens)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        self.cursor.fill(bitmask[batch_index].numpy())
        if self.cursor.failure:
            raise MatchError(self.cursor.failure)

    def is_terminated(self) -> bool:
        return self.cursor.is_finished

    def reset(self) -> None:
        self.cursor.rollback(len(self.cursor.tokens))


@dataclass
class PluginBackend(StructuredOutputBackend):
    vllm_config: Any
    tokenizer: Any
    vocab_size: int

    def __post_init__(self) -> None:
        selection.note(self.vllm_config)
        self.config = self.vllm_config.structured_outputs_config
        self.service = selection.service(self.config, self.vllm_config.model_config, self.tokenizer)

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> PluginGrammar:
        """With the server's settings: this interface cannot carry a request's own."""
        kind, service = request_type.name.lower(), self.service
        if kind == "json_object":
            kind, grammar_spec = "json", params.ANY_OBJECT
        options = service.options.for_request({"finish_within_budget": False})
        constraint = params.build(kind, grammar_spec, self.config, options)
        compiled = service.compiler.submit(constraint).result()
        return PluginGrammar(
            service.cursor(compiled, service.table, frozenset(stop_token_ids or ()))
        )

    def destroy(self) -> None:
        self.service.close()
