"""What the plugin needs of vLLM beside its patches, by process. Each is checked at start-up."""

from __future__ import annotations

import inspect
import re
import sys
from functools import cache
from typing import NamedTuple

from vllm_structured_plugin.integration.shared import attributes, patching


class Method(NamedTuple):
    """One that we override, or a private one that we call."""

    target: str  # "module:attribute"
    parameters: str  # as vLLM declares them, without types or defaults


_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
_PARSER = "vllm.parser.abstract_parser"
_STATE = "vllm.v1.engine.output_processor:RequestState"
_SPECULATION = "vllm.v1.worker.gpu.spec_decode"
_SPECULATOR = f"{_SPECULATION}.ngram.speculator:NgramGPUSpeculator"
_MASK_WORKER = "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker"
_DETOKENIZER = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"
_BACKEND_TYPES = "vllm.v1.structured_output.backend_types"
_GRAMMAR = f"{_BACKEND_TYPES}:StructuredOutputGrammar"

# Beam search uses these in the front end.
_BACKEND = (
    Method(
        f"{_BACKEND_TYPES}:StructuredOutputBackend.compile_grammar",
        "self, request_type, grammar_spec, stop_token_ids",
    ),
    Method(f"{_BACKEND_TYPES}:StructuredOutputBackend.destroy", "self"),
    Method(f"{_GRAMMAR}.accept_tokens", "self, request_id, tokens"),
    Method(f"{_GRAMMAR}.validate_tokens", "self, tokens"),
    Method(f"{_GRAMMAR}.rollback", "self, num_tokens"),
    Method(f"{_GRAMMAR}.fill_bitmask", "self, bitmask, batch_index"),
    Method(f"{_GRAMMAR}.is_terminated", "self"),
    Method(f"{_GRAMMAR}.reset", "self"),
)

STARTUP = (
    Method(f"{_SPECULATION}.speculator_config:register_speculative_method", "name, config_cls"),
)

FRONT_END = (
    Method(
        f"{_STATE}.make_request_output",
        "self, new_token_ids, pooling_output, finish_reason, stop_reason, kv_transfer_params, "
        "ec_transfer_params, error",
    ),
    Method(f"{_STATE}._new_completion_output", "self, token_ids, finish_reason, stop_reason"),
    Method(f"{_STATE}.apply_streaming_update", "self, update"),
    Method(f"{_DETOKENIZER}.update", "self, new_token_ids, stop_terminated"),
    Method(f"{_DETOKENIZER}.get_next_output_text", "self, finished, delta"),
    Method(f"{_DETOKENIZER}.num_output_tokens", "self"),
    *_BACKEND,
    Method("vllm.entrypoints.serve.engine.serving:BaseServing._extract_prompt_len", "self, prompt"),
)

TOOL_CALLS = (
    Method(f"{_PARSER}:Parser.__init__", "self, tokenizer, tools, *args, model_config, **kwargs"),
    Method(f"{_PARSER}:Parser.adjust_request", "self, request"),
    Method(
        f"{_PARSER}:Parser.parse",
        "self, model_output, request, enable_auto_tools, model_output_token_ids",
    ),
    Method(
        f"{_PARSER}:Parser.parse_delta",
        "self, delta_text, delta_token_ids, request, prompt_token_ids, *, finished",
    ),
    Method(f"{_PARSER}:DelegatingParser._apply_structural_tag", "self, request"),
    Method("vllm.parser.chat_parsing.response_parser:_schema_types", "schema"),
    Method(
        "vllm.tool_parsers.k2_horizon_tool_parser:K2HorizonToolParser._request_tool_format",
        "request",
    ),
)

# Its module can be imported only with an optional package.
COHERE_PARSER = (
    Method(
        "vllm.parser.cohere_command:CohereCommandParser._apply_structural_tags", "self, request"
    ),
)

CORE = (
    Method(f"{_MANAGER}.grammar_init", "self, request"),
    Method(f"{_MANAGER}.trim_spec_tokens", "self, request, spec_tokens"),
    Method(
        f"{_MANAGER}.grammar_bitmask",
        "self, requests, structured_output_request_ids, scheduled_spec_decode_tokens",
    ),
    Method(f"{_MANAGER}.accept_tokens", "self, request, new_token_ids"),
    Method(f"{_MANAGER}.clear_backend", "self"),
    Method(f"{_MANAGER}._get_reasoner", "self, request"),
    Method(
        f"{_MANAGER}._get_constraint_bounds", "self, request, spec_tokens, spec_tokens_committed"
    ),
    Method(f"{_MANAGER}._masked_reasoning_ends", "self, request"),
    *_BACKEND,
)

DRAFT_METHOD = (Method(f"{_SPECULATION}.speculator_config:SpeculatorConfig.configure", "spec"),)

SAMPLER = (
    Method(f"{_MASK_WORKER}.__init__", "self, max_num_logits, vocab_size, device, mask_stride"),
    Method(
        f"{_MASK_WORKER}.apply_grammar_bitmask",
        "self, logits, input_batch, grammar_req_ids, grammar_bitmask",
    ),
)

DRAFTER = (
    Method(f"{_SPECULATOR}.__init__", "self, vllm_config, device, req_states"),
    Method(
        f"{_SPECULATOR}.propose",
        "self, input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, "
        "num_sampled, num_rejected, last_sampled, next_prefill_tokens, temperature, seeds, "
        "dp_sync_state, dummy_run, skip_attn_for_dummy_run, mm_inputs, is_profile, "
        "num_speculative_tokens",
    ),
)

MODEL_DRAFTER = (
    Method(
        f"{_SPECULATION}.speculator:DraftModelSpeculator.sample_draft",
        "self, hidden_states, sample_src_positions, idx_mapping, temperature, seeds, draft_step, "
        "draft_logits, spec_step_idx, num_steps",
    ),
)


def check(methods: tuple[Method, ...]) -> None:
    for method in methods:
        patching.check_signature(method.target, method.parameters)


def check_loaded_classes() -> None:
    """Look for `attributes.USED`. A process has no use for the classes that it has not loaded."""
    for target, names in attributes.USED.items():
        module, _, _ = target.partition(":")
        if module in sys.modules:
            check_attributes(target, names)


def check_attributes(target: str, names: str) -> None:
    owner = patching.find(target)
    if not isinstance(owner, type):
        raise patching.misfit(f"{target} is not a class")
    for name in names.split():
        if not hasattr(owner, name) and not any(_may_set(base, name) for base in owner.__mro__):
            raise patching.misfit(f"{target} has no attribute {name}")


def _may_set(owner: type, name: str) -> bool:
    """There is no instance to ask yet, so this looks at what the class declares or its code sets.

    That is read from the source, since another plugin may have wrapped the constructor.
    """
    if not patching.is_vllms(owner.__module__):
        return False
    if name in inspect.get_annotations(owner):
        return True
    source = _source_of(owner)
    return source is None or re.search(rf"\bself\.{name}(: | = )", source) is not None


@cache
def _source_of(owner: type) -> str | None:
    try:
        return inspect.getsource(owner)
    except OSError:  # the class was made at run time, or vLLM was installed without its source
        return None
