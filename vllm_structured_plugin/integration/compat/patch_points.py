"""Lists every function of vLLM that is patched. `features.py` says which feature has each."""

from __future__ import annotations

from typing import NamedTuple


class PatchPoint(NamedTuple):
    target: str  # "module:attribute"
    reads: str  # the parameters that our wrapper is given; no others are checked
    why: str

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


_ENTRYPOINTS = "vllm.entrypoints"
_BEAM_SEARCH = f"{_ENTRYPOINTS}.generate.beam_search"
_OFFLINE_BEAMS = f"{_BEAM_SEARCH}.offline:BeamSearchOfflineMixin"
_OPENAI = f"{_ENTRYPOINTS}.openai"
_RESPONSES = f"{_OPENAI}.responses.serving:OpenAIServingResponses"
_ASYNC_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
_DERENDERER = "vllm.renderers.online_derenderer:OnlineDerenderer"
_OUTPUTS = "vllm.v1.engine.output_processor"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_TEMPLATE_GRAMMAR = "vllm.parser.response_template_grammar"
_HY_V3 = "vllm.tool_parsers.hy_v3_tool_parser:HYV3ToolParser"

_RUNS_XGRAMMAR = "it would run a client's constraint on xgrammar, unguarded and on the event loop"
_ANSWERS_EARLY = "a stream's status 200 is sent before the request is validated"
_NOTES_GENERATION = "tells us which generations a handler has set up"
_DROPS_CONSTRAINT = "the server drops a beam search's constraint"
_MISREADS_NULL = "the parser would read `null` or a union as another type than the mask did"
_KEEPS_FIRST_TURN = "streaming input would keep its first turn's grammar and stop reason"

# These five come with the package, under any backend. They act once ours is selected.
BACKEND_NAME = PatchPoint(
    "vllm.config.structured_outputs:StructuredOutputsConfig._validate_structured_output_config",
    "self",
    "the backend's name is a `Literal`, which is widened too",
)
CONFIG = PatchPoint(
    "vllm.config.vllm:VllmConfig.__post_init__",
    "self",
    "notices the selection, reads the options, and reports every incompatibility",
)
INPUT_PROCESSOR = PatchPoint(
    "vllm.v1.engine.input_processor:InputProcessor.__init__",
    "self vllm_config",
    "notices a front end that has an engine",
)
MANAGER = PatchPoint(
    "vllm.v1.structured_output:StructuredOutputManager.__init__",
    "vllm_config",
    "the class gets a `__new__`, which makes our manager instead",
)
WORKER = PatchPoint(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", "self", "notices a worker"
)

VALIDATION = PatchPoint(
    "vllm.sampling_params:SamplingParams._validate_structured_outputs",
    "self model_config structured_outputs_config tokenizer",
    "vLLM takes a backend's name that it does not know for `auto`",
)
PROCESS_INPUTS = PatchPoint(
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    "self request_id params resumable",
    "checks the token budget, logs what is refused or relaxed, and adds what was compiled",
)
REQUEST_STATE = PatchPoint(
    f"{_OUTPUTS}:RequestState.from_new_request",
    "tokenizer request",
    "a subclass cuts and aligns the text, and hides a stop token that only ended reasoning",
)
CHECK_STOP = PatchPoint(
    f"{_SCHEDULER}:check_stop",
    "request max_model_len",
    "a stop token or string may end a request only where its constraint allows",
)
ADD_REQUEST = PatchPoint(
    f"{_ASYNC_LLM}.add_request",
    "self request_id prompt params reasoning_ended reasoning_parser_kwargs",
    "compiles off the event loop",
)
CHECK_MODEL = PatchPoint(
    f"{_ENTRYPOINTS}.serve.engine.serving:BaseServing._check_model",
    "self request",
    "every route begins here, so it refuses what would go unenforced",
)

