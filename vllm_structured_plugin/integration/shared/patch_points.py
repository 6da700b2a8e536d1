"""Every place where vLLM is patched. docs/patches.md is written from this list.

`patching` compares a target's whole signature with the one here before it patches it.
"""

from __future__ import annotations

from typing import NamedTuple


class PatchPoint(NamedTuple):
    target: str  # "module:attribute"
    parameters: str  # as vLLM declares them, without types or defaults
    why: str


_ENTRYPOINTS = "vllm.entrypoints"
_BEAM_SEARCH = f"{_ENTRYPOINTS}.generate.beam_search"
_OPENAI = f"{_ENTRYPOINTS}.openai"
_CONTEXTS = f"{_OPENAI}.responses.context"
_DERENDERER = "vllm.renderers.online_derenderer:OnlineDerenderer"
_OUTPUTS = "vllm.v1.engine.output_processor"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_SPECULATION = "vllm.v1.worker.gpu.spec_decode"
_TEMPLATE_GRAMMAR = "vllm.parser.response_template_grammar"
_HY_V3 = "vllm.tool_parsers.hy_v3_tool_parser:HYV3ToolParser"

_RUNS_XGRAMMAR = "it would run a client's constraint on xgrammar, unguarded and on the event loop"
_ANSWERS_EARLY = "a stream's status 200 is sent before the request is validated"
_GUIDES = "with `guide_drafts` only: keeps a draft model's logits within the grammar"
_NOTES_GENERATION = "tells us which generations a handler has set up"
_DROPS_CONSTRAINT = "the server drops a beam search's constraint"
_MISREADS_NULL = "the parser would read `null` or a union as another type than the mask did"
_NOTES_MARK = "a response's context does not keep each generation's stop reason"
_HIDES_MARK = "a shortened tool call would be reported as a whole one"
_MISREADS_MARK = "the mark would be taken for a stop string"
_KEEPS_FIRST_TURN = "streaming input would keep its first turn's grammar and stop reason"


class Startup:
    """In every process. These come with the package, and act once the backend is selected."""

    BACKEND_NAME = PatchPoint(
        "vllm.config.structured_outputs:StructuredOutputsConfig._validate_structured_output_config",
        "self",
        "the backend's name is a `Literal`, which is widened too",
    )
    CONFIG = PatchPoint(
        "vllm.config.vllm:VllmConfig.__post_init__",
        "self",
        "notices the selection, and reads the options",
    )
    RENDERER = PatchPoint(
        "vllm.renderers.base:BaseRenderer.__init__",
        "self, config, tokenizer",
        "notices a front end, even the render server, which has no engine",
    )
    INPUT_PROCESSOR = PatchPoint(
        "vllm.v1.engine.input_processor:InputProcessor.__init__",
        "self, vllm_config, renderer, *, mm_registry",
        "notices a front end that has an engine",
    )
    MANAGER = PatchPoint(
        "vllm.v1.structured_output:StructuredOutputManager.__init__",
        "self, vllm_config",
        "the class gets a `__new__`, which makes our manager instead",
    )
    WORKER = PatchPoint(
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
        "self",
        "notices a worker",
    )


