"""The backend, as the class that vLLM declares. The manager closes it, and others may use it."""

from __future__ import annotations

from dataclasses import dataclass

from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputOptions

from vllm_structured_plugin.common.constraint import Kind
from vllm_structured_plugin.common.request import ANY_OBJECT, read_constraint
from vllm_structured_plugin.integration.shared import params, selection
from vllm_structured_plugin.integration.shared.grammar import PluginGrammar

_KINDS: dict[StructuredOutputOptions, Kind] = {
    StructuredOutputOptions.JSON: "json",
    StructuredOutputOptions.JSON_OBJECT: "json",
    StructuredOutputOptions.REGEX: "regex",
    StructuredOutputOptions.CHOICE: "choice",
    StructuredOutputOptions.GRAMMAR: "grammar",
    StructuredOutputOptions.STRUCTURAL_TAG: "structural_tag",
}


@dataclass
class PluginBackend(StructuredOutputBackend):
    def __post_init__(self) -> None:
        selection.register_engine(self.vllm_config)
        self.config = self.vllm_config.structured_outputs_config
        self.service = selection.service(self.config, self.vllm_config.model_config, self.tokenizer)

    def compile_grammar(
        self,
        request_type: StructuredOutputOptions,
        grammar_spec: str,
        stop_token_ids: set[int] | None = None,
    ) -> PluginGrammar:
        """Compile with the server's settings, since this interface cannot carry a request's own."""
        service = self.service
        if request_type == StructuredOutputOptions.JSON_OBJECT:
            grammar_spec = ANY_OBJECT
        options = service.options.for_request({"finish_within_budget": False, "end_loops": False})
        settings = params.json_settings(self.config)
        constraint = read_constraint(_KINDS[request_type], grammar_spec, options, settings)
        compiled = service.compiler.submit(constraint).result()
        stop_tokens = frozenset(stop_token_ids or ())
        return PluginGrammar(service.matcher(compiled, service.runtime, stop_tokens))

    def destroy(self) -> None:
        self.service.close()