ASK_WORKERS = PatchPoint(
    "vllm.v1.engine.core:EngineCore._set_kv_connector_handshake_metadata",
    "self",
    "asks the workers what they can take, which the manager cannot do",
)
SCHEDULE = PatchPoint(
    f"{_SCHEDULER}:Scheduler.schedule",
    "self",
    "gives each request as many drafts as pay",
)
UPDATE = PatchPoint(
    f"{_SCHEDULER}:Scheduler.update_from_output",
    "self scheduler_output",
    "measures a step's time, and how many of its drafts were accepted",
)
FAULT = PatchPoint(
    "vllm.v1.fault_tolerance.engine_core_sentinel:EngineCoreSentinel.on_fault",
    "self",
    "a step is dropped, and its new masks with it",
)
LOAD_MODEL = PatchPoint(
    f"{_RUNNER}.load_model",
    "self runtime_allocation_context",
    "makes the table of masks and the draft automaton on the device, and checks their kernels",
)
SAMPLE = PatchPoint(
    f"{_RUNNER}.sample",
    "self input_batch grammar_output",
    "installs a step's new masks on every sampling rank, and walks the draft automaton",
)
GATHER_SAMPLES = PatchPoint(
    "vllm.v1.worker.gpu.model_runner:gather_sampler_output",
    "local_output",
    "if the ranks share the sampling, each replaces its own requests' logprobs first",
)
DRAFT_LOGITS = PatchPoint(
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.compute_draft_logits",
    "self",
    "keeps a draft model's logits within the grammar",
)

HANDLER = PatchPoint(
    f"{_ENTRYPOINTS}.generate.base.serving:GenerateBaseServing._with_kv_transfer_rejection_cleanup",
    "self awaitable request",
    _ANSWERS_EARLY,
)
TOKENS_HANDLER = PatchPoint(
    f"{_ENTRYPOINTS}.scale_out.token_in_token_out.serving:ServingTokens._serve_tokens",
    "self request",
    _ANSWERS_EARLY,
)
BATCH_HANDLER = PatchPoint(
    f"{_OPENAI}.chat_completion.batch_serving:OpenAIServingChatBatch.create_batch_chat_completion",
    "self request",
    "a batch is one request, and is logged once",
)
GENERATE = PatchPoint(
    f"{_ASYNC_LLM}.generate",
    "request_id prompt sampling_params reasoning_ended reasoning_parser_kwargs",
    _NOTES_GENERATION,
)
RESPONSE_GENERATION = PatchPoint(
    f"{_RESPONSES}._generate_with_builtin_tools",
    "request_id engine_input sampling_params reasoning_ended reasoning_parser_kwargs",
    _NOTES_GENERATION,
)
APP = PatchPoint(
    f"{_ENTRYPOINTS}.launchers.app:init_exception_handler",
    "app",
    "a middleware adds `Retry-After` to our status 503",
)
ABORT = PatchPoint(
    f"{_ASYNC_LLM}.abort",
    "self request_id internal",
    "vLLM does not know a request yet that waits for its compile",
)
FINISH = PatchPoint(
    f"{_SCHEDULER}:Scheduler.finish_requests", "self", "an aborted request's compile would go on"
)
SEND_STATS = PatchPoint(
    f"{_SCHEDULER}:Scheduler.make_stats", "self", "puts our metrics into vLLM's statistics"
)
RECEIVE_STATS = PatchPoint(
    f"{_OUTPUTS}:OutputProcessor.update_scheduler_stats",
    "scheduler_stats",
    "takes the core's metrics out of vLLM's statistics",
)
TAG_PROBE = PatchPoint(
    f"{_ENTRYPOINTS}.generate.base.protocol:validate_structural_tag_payload", "", _RUNS_XGRAMMAR
)

QUEUE_TURN = PatchPoint(
    f"{_OUTPUTS}:OutputProcessor._update_streaming_request_state",
    "req_state request",
    "each turn of streaming input has stop tokens of its own",
)
NEXT_TURN = PatchPoint(
    f"{_SCHEDULER}:Scheduler._update_request_as_session", "self session", _KEEPS_FIRST_TURN
)
UNBLOCK = PatchPoint(
    f"{_SCHEDULER}:Scheduler._handle_blocked_waiting_request", "self request", _KEEPS_FIRST_TURN
)