class FrontEnd:
    """In the process that takes requests."""

    VALIDATION = PatchPoint(
        "vllm.sampling_params:SamplingParams._validate_structured_outputs",
        "self, model_config, structured_outputs_config, tokenizer",
        "vLLM takes a backend's name that it does not know for `auto`",
    )
    ADD_REQUEST = PatchPoint(
        "vllm.v1.engine.async_llm:AsyncLLM.add_request",
        "self, request_id, prompt, params, arrival_time, lora_request, tokenization_kwargs, "
        "trace_headers, priority, data_parallel_rank, session_id, prompt_text, reasoning_ended, "
        "reasoning_parser_kwargs, kv_hints",
        "compiles off the event loop",
    )
    ABORT = PatchPoint(
        "vllm.v1.engine.async_llm:AsyncLLM.abort",
        "self, request_id, internal",
        "vLLM does not know a request yet that waits for its compile",
    )
    PROCESS_INPUTS = PatchPoint(
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
        "self, request_id, prompt, params, supported_tasks, arrival_time, lora_request, "
        "tokenization_kwargs, trace_headers, priority, data_parallel_rank, resumable, session_id, "
        "kv_hints",
        "checks the token budget, logs what is refused or relaxed, and adds what was compiled",
    )
    APP = PatchPoint(
        f"{_ENTRYPOINTS}.launchers.app:init_exception_handler",
        "app",
        "a middleware adds `Retry-After` to our status 503",
    )
    HANDLER = PatchPoint(
        f"{_ENTRYPOINTS}.generate.base.serving:"
        "GenerateBaseServing._with_kv_transfer_rejection_cleanup",
        "self, awaitable, request, raw_request",
        _ANSWERS_EARLY,
    )
    TOKENS_HANDLER = PatchPoint(
        f"{_ENTRYPOINTS}.scale_out.token_in_token_out.serving:ServingTokens._serve_tokens",
        "self, request, raw_request, mm_reservations",
        _ANSWERS_EARLY,
    )
    BATCH_HANDLER = PatchPoint(
        f"{_OPENAI}.chat_completion.batch_serving:"
        "OpenAIServingChatBatch.create_batch_chat_completion",
        "self, request, raw_request",
        _ANSWERS_EARLY,
    )
    LOG_INPUTS = PatchPoint(
        f"{_ENTRYPOINTS}.serve.engine.serving:BaseServing._log_inputs",
        "self, request_id, inputs, params, lora_request",
        _NOTES_GENERATION,
    )
    GENERATE = PatchPoint(
        "vllm.v1.engine.async_llm:AsyncLLM.generate",
        "self, prompt, sampling_params, request_id, *, prompt_text, lora_request, "
        "tokenization_kwargs, trace_headers, priority, data_parallel_rank, session_id, kv_hints, "
        "reasoning_ended, reasoning_parser_kwargs",
        "tells us whether a generation starts in reasoning",
    )
    RESPONSE_GENERATION = PatchPoint(
        f"{_OPENAI}.responses.serving:OpenAIServingResponses._generate_with_builtin_tools",
        "self, request_id, engine_input, sampling_params, context, tok_params, lora_request, "
        "priority, trace_headers, session_id, data_parallel_rank, reasoning_parser_kwargs, "
        "reasoning_ended, max_tool_calls",
        _NOTES_GENERATION,
    )
    REQUEST_STATE = PatchPoint(
        f"{_OUTPUTS}:RequestState.from_new_request",
        "tokenizer, request, prompt, parent_req, request_index, queue, collect_stats, "
        "stream_interval",
        "a subclass cuts and aligns the text, and hides an end token that only ended reasoning",
    )
    QUEUE_TURN = PatchPoint(
        f"{_OUTPUTS}:OutputProcessor._update_streaming_request_state",
        "self, req_state, request, prompt",
        "each turn of streaming input has end tokens of its own",
    )
    RECEIVE_STATS = PatchPoint(
        f"{_OUTPUTS}:OutputProcessor.update_scheduler_stats",
        "self, scheduler_stats",
        "takes the core's metrics out of vLLM's statistics",
    )
    OFFLINE_BEAM_START = PatchPoint(
        f"{_BEAM_SEARCH}.offline:BeamSearchOfflineMixin._init_beam_search_structured_output",
        "self, structured_outputs, tokenizer",
        "offline beam search makes a backend of its own",
    )
    OFFLINE_BEAM_STEP = PatchPoint(
        f"{_BEAM_SEARCH}.offline:BeamSearchOfflineMixin._build_beam_sampling_params",
        "self, beams, base_params, backend, structured_output_key, bitmask",
        "a beam would die if the constraint allowed none of the model's top tokens",
    )
    ONLINE_BEAM_SEARCH = PatchPoint(
        f"{_BEAM_SEARCH}.online:BeamSearchOnlineMixin.beam_search",
        "self, prompt, request_id, params, lora_request, trace_headers, session_id, priority, "
        "data_parallel_rank",
        _DROPS_CONSTRAINT,
    )
    CHAT_BEAM_PARAMS = PatchPoint(
        f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest.to_beam_search_params",
        "self, max_tokens, default_sampling_params",
        _DROPS_CONSTRAINT,
    )
    COMPLETION_BEAM_PARAMS = PatchPoint(
        f"{_OPENAI}.completion.protocol:CompletionRequest.to_beam_search_params",
        "self, max_tokens, default_sampling_params",
        _DROPS_CONSTRAINT,
    )


