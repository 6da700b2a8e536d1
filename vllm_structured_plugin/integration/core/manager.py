"""The engine's structured-output manager: it sets requests up, and fills each step's masks.

What becomes of a single request is decided by its `ConstrainedRequest`.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_structured_plugin.common.errors import OptionError, RefusalError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.drafts.builder import DraftBuilder
from vllm_structured_plugin.integration.compat import versions
from vllm_structured_plugin.integration.core import reasoning, sampler_bans, thinking_budget
from vllm_structured_plugin.integration.core.backend import PluginBackend
from vllm_structured_plugin.integration.core.constrained_request import (
    ConstrainedRequest,
    constrained,
)
from vllm_structured_plugin.integration.shared import logprobs, messages, selection, submission
from vllm_structured_plugin.integration.shared.params import constraint_if_readable
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.integration.shared.submission import Submission, token_budget
from vllm_structured_plugin.runtime import answer_room
from vllm_structured_plugin.runtime.batch.buffers import Buffers
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.dropping.dropper import Dropper
from vllm_structured_plugin.runtime.filters.loops.filter import LoopFilter
from vllm_structured_plugin.runtime.filters.loops.repeats import Thresholds
from vllm_structured_plugin.runtime.matcher import Matcher, Unconstrained, without_padding
from vllm_structured_plugin.runtime.table.bits import Bitmasks
from vllm_structured_plugin.runtime.table_matcher import TableMatcher
from vllm_structured_plugin.runtime.work import SampleGroup
from vllm_structured_plugin.serving.serialization import SerializedGrammar

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.structured_plugin")

_PACKAGES = ("vllm-structured-plugin", "vllm", "llguidance", "xgrammar")


class PluginManager(StructuredOutputManager):
    def __init__(self, vllm_config: VllmConfig, *args: object, **kwargs: object) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        model_config = vllm_config.model_config
        if not selection.takes_constraints(vllm_config):
            return  # the front end refuses every constraint
        self._backend = PluginBackend(vllm_config, self.tokenizer, model_config.get_vocab_size())
        self.backends[BACKEND] = self._backend
        self.service = self._backend.service
        # Without async compilation each rank runs a scheduler. They must agree, as clocks do not.
        self.may_use_clock = self._use_async_grammar_compilation
        self.service.preload_libraries(is_timed=self.may_use_clock)
        self._table = self.service.runtime.table
        self._between_turns = Unconstrained(self.service.vocabulary, frozenset())
        self._masked = sampler_bans.MaskedTokens(model_config, self.service.vocabulary)
        self._reported_generation = self._table.generation
        self._reported_device_clears = 0
        self._reported_draft_clears = 0
        self._groups: WeakValueDictionary[str, SampleGroup] = WeakValueDictionary()
        self._filler = self._new_filler(versions.verified_drafts(vllm_config))
        self.is_handover_settled = False  # see `handover.py`
        self.logprobs_obstacle: str | None = "the workers have not said that they can give them"
        self._draft_builder: DraftBuilder | None = None  # if the workers draft from the grammar
        self._drafted_for: list[str] = []  # the requests of the builder's latest step
        self.are_drafts_wanted = True  # in the coming step; see `draft_counts.py`
        # Workers get whole rows until they have said that they can take ids. A manager that has
        # no workers, as in a benchmark, has nobody to write rows out for.
        has_workers = getattr(vllm_config.cache_config, "num_gpu_blocks", 0) is not None
        self._sends_ids = self.service.options.send_masks_as == "ids" and not has_workers
        packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
        logger.info("Structured output backend %s is active (%s).", BACKEND, packages)

    def use_stride(self, stride: int) -> None:
        """Fill this many rows for each request. Call it before the first step."""
        if stride != self._filler.stride:
            self._filler = self._new_filler(drafts=stride - 1)

    def send_ids(self) -> None:
        """Send ids from now on. Every worker that samples must have a table of masks."""
        self._sends_ids = True

    def send_whole_rows(self) -> None:
        """Send whole rows from now on. The workers then need no table."""
        self._sends_ids = False
        _ = self._row_buffers  # so that no step waits for them to be made

    def send_draft_automaton(self, *, with_masks: bool = False) -> None:
        """Send the draft automaton from now on. A draft model needs its nodes' masks too."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        mirror = self._filler.mirror if with_masks else None
        self._draft_builder = DraftBuilder(self._table, encode, self._filler.stride - 1, mirror)

    def count_likely_guesses(self) -> dict[str, int]:
        """Return how many likely guesses lay ahead of each output before the latest step."""
        request_ids, self._drafted_for = self._drafted_for, []
        if not (request_ids and self._draft_builder):
            return {}
        return dict(zip(request_ids, self._draft_builder.count_likely_guesses(), strict=True))

    def resend_masks(self) -> None:
        """Send everything again, since a step may not have reached the workers."""
        self._filler.mirror.clear()
        if self._draft_builder:
            self._draft_builder.clear()

    def grammar_init(self, request: Request) -> None:
        """vLLM calls this on the thread that receives requests."""
        if request.structured_output_request is None:
            return
        ready: Future[StructuredOutputGrammar] = Future()
        request.structured_output_request.grammar = ready
        params = _params(request)
        if not request.resumable:  # a turn is set up again once it begins
            request.sampling_params = messages.without_grammar(params)  # no worker needs it
        self._admit(request, messages.read_grammar(params), ready)

    def start_turn(self, session: Request) -> None:
        """Do as `grammar_init` does, on the scheduler's thread, which must not wait."""
        assert session.structured_output_request is not None
        ready: Future[StructuredOutputGrammar] = Future()
        session.structured_output_request.grammar = ready
        serialized = messages.read_grammar(_params(session))
        session.sampling_params = messages.without_grammar(_params(session))
        if self._use_async_grammar_compilation:
            self.executor.submit(self._admit, session, serialized, ready)
        else:
            self._admit(session, serialized, ready)

    def trim_spec_tokens(self, request: Request, spec_tokens: list[int]) -> list[int]:
        if request.structured_output_request is None:
            return spec_tokens
        ours = constrained(request)
        if ours is None:  # the drafts are from a turn that has ended
            return []
        return ours.trim_drafts(request, without_padding(spec_tokens))

    def grammar_bitmask(  # type: ignore[override]  # the scheduler only passes the result on
        self,
        requests: dict[str, Request],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> MaskStep | Bitmasks | messages.StepMessage | None:
        if not structured_output_request_ids:
            return None
        started = time.perf_counter()
        matchers: list[Matcher] = []
        all_drafts: list[Sequence[int]] = []
        in_step: list[ConstrainedRequest | None] = []
        logprobs_before_mask: list[str] = []
        step = Step(matchers, all_drafts, {})
        for request_id in structured_output_request_ids:
            request = requests[request_id]
            drafts = scheduled_spec_decode_tokens.get(request_id, ())
            all_drafts.append(drafts)
            ours = constrained(request)
            in_step.append(ours)
            if ours is None:
                # The step was scheduled before its turn ended, and what it samples is dropped.
                matchers.append(self._between_turns)
                continue
            if ours.has_filters or (ours.loop_filter and ours.loop_filter.is_due(len(drafts))):
                step.plans[len(matchers)] = ours.plan_rows(request, drafts)
            matchers.append(ours.matcher)
            if ours.logprobs_before_mask:
                logprobs_before_mask.append(request_id)

        self._filler.fill(step)
        draft_update = None
        if self._draft_builder and self.are_drafts_wanted:
            outputs = [ours.output if ours else None for ours in in_step]
            draft_update = self._draft_builder.step(outputs)
            self._drafted_for = structured_output_request_ids

        filled = self._filler.mirror.end_step()
        masks = filled if self._sends_ids else self._row_buffers.rows_of(filled)
        sent_bytes = masks.nbytes + (draft_update.nbytes if draft_update else 0)
        self._report_step(time.perf_counter() - started, len(filled.ids), sent_bytes)
        if draft_update or logprobs_before_mask:
            return messages.StepMessage(masks, draft_update, logprobs_before_mask)
        return masks

    def accept_tokens(self, request: Request, new_token_ids: list[int]) -> bool:
        if request.structured_output_request is None:
            return True
        ours = constrained(request)
        assert ours is not None, "the scheduler runs a request only once its grammar is ready"
        return ours.accept(request, new_token_ids)

    def _new_filler(self, drafts: int) -> Filler:
        max_requests = self.vllm_config.scheduler_config.max_num_seqs
        table_bytes = self.service.options.device_table_bytes
        return Filler(self._table, max_requests, drafts, table_bytes)

    @cached_property
    def _row_buffers(self) -> Buffers:
        max_rows = self.vllm_config.scheduler_config.max_num_seqs * self._filler.stride
        return Buffers(max_rows, self.service.vocabulary.words)

    def _admit(
        self,
        request: Request,
        serialized: SerializedGrammar | None,
        ready: Future[StructuredOutputGrammar],
    ) -> None:
        """Resolve `ready` whatever happens. Cancelling that cancels a compile."""
        try:
            submitted = submission.receive(
                self.service, _params(request), self._backend.config, serialized
            )
        except Exception as error:
            if ready.set_running_or_notify_cancel():
                self._refuse(request, ready, error)
            return
        compiling = submitted.compiling
        if compiling.done() or not self._use_async_grammar_compilation:
            self._finish(request, submitted, ready)
            return

        def finish_later(_: object) -> None:
            """Leave the compiler's thread, which all other compiles need."""
            with suppress(RuntimeError):  # the interpreter is shutting down
                self.executor.submit(self._finish, request, submitted, ready)

        ready.add_done_callback(lambda _: compiling.cancel())
        compiling.add_done_callback(finish_later)

    def _finish(
        self, request: Request, submitted: Submission, ready: Future[StructuredOutputGrammar]
    ) -> None:
        if not ready.set_running_or_notify_cancel():
            return
        try:
            ready.set_result(self._set_up(request, submitted))
        except Exception as error:
            self._refuse(request, ready, error)

    def _set_up(self, request: Request, submitted: Submission) -> ConstrainedRequest:
        service = self.service
        params = _params(request)
        compiled = submitted.compiling.result()
        logprobs_before_mask = logprobs.are_wanted(submitted.options, params)
        if logprobs_before_mask:
            logprobs.refuse_for(self.logprobs_obstacle)
        budget = None
        if submitted.options.finish_within_budget:
            max_model_len = self.vllm_config.model_config.max_model_len
            budget = token_budget(request.max_tokens, request.num_prompt_tokens, max_model_len)
        stop_tokens = frozenset({*params.all_stop_token_ids, *params.stop_token_ids_set})
        matcher = service.matcher(
            compiled, service.runtime, stop_tokens, budget, self._group_of(request)
        )
        phase = reasoning.begin(self, request, matcher)
        if budget is not None:
            to_end_reasoning = phase.marker_tokens.shortest_reasoning() if phase else 0
            service.check_budget(compiled, budget, to_end_reasoning)
            if phase:
                phase.answer_tokens = answer_room.tokens_to_keep(
                    submitted.options.answer_share,
                    budget,
                    closer=len(phase.marker_tokens.closer),
                    shortest=service.tokens_needed(compiled),
                    longest=service.longest_output(compiled),
                )
        thinking = thinking_budget.of_request(self, request, matcher, submitted.constraint, phase)
        ends_loops = submitted.options.end_loops
        is_narrowed = bool(phase or thinking) or ends_loops or budget is not None
        # Only such a row can hold nothing but special tokens, or long ones.
        has_sparse_rows = is_narrowed or not isinstance(matcher, TableMatcher)
        bans = sampler_bans.take_over(params, matcher, self._masked, has_sparse_rows)
        permitted = bans.permitted if bans else None
        loop_filter = dropper = None
        if isinstance(matcher, TableMatcher):
            if ends_loops:
                loop_filter = LoopFilter(matcher, _thresholds(params), permitted)
            if messages.dropped_by(params):
                dropper = Dropper(matcher, service.runtime.closer, permitted)
        return ConstrainedRequest(
            matcher,
            params,
            service.stats,
            reasoning=phase,
            thinking_budget=thinking,
            loop_filter=loop_filter,
            dropper=dropper,
            bans=bans,
            logprobs_before_mask=logprobs_before_mask,
            asked_for=submitted.options.set_by_request,
            cache_salt=request.cache_salt,
        )

    def _group_of(self, request: Request) -> SampleGroup | None:
        """vLLM names a request's samples `0_ID`, `1_ID` and so on, and gives no other sign."""
        index, separator, parent = request.request_id.partition("_")
        if not (separator and index.isdecimal()):
            return None
        return self._groups.setdefault(parent, SampleGroup())

    def _refuse(
        self, request: Request, ready: Future[StructuredOutputGrammar], error: Exception
    ) -> None:
        if isinstance(error, RefusalError | OptionError):
            constraint = constraint_if_readable(
                _params(request).structured_outputs, self._backend.config, self.service.options
            )
            RequestLog(request.request_id).refused(self.service.stats, constraint, error)
        else:
            logger.error("A grammar could not be set up.", exc_info=error)
        ready.set_exception(error)

    def _report_step(self, seconds: float, rows: int, sent_bytes: int) -> None:
        stats = self.service.stats
        stats.step(seconds, rows, self._filler.misses, self._filler.table_bytes, sent_bytes)
        clears = self._table.generation - self._reported_generation
        if clears:
            stats.count("mask_table_clears", clears)
            self._reported_generation += clears
        device_clears = self._filler.mirror.clears - self._reported_device_clears
        if device_clears and self._sends_ids:
            stats.count("device_table_clears", device_clears)
            self._reported_device_clears += device_clears
        if self._draft_builder and self._draft_builder.clears > self._reported_draft_clears:
            stats.count(
                "draft_map_clears", self._draft_builder.clears - self._reported_draft_clears
            )
            self._reported_draft_clears = self._draft_builder.clears


def _thresholds(params: SamplingParams) -> Thresholds:
    """A `max_pattern_size` of 0 is how vLLM says that there are no settings."""
    given = params.repetition_detection
    if given is None or given.max_pattern_size == 0:
        return Thresholds()
    shortest_period = max(given.min_pattern_size, 1)
    return Thresholds(shortest_period, given.max_pattern_size, given.min_count, span=0)


def _params(request: Request) -> SamplingParams:
    assert request.sampling_params is not None, "a constraint comes from sampling parameters"
    return request.sampling_params