OFFLINE_BEAM_START = PatchPoint(
    f"{_OFFLINE_BEAMS}._init_beam_search_structured_output",
    "self structured_outputs tokenizer",
    "offline beam search makes a backend of its own",
)
OFFLINE_BEAM_STEP = PatchPoint(
    f"{_OFFLINE_BEAMS}._build_beam_sampling_params",
    "backend",
    "a beam would die if the constraint allowed none of the model's top tokens",
)
OFFLINE_BEAM_SEARCH = PatchPoint(
    "vllm.entrypoints.llm:LLM.beam_search",
    "self params",
    "gives the reason, where vLLM would only call the backend unsupported",
)
ONLINE_BEAM_SEARCH = PatchPoint(
    f"{_BEAM_SEARCH}.online:BeamSearchOnlineMixin.beam_search",
    "self prompt request_id params",
    _DROPS_CONSTRAINT,
)
CHAT_BEAM_PARAMS = PatchPoint(
    f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest.to_beam_search_params",
    "self",
    _DROPS_CONSTRAINT,
)
COMPLETION_BEAM_PARAMS = PatchPoint(
    f"{_OPENAI}.completion.protocol:CompletionRequest.to_beam_search_params",
    "self",
    _DROPS_CONSTRAINT,
)

FULL_RESPONSE = PatchPoint(
    f"{_RESPONSES}.responses_full_generator", "context", "the Responses API has no `stop_reason`"
)
STREAMED_RESPONSE = PatchPoint(
    f"{_RESPONSES}.responses_stream_generator",
    "context",
    "a shortened item would be sent as `completed`",
)
ANTHROPIC = PatchPoint(
    f"{_ENTRYPOINTS}.anthropic.serving:_to_anthropic_stop_reason",
    "stop_reason tool_complete",
    "a shortened tool call would be reported as a whole one",
)
DERENDER_TOKENS = PatchPoint(
    f"{_DERENDERER}._drop_stop_token",
    "token_ids finish_reason stop_reason",
    "a mark would be taken for a stop string, and a stream would keep its repeats",
)
DERENDER_TEXT = PatchPoint(
    f"{_DERENDERER}._decode_output",
    "token_ids finish_reason stop_reason request",
    "the text would keep its repeats, and be cut at a stop string within a value",
)

GET_PARSER = PatchPoint(
    "vllm.parser.parser_manager:ParserManager.get_parser",
    "tool_parser_name",
    "a subclass marks tools, spells out their types, and adds a tag where vLLM has none",
)
DEFINITIONS = PatchPoint(
    "vllm.tool_parsers.utils:_get_tool_schema_defs", "", "vLLM merges all tools' `$defs`"
)
PARSER_PROBE = PatchPoint("vllm.parser.abstract_parser:_xgrammar_supports", "", _RUNS_XGRAMMAR)
KIMI_ARGUMENTS = PatchPoint(
    "vllm.tool_parsers.structural_tag_registry:_k3_arguments_block",
    "parameters",
    "the tag would lose a part of the schema",
)
DOTS_VALUE = PatchPoint(
    "vllm.tool_parsers.dots_tool_parser:DotsToolParser._convert_param_value",
    "value param_type",
    _MISREADS_NULL,
)
HY_V3_VALUE = PatchPoint(
    f"{_HY_V3}._parse_value", "value function_name arg_key tools", _MISREADS_NULL
)
BEAM_ARGUMENTS = PatchPoint(
    f"{_TEMPLATE_GRAMMAR}:_arguments_format",
    "parameters strict",
    "the tag would lose the tool's mark",
)
BEAM_PROBE = PatchPoint("vllm.parser.beam:_xgrammar_supports", "", _RUNS_XGRAMMAR)
BEAM_SCHEMA_PROBE = PatchPoint(f"{_TEMPLATE_GRAMMAR}:_json_compiles", "", _RUNS_XGRAMMAR)
BEAM_REGEX_PROBE = PatchPoint(f"{_TEMPLATE_GRAMMAR}:_regex_compiles", "", _RUNS_XGRAMMAR)