class Marks:
    """In the front end, for the mark of a shortened output. The render server has the last two."""

    SIMPLE_CONTEXT = PatchPoint(
        f"{_CONTEXTS}:SimpleContext.append_output", "self, output", _NOTES_MARK
    )
    PARSABLE_CONTEXT = PatchPoint(
        f"{_CONTEXTS}:ParsableContext.append_output", "self, output", _NOTES_MARK
    )
    HARMONY_CONTEXT = PatchPoint(
        f"{_CONTEXTS}:HarmonyContext.append_output", "self, output", _NOTES_MARK
    )
    FULL_RESPONSE = PatchPoint(
        f"{_OPENAI}.responses.serving:OpenAIServingResponses.responses_full_generator",
        "self, request, sampling_params, result_generator, context, model_name, tokenizer, "
        "request_metadata, created_time",
        "the Responses API has no `stop_reason`",
    )
    STREAMED_RESPONSE = PatchPoint(
        f"{_OPENAI}.responses.serving:OpenAIServingResponses.responses_stream_generator",
        "self, request, sampling_params, result_generator, context, model_name, tokenizer, "
        "request_metadata, created_time",
        "a shortened item would be sent as `completed`",
    )
    ANTHROPIC = PatchPoint(
        f"{_ENTRYPOINTS}.anthropic.serving:_to_anthropic_stop_reason",
        "finish_reason, stop_reason, tool_used, tool_complete",
        _HIDES_MARK,
    )
    COHERE = PatchPoint(
        f"{_ENTRYPOINTS}.cohere.serving:_map_finish_reason", "reason, stop_reason", _HIDES_MARK
    )
    DERENDER_TOKENS = PatchPoint(
        f"{_DERENDERER}._drop_stop_token",
        "self, token_ids, finish_reason, stop_reason, request",
        _MISREADS_MARK,
    )
    DERENDER_TEXT = PatchPoint(
        f"{_DERENDERER}._decode_output",
        "self, tokenizer, token_ids, finish_reason, stop_reason, request, seed_state, "
        "skip_special_tokens, spaces_between_special_tokens",
        _MISREADS_MARK,
    )


class ToolCalls:
    """In the front end and the render server. Those of the `beam` parser wait until it is used."""

    GET_PARSER = PatchPoint(
        "vllm.parser.parser_manager:ParserManager.get_parser",
        "tool_parser_name, reasoning_parser_name, enable_auto_tools, model_name, is_harmony, "
        "tool_strict_level, tokenizer",
        "a subclass marks tools, spells out their types, and adds a tag where vLLM has none",
    )
    DEFINITIONS = PatchPoint(
        "vllm.tool_parsers.utils:_get_tool_schema_defs",
        "tools",
        "vLLM merges all tools' `$defs`",
    )
    KIMI_ARGUMENTS = PatchPoint(
        "vllm.tool_parsers.structural_tag_registry:_k3_arguments_block",
        "parameters",
        "the tag would lose a part of the schema",
    )
    BEAM_ARGUMENTS = PatchPoint(
        f"{_TEMPLATE_GRAMMAR}:_arguments_format",
        "field, parameters, *, strict, sorted_arguments",
        "the tag would lose the tool's mark",
    )
    DOTS_VALUE = PatchPoint(
        "vllm.tool_parsers.dots_tool_parser:DotsToolParser._convert_param_value",
        "value, param_type",
        _MISREADS_NULL,
    )
    HY_V3_VALUE = PatchPoint(
        f"{_HY_V3}._parse_value", "value, function_name, arg_key, tools", _MISREADS_NULL
    )
    HY_V3_STREAMING = PatchPoint(
        f"{_HY_V3}._is_only_string_type", "function_name, arg_key, tools", _MISREADS_NULL
    )
    PARSER_PROBE = PatchPoint(
        "vllm.parser.abstract_parser:_xgrammar_supports", "structured_outputs", _RUNS_XGRAMMAR
    )
    TAG_PROBE = PatchPoint(
        f"{_ENTRYPOINTS}.generate.base.protocol:validate_structural_tag_payload",
        "payload, *, parameter",
        _RUNS_XGRAMMAR,
    )
    BEAM_PROBE = PatchPoint(
        "vllm.parser.beam:_xgrammar_supports", "structured_outputs", _RUNS_XGRAMMAR
    )
    BEAM_SCHEMA_PROBE = PatchPoint(f"{_TEMPLATE_GRAMMAR}:_json_compiles", "schema", _RUNS_XGRAMMAR)
    BEAM_REGEX_PROBE = PatchPoint(f"{_TEMPLATE_GRAMMAR}:_regex_compiles", "pattern", _RUNS_XGRAMMAR)


