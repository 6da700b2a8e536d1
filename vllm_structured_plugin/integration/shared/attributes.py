"""The attributes of vLLM's classes that the plugin uses, by class.

`requirements` looks for them at start-up. mypy fails on a use that is not listed here.
"""

USED = {
    "vllm.config.model:ModelConfig": (
        "get_vocab_size head_dtype is_diffusion max_model_len skip_tokenizer_init"
    ),
    "vllm.config.parallel:ParallelConfig": (
        "data_parallel_index data_parallel_rank_local data_parallel_size data_parallel_size_local "
        "local_engines_only world_size"
    ),
    "vllm.config.scheduler:SchedulerConfig": "max_num_seqs",
    "vllm.config.speculative:SpeculativeConfig": (
        "custom_method method model prompt_lookup_max prompt_lookup_min speculator_config "
        "use_local_argmax_reduction"
    ),
    "vllm.config.structured_outputs:StructuredOutputsConfig": (
        "backend disable_additional_properties disable_any_whitespace enable_in_reasoning "
        "reasoning_parser"
    ),
    "vllm.config.vllm:VllmConfig": (
        "additional_config max_concurrent_batches model_config num_speculative_tokens "
        "parallel_config scheduler_config speculative_config structured_outputs_config"
    ),
    "vllm.engine.protocol:EngineClient": "generate input_processor vllm_config",
    "vllm.engine.protocol:StreamingInput": "sampling_params",
    "vllm.entrypoints.common.offline:OfflineInferenceMixin": "llm_engine",
    "vllm.entrypoints.generate.base.protocol:FunctionDefinition": (
        "model_copy name parameters strict"
    ),
    "vllm.entrypoints.generate.base.protocol:JsonSchemaResponseFormat": (
        "json_schema model_copy strict"
    ),
    "vllm.entrypoints.generate.base.protocol:ResponseFormat": "json_schema model_copy",
    "vllm.entrypoints.generate.base.serving:GenerateBaseServing": (
        "_extract_prompt_len create_error_response input_processor"
    ),
    "vllm.entrypoints.generate.beam_search.online:BeamSearchOnlineMixin": "engine_client",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionNamedFunction": "name",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionNamedToolChoiceParam": (
        "function"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": (
        "extract_structured_outputs model_copy parallel_tool_calls response_format stream "
        "structured_outputs tool_choice tools vllm_xargs"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionToolsParam": (
        "function model_copy type"
    ),
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "stream vllm_xargs",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": (
        "_parser_structured_outputs background extract_structured_outputs model_copy "
        "parallel_tool_calls request_id stream structured_outputs text tool_choice tools "
        "vllm_xargs"
    ),
    "vllm.entrypoints.openai.responses.protocol:ResponsesResponse": (
        "incomplete_details output status"
    ),
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": (
        "background_tasks event_store msg_store response_store"
    ),
    "vllm.entrypoints.scale_out.token_in_token_out.protocol:GenerateRequest": "stream",
    "vllm.entrypoints.serve.engine.serving:BaseServing": "create_error_response",
    "vllm.logprobs:FlatLogprobs": "append",
    "vllm.outputs:CompletionOutput": "logprobs stop_reason text token_ids",
    "vllm.outputs:RequestOutput": "outputs",
    "vllm.parser.abstract_parser:Parser": (
        "model_tokenizer parse parse_delta tool_parser tool_parser_cls tool_strict_level"
    ),
    "vllm.parser.engine.parser_engine:ReasoningEnd": "implicit offset",
    "vllm.reasoning.abs_reasoning_parsers:ReasoningParser": (
        "find_reasoning_end implicit_reasoning_end_token_ids is_reasoning_end "
        "is_reasoning_end_streaming reasoning_end_str reasoning_start_str"
    ),
    "vllm.reasoning.abs_reasoning_parsers:ReasoningParserManager": (
        "get_reasoning_parser import_reasoning_parser"
    ),
    "vllm.sampling_params:BeamSearchParams": "structured_outputs",
    "vllm.sampling_params:RepetitionDetectionParams": (
        "max_pattern_size min_count min_pattern_size"
    ),
    "vllm.sampling_params:RequestOutputKind": "DELTA",
    "vllm.sampling_params:SamplingParams": (
        "_all_stop_token_ids _validate_structured_outputs all_stop_token_ids allowed_token_ids "
        "bad_words_token_ids clone extra_args ignore_eos logit_bias max_tokens min_tokens n "
        "output_kind repetition_detection skip_clone skip_special_tokens "
        "spaces_between_special_tokens stop stop_token_ids stop_token_ids_set structured_outputs"
    ),
    "vllm.sampling_params:StructuredOutputsParams": (
        "_backend choice disable_additional_properties disable_any_whitespace grammar json "
        "json_object regex structural_tag whitespace_pattern"
    ),
    "vllm.tokenizers.mistral:MistralTokenizer": "all_special_ids is_tekken tokenizer vocab",
    "vllm.tokenizers.protocol:TokenizerLike": (
        "all_special_ids decode encode eos_token_id get_vocab"
    ),
    "vllm.tool_parsers.abstract_tool_parser:ToolParser": (
        "default_tool_strict_level structural_tag_model supports_required_and_named"
    ),
    "vllm.tool_parsers.hy_v3_tool_parser:HYV3ToolParser": "suffix",
    "vllm.tool_parsers.hy_v4_tool_parser:HYV4ToolExtractor": "token_suffix",
    "vllm.tool_parsers.hy_v4_tool_parser:HYV4ToolParser": "_extractor",
    "vllm.tool_parsers.k2_horizon_tool_parser:K2HorizonToolParser": "_request_tool_format",
    "vllm.tool_parsers.tool_strict_level:ToolStrictLevel": "AUTO FUNCTION PARAMETER",
    "vllm.v1.core.sched.output:GrammarOutput": "grammar_bitmask structured_output_request_ids",
    "vllm.v1.core.sched.scheduler:Scheduler": "parallel_config structured_output_manager",
    "vllm.v1.engine.core:EngineCore": "collective_rpc structured_output_manager vllm_config",
    "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer": (
        "get_next_output_text include_stop_str_in_output num_output_tokens output_text stop update"
    ),
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer": "output_token_ids token_ids",
    "vllm.v1.engine.input_processor:InputProcessor": (
        "generation_config_fields get_tokenizer model_config structured_outputs_config tokenizer "
        "vllm_config"
    ),
    "vllm.v1.engine.llm_engine:LLMEngine": "input_processor vllm_config",
    "vllm.v1.engine.logprobs:LogprobsProcessor": "logprobs",
    "vllm.v1.engine.output_processor:RequestOutputCollector": "put",
    "vllm.v1.engine.output_processor:RequestState": (
        "detokenizer from_new_request logprobs_processor output_kind queue routed_experts_chunks "
        "sampling_mask_chunks"
    ),
    "vllm.v1.engine:EngineCoreRequest": "prompt_embeds prompt_token_ids resumable sampling_params",
    "vllm.v1.engine:FinishReason": "ERROR STOP",
    "vllm.v1.fault_tolerance.engine_core_sentinel:EngineCoreSentinel": "engine",
    "vllm.v1.metrics.stats:SchedulerStats": "ec_connector_stats",
    "vllm.v1.request:Request": (
        "all_token_ids is_finished max_tokens num_output_tokens num_prompt_tokens num_tokens "
        "output_token_ids prompt_token_ids request_id resumable sampling_params status "
        "stop_reason structured_output_request use_structured_output"
    ),
    "vllm.v1.request:RequestStatus": (
        "FINISHED_LENGTH_CAPPED FINISHED_REPETITION FINISHED_STOPPED "
        "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"
    ),
    "vllm.v1.structured_output.backend_types:StructuredOutputBackend": "tokenizer vllm_config",
    "vllm.v1.structured_output.backend_types:StructuredOutputOptions": (
        "CHOICE GRAMMAR JSON JSON_OBJECT REGEX STRUCTURAL_TAG"
    ),
    "vllm.v1.structured_output.request:StructuredOutputRequest": (
        "_grammar from_sampling_params grammar reasoner reasoning_ended"
    ),
    "vllm.v1.structured_output:ConstraintBounds": "constraint_start grammar_start",
    "vllm.v1.structured_output:StructuredOutputManager": (
        "_get_constraint_bounds _get_reasoner _masked_reasoning_ends "
        "_use_async_grammar_compilation backends enable_in_reasoning executor reasoner_cls "
        "tokenizer vllm_config"
    ),
    "vllm.v1.worker.gpu.input_batch:InputBatch": "cu_num_logits req_ids",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
        "device dtype max_num_reqs sample speculator structured_outputs_worker vllm_config "
        "vocab_size"
    ),
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": "sampled_token_ids",
    "vllm.v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator": (
        "compute_draft_logits current_draft_step sample_draft"
    ),
    "vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator:MultiModuleMTPSpeculator": (
        "compute_draft_logits current_draft_step sample_draft"
    ),
    "vllm.v1.worker.gpu.spec_decode.ngram.config:NgramSpeculatorConfig": "configure",
    "vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator": "propose scratch",
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator": "draft_tokens idx_mapping",
    "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker": (
        "apply_grammar_bitmask grammar_bitmask mask_stride"
    ),
    "vllm.v1.worker.worker_base:WorkerBase": "model_runner",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "vllm_config",
}
