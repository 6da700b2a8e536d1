"""Lists the attributes of vLLM's classes that each feature uses, by class.

mypy fails on a use that is not listed, unless it is by `getattr`. A feature need not list those of
the backend, nor those of a feature that it builds on.
"""

BACKEND = {
    "vllm.config.model:ModelConfig": (
        "get_vocab_size hf_config is_diffusion masked_token_ids max_model_len runner_type "
        "skip_tokenizer_init"
    ),
    "vllm.config.scheduler:SchedulerConfig": "max_num_seqs",
    "vllm.config.structured_outputs:StructuredOutputsConfig": "backend reasoning_parser",
    "vllm.config.vllm:VllmConfig": (
        "additional_config cache_config model_config num_speculative_tokens parallel_config "
        "scheduler_config speculative_config structured_outputs_config"
    ),
    "vllm.logprobs:FlatLogprobs": "append",
    "vllm.outputs:CompletionOutput": "logprobs stop_reason text token_ids",
    "vllm.sampling_params:RepetitionDetectionParams": "max_pattern_size min_count min_pattern_size",
    "vllm.sampling_params:RequestOutputKind": "DELTA FINAL_ONLY",
    "vllm.sampling_params:SamplingParams": (
        "_all_stop_token_ids all_stop_token_ids allowed_token_ids bad_words_token_ids detokenize "
        "extra_args ignore_eos logit_bias max_tokens min_tokens output_kind repetition_detection "
        "skip_special_tokens spaces_between_special_tokens stop stop_token_ids stop_token_ids_set "
        "structured_outputs thinking_token_budget"
    ),
    "vllm.sampling_params:StructuredOutputsParams": (
        "_backend choice grammar json json_object regex structural_tag"
    ),
    "vllm.tokenizers.protocol:TokenizerLike": (
        "all_special_ids decode encode eos_token_id get_vocab"
    ),
    "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer": (
        "include_stop_str_in_output output_text stop"
    ),
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer": "output_token_ids token_ids",
    "vllm.v1.engine.input_processor:InputProcessor": (
        "model_config structured_outputs_config tokenizer vllm_config"
    ),
    "vllm.v1.engine.logprobs:LogprobsProcessor": "logprobs",
    "vllm.v1.engine.output_processor:RequestOutputCollector": "output put",
    "vllm.v1.engine.output_processor:RequestState": (
        "detokenizer logprobs_processor output_kind queue routed_experts_chunks "
        "sampling_mask_chunks"
    ),
    "vllm.v1.engine:EngineCoreRequest": "prompt_embeds prompt_token_ids resumable sampling_params",
    "vllm.v1.engine:FinishReason": "ERROR LENGTH STOP",
    "vllm.v1.request:Request": (
        "cache_salt is_finished max_tokens num_output_tokens num_prompt_tokens num_tokens "
        "output_token_ids request_id resumable sampling_params status stop_reason "
        "structured_output_request"
    ),
    "vllm.v1.request:RequestStatus": "FINISHED_LENGTH_CAPPED FINISHED_REPETITION FINISHED_STOPPED",
    "vllm.v1.structured_output.backend_types:StructuredOutputBackend": "tokenizer vllm_config",
    "vllm.v1.structured_output.backend_types:StructuredOutputOptions": (
        "CHOICE GRAMMAR JSON JSON_OBJECT REGEX STRUCTURAL_TAG"
    ),
    "vllm.v1.structured_output.request:StructuredOutputRequest": "_grammar grammar",
    "vllm.v1.structured_output:StructuredOutputManager": (
        "_use_async_grammar_compilation backends executor tokenizer vllm_config"
    ),
}

SERVER = {
    "vllm.engine.protocol:EngineClient": "input_processor",
    "vllm.entrypoints.serve.engine.serving:BaseServing": "create_error_response",
    "vllm.sampling_params:SamplingParams": "clone skip_clone",
}

REASONING = {
    "vllm.config.reasoning:ReasoningConfig": "reasoning_end_str reasoning_start_str",
    "vllm.config.structured_outputs:StructuredOutputsConfig": "enable_in_reasoning",
    "vllm.config.vllm:VllmConfig": "reasoning_config",
    "vllm.parser.engine.parser_engine:ReasoningEnd": "implicit offset",
    "vllm.reasoning.abs_reasoning_parsers:ReasoningParser": (
        "find_reasoning_end implicit_reasoning_end_token_ids is_reasoning_end "
        "is_reasoning_end_streaming reasoning_end_str reasoning_start_str"
    ),
    "vllm.reasoning.abs_reasoning_parsers:ReasoningParserManager": "get_reasoning_parser",
    "vllm.v1.engine.input_processor:InputProcessor": "get_tokenizer",
    "vllm.v1.request:Request": "_all_token_ids all_token_ids prompt_token_ids",
    "vllm.v1.structured_output.request:StructuredOutputRequest": "reasoner reasoning_ended",
    "vllm.v1.structured_output:StructuredOutputManager": "enable_in_reasoning reasoner_cls",
    "vllm.v1.token_buffer:TokenIdsView": "pop",
}