class Core:
    """In the engine core, beside the scheduler."""

    CHECK_STOP = PatchPoint(
        f"{_SCHEDULER}:check_stop",
        "request, max_model_len",
        "a stop token or string may end a request only where its constraint allows",
    )
    NEXT_TURN = PatchPoint(
        f"{_SCHEDULER}:Scheduler._update_request_as_session",
        "self, session, update",
        _KEEPS_FIRST_TURN,
    )
    UNBLOCK = PatchPoint(
        f"{_SCHEDULER}:Scheduler._handle_blocked_waiting_request",
        "self, request",
        _KEEPS_FIRST_TURN,
    )
    FINISH = PatchPoint(
        f"{_SCHEDULER}:Scheduler.finish_requests",
        "self, request_ids, finished_status",
        "an aborted request's compile would go on",
    )
    SEND_STATS = PatchPoint(
        f"{_SCHEDULER}:Scheduler.make_stats",
        "self, spec_decoding_stats, kv_connector_stats, cudagraph_stats, perf_stats, "
        "ec_connector_stats",
        "puts our metrics into vLLM's statistics",
    )
    ASK_WORKERS = PatchPoint(
        "vllm.v1.engine.core:EngineCore._set_kv_connector_handshake_metadata",
        "self",
        "asks the workers whether they can take ids and the map, which the manager cannot do",
    )
    FAULT = PatchPoint(
        "vllm.v1.fault_tolerance.engine_core_sentinel:EngineCoreSentinel.on_fault",
        "self, exc",
        "under fault tolerance a step is dropped, and its new masks with it",
    )


class Worker:
    """In each worker that has vLLM's GPU model runner, if it is sent ids or the map of drafts."""

    LOAD_MODEL = PatchPoint(
        f"{_RUNNER}.load_model",
        "self, load_dummy_weights, *args, model, **kwargs",
        "makes the table of masks and the map of drafts on the device, and checks their kernels",
    )
    SAMPLE = PatchPoint(
        f"{_RUNNER}.sample",
        "self, hidden_states, input_batch, grammar_output",
        "installs a step's new masks on every sampling rank, and walks its tokens on the map",
    )
    DRAFT_LOGITS = PatchPoint(
        f"{_SPECULATION}.speculator:DraftModelSpeculator.compute_draft_logits",
        "self, hidden_states, spec_step_idx",
        _GUIDES,
    )
    MODULE_DRAFT_LOGITS = PatchPoint(
        f"{_SPECULATION}.multi_module_mtp.speculator:MultiModuleMTPSpeculator.compute_draft_logits",
        "self, hidden_states, spec_step_idx",
        _GUIDES,
    )


GROUPS = (Startup, FrontEnd, Marks, ToolCalls, Core, Worker)
