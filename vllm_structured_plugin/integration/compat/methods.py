"""Lists the methods of vLLM that our subclasses override, and the private ones that we call."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Use(Enum):
    """Our use of a method decides what other parameters vLLM may give it."""

    REPLACED = auto()  # ours takes just these, so there may be no others
    EXTENDED = auto()  # ours passes on all that follow these, so there may be any
    CALLED = auto()  # we pass just these, so others must have defaults


class Method(NamedTuple):
    target: str  # "module:Class.name"
    parameters: str  # the first ones, in order
    use: Use


_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
_PARSER = "vllm.parser.abstract_parser"
_STATE = "vllm.v1.engine.output_processor:RequestState"
_SPECULATION = "vllm.v1.worker.gpu.spec_decode"
_SAMPLING = "vllm.v1.worker.gpu.sample"
_APPLY_MASKS = "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker.apply_grammar_bitmask"
_DETOKENIZER = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"
_BACKEND = "vllm.v1.structured_output.backend_types:StructuredOutputBackend"
_GRAMMAR = "vllm.v1.structured_output.backend_types:StructuredOutputGrammar"

BACKEND = (
    Method(f"{_MANAGER}.__init__", "self vllm_config", Use.EXTENDED),
    Method(f"{_MANAGER}.grammar_init", "self request", Use.REPLACED),
    Method(f"{_MANAGER}.trim_spec_tokens", "self request spec_tokens", Use.REPLACED),
    Method(
        f"{_MANAGER}.grammar_bitmask",
        "self requests structured_output_request_ids scheduled_spec_decode_tokens",
        Use.REPLACED,
    ),
    Method(f"{_MANAGER}.accept_tokens", "self request new_token_ids", Use.REPLACED),
    Method(f"{_BACKEND}.destroy", "self", Use.REPLACED),
    Method(f"{_STATE}.from_new_request", "tokenizer request", Use.EXTENDED),
    Method(
        f"{_STATE}.make_request_output",
        "self new_token_ids pooling_output finish_reason stop_reason",
        Use.EXTENDED,
    ),
    Method(f"{_STATE}._new_completion_output", "self token_ids finish_reason", Use.EXTENDED),
    Method(f"{_DETOKENIZER}.update", "self new_token_ids stop_terminated", Use.REPLACED),
    Method(f"{_DETOKENIZER}.get_next_output_text", "self finished delta", Use.REPLACED),
    Method(f"{_DETOKENIZER}.num_output_tokens", "self", Use.REPLACED),
)

REASONING = (
    Method(f"{_MANAGER}._get_reasoner", "self request", Use.CALLED),
    Method(f"{_MANAGER}._masked_reasoning_ends", "self request", Use.CALLED),
    Method(f"{_GRAMMAR}.validate_tokens", "self tokens", Use.REPLACED),
)

MASKS_BY_ID = (
    Method(_APPLY_MASKS, "self logits input_batch grammar_req_ids grammar_bitmask", Use.REPLACED),
)

LOGPROBS_BEFORE_MASK = (
    Method(_APPLY_MASKS, "self logits input_batch", Use.EXTENDED),
    Method(f"{_SAMPLING}.sampler:Sampler.get_logprobs_dims", "self idx_mapping_np", Use.CALLED),
    Method(
        f"{_SAMPLING}.logprob:compute_topk_scores",
        "logits num_logprobs sampled_token_ids cu_num_logits logprob_token_ids_state "
        "expanded_idx_mapping max_per_req_token_ids logits_mode",
        Use.CALLED,
    ),
)

DRAFT_METHOD = (
    Method(
        f"{_SPECULATION}.speculator_config:register_speculative_method",
        "name config_cls",
        Use.CALLED,
    ),
    Method(f"{_SPECULATION}.ngram.config:NgramSpeculatorConfig.configure", "spec", Use.REPLACED),
)

GRAMMAR_DRAFTS = (
    Method(f"{_SPECULATION}.ngram.speculator:NgramGPUSpeculator.propose", "self", Use.EXTENDED),
)

EARLY_REFUSALS = (
    Method(
        "vllm.entrypoints.serve.engine.serving:BaseServing._extract_prompt_len",
        "self prompt",
        Use.CALLED,
    ),
)

STREAMING_INPUT = (Method(f"{_STATE}.apply_streaming_update", "self", Use.EXTENDED),)

OFFLINE_BEAM_SEARCH = (
    Method(
        f"{_BACKEND}.compile_grammar", "self request_type grammar_spec stop_token_ids", Use.REPLACED
    ),
    Method(f"{_GRAMMAR}.accept_tokens", "self request_id tokens", Use.REPLACED),
    Method(f"{_GRAMMAR}.fill_bitmask", "self bitmask batch_index", Use.REPLACED),
    Method(f"{_GRAMMAR}.is_terminated", "self", Use.REPLACED),
)

TOOL_CALLS = (
    Method(f"{_PARSER}:Parser.__init__", "self tokenizer tools", Use.EXTENDED),
    Method(f"{_PARSER}:Parser.adjust_request", "self request", Use.REPLACED),
    Method(f"{_PARSER}:Parser.parse", "self model_output request", Use.EXTENDED),
    Method(
        f"{_PARSER}:Parser.parse_delta", "self delta_text delta_token_ids request", Use.EXTENDED
    ),
    Method(f"{_PARSER}:DelegatingParser._apply_structural_tag", "self request", Use.REPLACED),
    Method(
        f"{_PARSER}:DelegatingParser.extract_tool_calls", "self model_output request", Use.REPLACED
    ),
    Method(
        f"{_PARSER}:DelegatingParser.extract_tool_calls_streaming",
        "self previous_text current_text delta_text",
        Use.EXTENDED,
    ),
)

COHERE_PARSER = (
    Method(
        "vllm.parser.cohere_command:CohereCommandParser._apply_structural_tags",
        "self request",
        Use.REPLACED,
    ),
)

K2_HORIZON_PARSER = (
    Method(
        "vllm.tool_parsers.k2_horizon_tool_parser:K2HorizonToolParser._request_tool_format",
        "request",
        Use.CALLED,
    ),
)