MISTRAL_TOKENIZER = {
    "vllm.tokenizers.mistral:MistralTokenizer": "all_special_ids is_tekken tokenizer vocab",
}

WORKER_REPORTS = {
    "vllm.v1.engine.core:EngineCore": "collective_rpc structured_output_manager vllm_config",
    "vllm.v1.worker.worker_base:WorkerBase": "model_runner",
}

FAULT_TOLERANCE = {
    "vllm.v1.fault_tolerance.engine_core_sentinel:EngineCoreSentinel": "engine",
}

MODEL_RUNNER = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "vllm_config",
    "vllm.config.model:ModelConfig": "head_dtype",
    "vllm.config.parallel:ParallelConfig": "world_size",
    "vllm.v1.core.sched.output:GrammarOutput": "grammar_bitmask structured_output_request_ids",
    "vllm.v1.worker.gpu.input_batch:InputBatch": "req_ids",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
        "device dtype max_num_reqs structured_outputs_worker vllm_config vocab_size"
    ),
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": "sampled_token_ids",
    "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker": "mask_stride",
}

MASKS_BY_ID = {
    "vllm.v1.worker.gpu.input_batch:InputBatch": "cu_num_logits",
}

LOGPROBS_BEFORE_MASK = {
    "vllm.config.model:ModelConfig": "logprobs_mode",
    "vllm.sampling_params:SamplingParams": "num_logprobs",
    "vllm.v1.outputs:LogprobsTensors": "logprob_token_ids logprobs selected_token_ranks",
    "vllm.v1.worker.gpu.input_batch:InputBatch": (
        "cu_num_logits cu_num_logits_np expanded_idx_mapping idx_mapping_np"
    ),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "rejection_sampler sampler",
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": "logprobs_tensors",
    "vllm.v1.worker.gpu.sample.sampler:Sampler": "logprob_token_ids_state logprobs_mode",
}

DRAFT_METHOD = {
    "vllm.config.speculative:SpeculativeConfig": (
        "custom_method model prompt_lookup_max prompt_lookup_min"
    ),
}

GRAMMAR_DRAFTS = {
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "speculator",
    "vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator": "scratch",
}

DRAFT_COUNTS = {
    "vllm.config.speculative:SpeculativeConfig": "num_speculative_tokens_per_batch_size",
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "num_scheduled_tokens num_spec_tokens_to_schedule scheduled_spec_decode_tokens "
        "total_num_scheduled_tokens"
    ),
    "vllm.v1.core.sched.scheduler:Scheduler": "dynamic_sd_lookup num_spec_tokens running",
    "vllm.v1.engine.core:EngineCore": "scheduler",
    "vllm.v1.request:Request": "spec_token_ids",
}

GUIDED_DRAFTS = {
    "vllm.config.speculative:SpeculativeConfig": (
        "method speculator_config use_local_argmax_reduction"
    ),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "speculator",
    "vllm.v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator": (
        "compute_draft_logits current_draft_step sample_draft"
    ),
    "vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator:MultiModuleMTPSpeculator": (
        "compute_draft_logits current_draft_step sample_draft"
    ),
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator": "draft_tokens idx_mapping",
}

EARLY_REFUSALS = {
    "vllm.sampling_params:BeamSearchParams": "structured_outputs",
    "vllm.entrypoints.generate.base.serving:GenerateBaseServing": (
        "_extract_prompt_len create_error_response input_processor"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "stream",
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "stream",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": "background request_id stream",
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": (
        "background_tasks event_store msg_store response_store"
    ),
    "vllm.entrypoints.scale_out.token_in_token_out.protocol:GenerateRequest": (
        "output_mode sampling_params stream"
    ),
    "vllm.entrypoints.serve.engine.serving:BaseServing": "create_error_response",
}

FRONT_END_ABORTS = {
    "vllm.sampling_params:SamplingParams": "n output_kind",
}

ENGINE_ABORTS = {
    "vllm.v1.core.sched.scheduler:Scheduler": "structured_output_manager",
}

ENGINE_METRICS = {
    "vllm.config.parallel:ParallelConfig": (
        "data_parallel_index data_parallel_rank_local data_parallel_size data_parallel_size_local "
        "local_engines_only"
    ),
    "vllm.v1.metrics.stats:SchedulerStats": "ec_connector_stats",
    "vllm.v1.core.sched.scheduler:Scheduler": "parallel_config structured_output_manager",
}

