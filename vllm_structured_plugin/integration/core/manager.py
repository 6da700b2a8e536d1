"""The engine's structured-output manager."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.utils import strip_speculative_padding

from vllm_structured_plugin.compile.compiler import Compiled
from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.decoding.buffers import Buffer
from vllm_structured_plugin.decoding.cursor import Unconstrained
from vllm_structured_plugin.decoding.fill import Filler, Reasoning, Step
from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.integration.core import reasoning, stop_check, turns
from vllm_structured_plugin.integration.core.sampler_bans import bans_of
from vllm_structured_plugin.integration.core.stop_check import Ending
from vllm_structured_plugin.integration.shared import (
    draft_note,
    messages,
    metrics,
    requirements,
    selection,
    submission,
)
from vllm_structured_plugin.integration.shared.grammar import PluginBackend, PluginGrammar
from vllm_structured_plugin.integration.shared.params import constraint_if_readable
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.integration.shared.request_options import request_options
from vllm_structured_plugin.table.bits import allows, set_bit

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.structured_plugin")


class PluginManager(StructuredOutputManager):
    def __init__(self, vllm_config: Any) -> None:
        requirements.check(requirements.CORE)
        super().__init__(vllm_config)
        if vllm_config.model_config.skip_tokenizer_init:
            return  # the front end refuses every constraint
        stop_check.install()
        turns.install()
        metrics.install_sender()
        self._max_model_len = vllm_config.model_config.max_model_len
        self._backend = self.backends[BACKEND] = PluginBackend(
            vllm_config, self.tokenizer, vllm_config.model_config.get_vocab_size()
        )
        self.service = service = self._backend.service
        service.compiler.loads_templates = True
        self._between_turns = PluginGrammar(Unconstrained(service.vocabulary))
        self._generation = service.table.generation
        self._filler = Filler(
            service.table,
            vllm_config.scheduler_config.max_num_seqs,
            vllm_config.num_speculative_tokens,
            # Ranks that each run a scheduler must agree, which their clocks would not.
            service.options.mask_budget_ms / 1000 if self._use_async_grammar_compilation else None,
        )
        logger.info(
            "Structured output backend %s is active (%s).",
            BACKEND,
            ", ".join(
                f"{name} {version(name)}"
                for name in ("vllm-structured-plugin", "vllm", "llguidance", "xgrammar")
            ),
        )

    def grammar_init(self, request: Request) -> None:
        if request.structured_output_request is None:
            return
        ready: Future[PluginGrammar] = Future()
        request.structured_output_request.grammar = ready
        self._compile(request, ready)

    def start_turn(self, session: Request) -> None:
        """`grammar_init` for the scheduler's thread, which must do none of the work."""
        ready: Future[PluginGrammar] = Future()
        session.structured_output_request.grammar = ready
        if self._use_async_grammar_compilation:
            self.executor.submit(self._compile, session, ready)
        else:
            self._compile(session, ready)

    def _compile(self, request: Request, ready: Future[PluginGrammar]) -> None:
        def finish(compiling: Future[Compiled]) -> None:
            try:
                ready.set_result(self._grammar(request, compiling.result()))
            except Exception as error:
                self._refuse(request, ready, error)

        try:
            compiling = submission.submit(
                self.service, request.sampling_params, self._backend.config
            ).compiling
        except Exception as error:
            self._refuse(request, ready, error)
            return
        if self._use_async_grammar_compilation:
            compiling.add_done_callback(finish)
        else:
            finish(compiling)

    def trim_spec_tokens(self, request: Request, spec_tokens: list[int]) -> list[int]:
        if request.structured_output_request is None:
            return spec_tokens
        grammar = request.structured_output_request.grammar
        if type(grammar) is not PluginGrammar:  # the drafts are from a turn that has ended
            return []
        drafts: list[int] = strip_speculative_padding(spec_tokens)
        first_fed = 0
        if grammar.reasoning:
            plan = grammar.reasoning.plan(request, grammar.cursor, drafts)
            if plan is None or plan.first_fed >= len(drafts):
                return drafts
            first_fed = plan.first_fed
        if grammar.cursor.is_finished:
            return drafts[:first_fed]
        # The first invalid draft is kept: its row is the one that samples the correction.
        return drafts[: first_fed + grammar.cursor.valid_prefix(drafts[first_fed:]) + 1]

    def grammar_bitmask(
        self,
        requests: dict[str, Any],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> Any:
        if not structured_output_request_ids:
            return None
        started, filler = time.perf_counter(), self._filler
        step, special = Step([], [], {}), []
        for index, key in enumerate(structured_output_request_ids):
            request, drafts = requests[key], scheduled_spec_decode_tokens.get(key, ())
            grammar = request.structured_output_request.grammar
            if type(grammar) is not PluginGrammar:
                # The step was scheduled before its turn ended, and what it samples is dropped.
                grammar = self._between_turns
            step.cursors.append(grammar.cursor)
            step.drafts.append(drafts)
            if grammar.is_plain:
                continue
            if grammar.reasoning and (
                plan := grammar.reasoning.plan(request, grammar.cursor, drafts)
            ):
                step.reasoning[index] = plan
            if grammar.bans or grammar.reasoning:
                special.append((index, request))
        buffer = filler.fill(step)
        for index, request in special:
            self._adjust(request, step.drafts[index], step.reasoning.get(index), buffer, index)
        rows = len(step.cursors) * filler.stride
        self.service.stats.step(
            time.perf_counter() - started, rows, filler.misses, filler.table_bytes
        )
        if self.service.table.generation != self._generation:
            cleared, self._generation = self._generation, self.service.table.generation
            self.service.stats.count("mask_table_clears", self._generation - cleared)
        return buffer.lend(rows)

    def accept_tokens(self, request: Any, new_token_ids: list[int]) -> bool:
        if request.structured_output_request is None:
            return True
        grammar = request.structured_output_request.grammar
        if grammar.is_plain:
            return grammar.cursor.accept(new_token_ids) or self._fail(request, grammar)
        if ending := grammar.ending:
            new_token_ids, ending.fed = new_token_ids[ending.fed :], 0
        if (ending and ending.rejected) or not self._feed(request, new_token_ids):
            return self._fail(request, grammar)
        if grammar.reasoning and request.structured_output_request.reasoning_ended:
            grammar.reasoning = None
            self._choose_path(request, grammar)
        ended = request.status == RequestStatus.FINISHED_STOPPED or (
            request.is_finished() and grammar.cursor.is_finished
        )
        if ended and grammar.cursor.steered_at is not None:
            self.service.stats.count("outputs_steered")
            if not messages.unpack(request.stop_reason):
                request.stop_reason = messages.STEERED
        return True

    def _grammar(self, request: Any, compiled: Compiled) -> PluginGrammar:
        service, params = self.service, request.sampling_params
        phase = reasoning.begin(self, request, service.vocabulary)
        budget = None
        if request_options(service.options, params).finish_within_budget:
            budget = min(request.max_tokens, self._max_model_len - request.num_prompt_tokens)
            service.check_budget(compiled, budget, phase.tokens_needed() if phase else 0)
            if phase:
                phase.answer_tokens = service.tokens_needed(compiled)
        cursor = service.cursor(
            compiled,
            service.table,
            frozenset({*params.all_stop_token_ids, *params.stop_token_ids_set}),
            budget,
        )
        grammar = PluginGrammar(cursor)
        grammar.reasoning = phase
        grammar.has_budget = budget is not None
        grammar.bans = bans_of(params, cursor)
        self._choose_path(request, grammar)
        if selection.drafts_from_grammar(self.vllm_config):
            draft_note.attach(request, compiled.target, cursor.ends, phase is not None)
        return grammar

    def _choose_path(self, request: Request, grammar: PluginGrammar) -> None:
        """Keep a request off the slower paths, unless it needs them."""
        params = request.sampling_params
        if not (grammar.reasoning or Ending.is_needed(params, grammar.cursor)):
            grammar.ending = None
        elif grammar.ending is None:
            grammar.ending = Ending(params, grammar.cursor, self._feed)
        grammar.is_plain = not (grammar.has_budget or grammar.bans or grammar.ending)

    def _refuse(self, request: Request, ready: Future[PluginGrammar], error: Exception) -> None:
        if isinstance(error, RefusalError | OptionError):
            service, structured = self.service, request.sampling_params.structured_outputs
            constraint = constraint_if_readable(structured, self._backend.config, service.options)
            RequestLog(request.request_id).refused(service.stats, constraint, error)
        else:
            logger.error("A grammar could not be set up.", exc_info=error)
        ready.set_exception(error)

    def _adjust(
        self,
        request: Request,
        drafts: Sequence[int],
        plan: Reasoning | None,
        buffer: Buffer,
        index: int,
    ) -> None:
        """The rare changes that are made to a row after it has been filled."""
        grammar, stride = request.structured_output_request.grammar, self._filler.stride
        first = index * stride
        text_rows = 0  # in which an ordinary end token is only text
        if plan:
            free_rows = range(first, first + min(plan.first_masked, stride))
            grammar.reasoning.narrow(request, grammar.cursor, drafts, buffer, free_rows)
            if grammar.bans and not grammar.cursor.is_complete:
                text_rows = len(free_rows)
        if bans := grammar.bans:
            latest = list(request.output_token_ids[-max(map(len, bans.words), default=1) :])
            bans.emptied = False
            for position, draft in enumerate((*drafts, -1)[:stride]):
                row, produced = buffer.rows[first + position], request.num_output_tokens + position
                if position >= text_rows:
                    for token in bans.too_early(row, produced):
                        set_bit(buffer.edit(first + position), token, False)
                if bans.leave_nothing(row, produced, latest):
                    # Give the sampler something to pick; the constraint will then reject it.
                    buffer.edit(first + position).fill(-1)
                    bans.emptied = True
                    break
                if not allows(row, draft):
                    break
                latest.append(draft)

    def _feed(self, request: Request, tokens: list[int]) -> bool:
        structured = request.structured_output_request
        grammar = structured.grammar
        if grammar.reasoning and tokens and not structured.reasoning_ended:
            return bool(grammar.reasoning.accept(request, grammar.cursor, tokens))
        return bool(grammar.cursor.accept(tokens))

    def _fail(self, request: Any, grammar: PluginGrammar) -> bool:
        cause = grammar.cursor.failure or "The model produced a token that the constraint forbids."
        if grammar.bans and grammar.bans.emptied:
            cause = (
                f"Every token that the constraint allows is ruled out by {grammar.bans.settings}."
            )
        request.stop_reason = cause
        self.service.stats.count("requests_failed")
        return False
