"""Lists the plugin's features and what each needs of vLLM. docs/patches.md is written from it.

A feature also needs whatever its modules import from vLLM, which `source.py` finds.
`startup/processes.py` decides which features are in use.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_structured_plugin.integration.compat import attributes, methods
from vllm_structured_plugin.integration.compat import patch_points as points
from vllm_structured_plugin.integration.compat.methods import Method
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint
from vllm_structured_plugin.integration.compat.source import INTEGRATION


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    cost: str  # what happens if it is lost
    # Our modules. The patches that each declares are applied in its folder's process.
    modules: tuple[str, ...]
    patches: tuple[PatchPoint, ...] = ()
    methods: tuple[Method, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    # Functions that we neither patch nor call, but whose workings we rely on. `doctor` reads these.
    assumes: tuple[str, ...] = ()
    builds_on: Feature | None = None
    is_required: bool = False  # whether start-up stops without it


def _ours(names: str) -> tuple[str, ...]:
    return tuple(f"{INTEGRATION}.{name}" for name in names.split())


def _refuses_tools(parser: str) -> str:
    return f"With the parser {parser}, requests with tools are refused."


def _refuses_options(route: str) -> str:
    return (
        f"On {route}, a request that sets `finish_within_budget` or `end_loops` is refused, "
        "and the server's defaults for them do not apply."
    )


_GPU = "vllm.v1.worker.gpu"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_STOPS = "Start-up stops."
_WHOLE_ROWS = "Masks go to the workers as whole rows, which is slower and gives the same answers."
_WHOLE_ROWS_NO_DRAFTS = f"{_WHOLE_ROWS} Drafts do not follow the grammar."
_NO_OWN_LOGPROBS = "`logprobs_before_mask` is refused."

BACKEND = Feature(
    "the backend",
    _STOPS,
    _ours(
        "frontend.validation frontend.inputs frontend.streams.request_state "
        "core.manager core.stop_check"
    ),
    patches=(
        points.BACKEND_NAME,
        points.CONFIG,
        points.INPUT_PROCESSOR,
        points.MANAGER,
        points.VALIDATION,
        points.PROCESS_INPUTS,
        points.REQUEST_STATE,
        points.CHECK_STOP,
    ),
    methods=methods.BACKEND,
    attributes=attributes.BACKEND,
    assumes=(
        "vllm.v1.structured_output:StructuredOutputManager.clear_backend",
        f"{_SCHEDULER}.get_grammar_bitmask",
        f"{_SCHEDULER}._update_request_with_output",
        f"{_SCHEDULER}.update_from_output",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        "vllm.v1.engine.parallel_sampling:ParentRequest.get_child_info",
        f"{_GPU}.sample.sampler:Sampler.apply_sampling_params",
    ),
    is_required=True,
)
SERVER = Feature(
    "the backend in a server",
    f"{_STOPS} The `LLM` class is not affected.",
    _ours("frontend.async_engine frontend.refusals"),
    patches=(points.ADD_REQUEST, points.CHECK_MODEL),
    attributes=attributes.SERVER,
    is_required=True,
)
REASONING = Feature(
    "the backend with a reasoning parser",
    "Start-up stops if there is a reasoning parser.",
    _ours("core.reasoning core.thinking_budget frontend.reasoning_room shared.markers"),
    methods=methods.REASONING,
    attributes=attributes.REASONING,
    assumes=(
        "vllm.v1.structured_output:StructuredOutputManager._get_constraint_bounds",
        f"{_GPU}.sample.thinking_budget:_thinking_budget_kernel",
    ),
    is_required=True,
)
MISTRAL_TOKENIZER = Feature(
    "the backend with Mistral's tokenizer",
    "Start-up stops if the model has that tokenizer.",
    _ours("shared.tokenizers"),
    attributes=attributes.MISTRAL_TOKENIZER,
    is_required=True,
)

WORKER_REPORTS = Feature(
    "reports from the workers",
    f"{_WHOLE_ROWS_NO_DRAFTS} {_NO_OWN_LOGPROBS}",
    _ours("core.handover shared.worker_reports"),
    patches=(points.ASK_WORKERS,),
    attributes=attributes.WORKER_REPORTS,
)
FAULT_TOLERANCE = Feature(
    "masks by id under fault tolerance",
    f"With fault tolerance on: {_WHOLE_ROWS_NO_DRAFTS}",
    _ours("core.faults"),
    patches=(points.FAULT,),
    attributes=attributes.FAULT_TOLERANCE,
    builds_on=WORKER_REPORTS,
)
MODEL_RUNNER = Feature(
    "hooks in the model runner",
    f"{_WHOLE_ROWS_NO_DRAFTS} {_NO_OWN_LOGPROBS}",
    _ours("worker.runner worker.sizes"),
    patches=(points.WORKER, points.LOAD_MODEL, points.SAMPLE),
    attributes=attributes.MODEL_RUNNER,
    assumes=(f"{_GPU}.model_runner:GPUModelRunner.sample_tokens",),
    builds_on=WORKER_REPORTS,
)
MASKS_BY_ID = Feature(
    "masks by id",
    _WHOLE_ROWS,
    _ours("worker.masks"),
    methods=methods.MASKS_BY_ID,
    attributes=attributes.MASKS_BY_ID,
    assumes=(f"{_GPU}.sample.batch_shard:_shard_grammar_output",),
    builds_on=MODEL_RUNNER,
)
LOGPROBS_BEFORE_MASK = Feature(
    "logprobs from before the mask",
    f"{_NO_OWN_LOGPROBS} If it is the server's default, start-up stops.",
    _ours("shared.logprobs worker.logprobs"),
    patches=(points.GATHER_SAMPLES,),
    methods=methods.LOGPROBS_BEFORE_MASK,
    attributes=attributes.LOGPROBS_BEFORE_MASK,
    assumes=(
        f"{_GPU}.sample.sampler:Sampler.__call__",
        f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler._get_logprobs_tensors",
    ),
    builds_on=MODEL_RUNNER,
)
DRAFT_METHOD = Feature(
    "the speculative method `grammar`",
    "vLLM refuses the method as unknown. `ngram` gives the same answers.",
    _ours("startup.draft_method"),
    methods=methods.DRAFT_METHOD,
    attributes=attributes.DRAFT_METHOD,
)
GRAMMAR_DRAFTS = Feature(
    "drafts from the grammar",
    "The method `grammar` drafts only by n-gram look-up, which gives the same answers.",
    _ours("worker.speculator worker.drafts"),
    methods=methods.GRAMMAR_DRAFTS,
    attributes=attributes.GRAMMAR_DRAFTS,
    builds_on=MODEL_RUNNER,
)
DRAFT_COUNTS = Feature(
    "drafts that follow the load",
    "The method `grammar` always verifies `num_speculative_tokens` drafts, which slows a busy "
    "server down. Set `num_speculative_tokens_per_batch_size`.",
    _ours("core.draft_counts shared.draft_schedule"),
    patches=(points.SCHEDULE, points.UPDATE),
    attributes=attributes.DRAFT_COUNTS,
    assumes=("vllm.v1.core.sched.async_scheduler:AsyncScheduler._update_after_schedule",),
    builds_on=WORKER_REPORTS,
)
GUIDED_DRAFTS = Feature(
    "guided drafts",
    "`guide_drafts` has no effect. The draft model runs unguided, which gives the same answers.",
    _ours("worker.guiding worker.drafts startup.guided_drafts"),
    patches=(points.DRAFT_LOGITS,),
    attributes=attributes.GUIDED_DRAFTS,
    builds_on=MASKS_BY_ID,
)

EARLY_REFUSALS = Feature(
    "refusals before a stream begins",
    "A stream that is refused gets status 200, and then an error event with the reason.",
    _ours("frontend.routes frontend.generations"),
    patches=(
        points.HANDLER,
        points.TOKENS_HANDLER,
        points.BATCH_HANDLER,
        points.GENERATE,
        points.RESPONSE_GENERATION,
    ),
    methods=methods.EARLY_REFUSALS,
    attributes=attributes.EARLY_REFUSALS,
)
RETRY_AFTER = Feature(
    "status 503 under overload",
    "When too many constraints are being compiled, a request waits and is not told to try again.",
    _ours("frontend.overload"),
    patches=(points.APP,),
)
FRONT_END_ABORTS = Feature(
    "aborts in the front end",
    "`AsyncLLM.abort` does not end a request that is waiting for its compile.",
    _ours("frontend.aborts"),
    patches=(points.ABORT,),
    attributes=attributes.FRONT_END_ABORTS,
)
ENGINE_ABORTS = Feature(
    "aborts in the engine",
    "A compile in the engine runs to its end, though its request is aborted.",
    _ours("core.aborts"),
    patches=(points.FINISH,),
    attributes=attributes.ENGINE_ABORTS,
)
ENGINE_METRICS = Feature(
    "the engine's metrics",
    "The plugin's metrics of each engine are missing.",
    _ours("core.metrics frontend.engine_metrics"),
    patches=(points.SEND_STATS, points.RECEIVE_STATS),
    attributes=attributes.ENGINE_METRICS,
)
TAG_VALIDATION = Feature(
    "validation of structural tags",
    "vLLM first tries each client's tag on xgrammar, as it does under its own backends.",
    _ours("frontend.tag_validation"),
    patches=(points.TAG_PROBE,),
)

SAMPLING_MASKS = Feature(
    "sampling masks in step with their tokens",
    "In a stream that holds tokens back, their sampling masks come in an earlier chunk.",
    _ours("frontend.streams.sampling_masks"),
    attributes=attributes.SAMPLING_MASKS,
)
STREAMING_INPUT = Feature(
    "streaming input",
    "A turn of streaming input that has a constraint is refused.",
    _ours("frontend.streams.turns core.turns"),
    patches=(points.QUEUE_TURN, points.NEXT_TURN, points.UNBLOCK),
    methods=methods.STREAMING_INPUT,
    attributes=attributes.STREAMING_INPUT,
)
OFFLINE_BEAM_SEARCH = Feature(
    "offline beam search",
    "`LLM.beam_search` refuses a constraint.",
    _ours("frontend.beam_search.offline frontend.beam_search.constraint"),
    patches=(points.OFFLINE_BEAM_START, points.OFFLINE_BEAM_STEP),
    methods=methods.OFFLINE_BEAM_SEARCH,
    attributes=attributes.OFFLINE_BEAM_SEARCH,
)
OFFLINE_BEAM_REFUSAL = Feature(
    "the reason for refusing an offline beam search",
    "If offline beam search is lost too, its error is vLLM's own, and gives no reason.",
    _ours("frontend.beam_search.offline_refusal"),
    patches=(points.OFFLINE_BEAM_SEARCH,),
    attributes=attributes.OFFLINE_BEAM_REFUSAL,
)
ONLINE_BEAM_SEARCH = Feature(
    "beam search in a server",
    "A request with `use_beam_search` and a constraint is refused.",
    _ours("frontend.beam_search.online frontend.beam_search.constraint"),
    patches=(points.ONLINE_BEAM_SEARCH, points.CHAT_BEAM_PARAMS, points.COMPLETION_BEAM_PARAMS),
    attributes=attributes.ONLINE_BEAM_SEARCH,
)

RESPONSES_MARKS = Feature(
    "marks on `/v1/responses`",
    _refuses_options("`/v1/responses`"),
    _ours("frontend.marks.responses"),
    patches=(points.FULL_RESPONSE, points.STREAMED_RESPONSE),
    attributes=attributes.RESPONSES_MARKS,
)
ANTHROPIC_MARKS = Feature(
    "marks on `/v1/messages`",
    _refuses_options("`/v1/messages`"),
    _ours("frontend.marks.anthropic"),
    patches=(points.ANTHROPIC,),
)
DERENDER = Feature(
    "`derender`",
    "`derender` is refused, unless it is given the original request and that has no constraint.",
    _ours("frontend.derender"),
    patches=(points.DERENDER_TOKENS, points.DERENDER_TEXT),
    attributes=attributes.DERENDER,
)

TOOL_CALLS = Feature(
    "tool calls",
    "Requests with tools are refused.",
    _ours("frontend.tool_calls frontend.tool_calls.patches"),
    patches=(points.GET_PARSER, points.DEFINITIONS, points.PARSER_PROBE),
    methods=methods.TOOL_CALLS,
    attributes=attributes.TOOL_CALLS,
    assumes=("vllm.tool_parsers.abstract_tool_parser:ToolParser.adjust_request",),
)
BEAM_PARSER = Feature(
    "the parser `beam`",
    _refuses_tools("`beam`"),
    _ours("frontend.tool_calls.beam"),
    patches=(
        points.BEAM_ARGUMENTS,
        points.BEAM_PROBE,
        points.BEAM_SCHEMA_PROBE,
        points.BEAM_REGEX_PROBE,
    ),
    builds_on=TOOL_CALLS,
)
COHERE_PARSER = Feature(
    "Cohere's parsers",
    _refuses_tools("`cohere_command3` or `cohere_command4`"),
    _ours("frontend.tool_calls.cohere"),
    methods=methods.COHERE_PARSER,
    builds_on=TOOL_CALLS,
)
DOTS_PARSER = Feature(
    "the parser `dots`",
    _refuses_tools("`dots`"),
    _ours("frontend.tool_calls.dots"),
    patches=(points.DOTS_VALUE,),
    builds_on=TOOL_CALLS,
)
HY_V3_PARSER = Feature(
    "the parser `hy_v3`",
    _refuses_tools("`hy_v3`"),
    _ours("frontend.tool_calls.hy_v3 frontend.tool_calls.checkpoints"),
    patches=(points.HY_V3_VALUE,),
    attributes=attributes.HY_V3_PARSER,
    builds_on=TOOL_CALLS,
)
HY_V4_PARSER = Feature(
    "the parser `hy_v4`",
    _refuses_tools("`hy_v4`"),
    _ours("frontend.tool_calls.checkpoints"),
    attributes=attributes.HY_V4_PARSER,
    builds_on=TOOL_CALLS,
)
MUSE_GLIMMER_PARSER = Feature(
    "the parser `muse_glimmer`",
    _refuses_tools("`muse_glimmer`"),
    _ours("frontend.tool_calls.checkpoints"),
    attributes=attributes.MUSE_GLIMMER_PARSER,
    builds_on=TOOL_CALLS,
)
K2_HORIZON_PARSER = Feature(
    "the parser `k2_horizon`",
    _refuses_tools("`k2_horizon`"),
    _ours("frontend.tool_calls.checkpoints"),
    methods=methods.K2_HORIZON_PARSER,
    builds_on=TOOL_CALLS,
)
KIMI_K3_PARSER = Feature(
    "the parser `kimi_k3`",
    _refuses_tools("`kimi_k3`"),
    _ours("frontend.tool_calls.kimi"),
    patches=(points.KIMI_ARGUMENTS,),
    builds_on=TOOL_CALLS,
)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Feature))
PARSERS = tuple(feature for feature in ALL if feature.builds_on is TOOL_CALLS)