SAMPLING_MASKS = {
    "vllm.outputs:CompletionOutput": "sampling_mask",
    "vllm.outputs:SamplingMask": "token_ids",
}

STREAMING_INPUT = {
    "vllm.engine.protocol:StreamingInput": "sampling_params",
    "vllm.v1.core.sched.scheduler:Scheduler": "structured_output_manager",
    "vllm.v1.request:Request": "use_structured_output",
    "vllm.v1.request:RequestStatus": "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR",
    "vllm.v1.structured_output.request:StructuredOutputRequest": "from_sampling_params",
}

OFFLINE_BEAM_SEARCH = {
    "vllm.entrypoints.common.offline:OfflineInferenceMixin": "llm_engine",
    "vllm.v1.engine.input_processor:InputProcessor": "generation_config_fields get_tokenizer",
    "vllm.v1.engine.llm_engine:LLMEngine": "input_processor vllm_config",
}

OFFLINE_BEAM_REFUSAL = {
    "vllm.sampling_params:BeamSearchParams": "structured_outputs",
    "vllm.entrypoints.common.offline:OfflineInferenceMixin": "llm_engine",
    "vllm.v1.engine.llm_engine:LLMEngine": "vllm_config",
}

ONLINE_BEAM_SEARCH = {
    "vllm.sampling_params:BeamSearchParams": "structured_outputs",
    "vllm.engine.protocol:EngineClient": "generate input_processor",
    "vllm.entrypoints.generate.beam_search.online:BeamSearchOnlineMixin": "engine_client",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "vllm_xargs",
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "vllm_xargs",
    "vllm.outputs:RequestOutput": "outputs",
    "vllm.sampling_params:SamplingParams": "clone",
    "vllm.v1.engine.input_processor:InputProcessor": "generation_config_fields get_tokenizer",
}

RESPONSES_MARKS = {
    "vllm.entrypoints.openai.responses.context:ConversationContext": "append_output",
    "vllm.entrypoints.openai.responses.protocol:ResponsesResponse": (
        "incomplete_details output status"
    ),
    "vllm.outputs:RequestOutput": "outputs",
}

DERENDER = {
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "min_tokens",
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "min_tokens",
}

TOOL_CALLS = {
    "vllm.entrypoints.generate.base.protocol:DeltaFunctionCall": "arguments name",
    "vllm.entrypoints.generate.base.protocol:DeltaMessage": "content reasoning tool_calls",
    "vllm.entrypoints.generate.base.protocol:DeltaToolCall": "function index",
    "vllm.entrypoints.generate.base.protocol:ExtractedToolCallInformation": "content tool_calls",
    "vllm.entrypoints.generate.base.protocol:FunctionCall": "arguments name",
    "vllm.entrypoints.generate.base.protocol:FunctionDefinition": "name parameters strict",
    "vllm.entrypoints.generate.base.protocol:JsonSchemaResponseFormat": "json_schema strict",
    "vllm.entrypoints.generate.base.protocol:ResponseFormat": "json_schema",
    "vllm.entrypoints.generate.base.protocol:ToolCall": "function id",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionNamedFunction": "name",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionNamedToolChoiceParam": (
        "function"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": (
        "_grammar_from_parser continue_final_message extract_structured_outputs ignore_eos "
        "parallel_tool_calls response_format structured_outputs tool_choice tools vllm_xargs"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionToolsParam": "function type",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": (
        "_grammar_from_parser _parser_structured_outputs extract_structured_outputs ignore_eos "
        "input parallel_tool_calls structured_outputs text tool_choice tools vllm_xargs"
    ),
    "vllm.parser.abstract_parser:Parser": (
        "always_adjust_request model_tokenizer reasoning_parser tool_parser tool_parser_cls "
        "tool_strict_level"
    ),
    "vllm.sampling_params:StructuredOutputsParams": "json_object whitespace_pattern",
    "vllm.tool_parsers.abstract_tool_parser:ToolParser": (
        "default_tool_strict_level structural_tag_model supports_required_and_named vocab"
    ),
    "vllm.tool_parsers.tool_strict_level:ToolStrictLevel": "AUTO FUNCTION PARAMETER",
}

HY_V3_PARSER = {
    "vllm.tool_parsers.hy_v3_tool_parser:HYV3ToolParser": "suffix",
}

MUSE_GLIMMER_PARSER = {
    "vllm.tool_parsers.muse_tool_parser:MuseToolParser": "_preserve_string_parameters",
}

HY_V4_PARSER = {
    "vllm.tool_parsers.hy_v4_tool_parser:HYV4ToolExtractor": "token_suffix",
    "vllm.tool_parsers.hy_v4_tool_parser:HYV4ToolParser": "_extractor",
}
