"""The engine's structured-output manager."""

from __future__ import annotations

import logging
import time
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.utils import strip_speculative_padding

from vllm_structured_plugin.compile.compiler import Compiled
from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import OptionError, RefusalError, refusal
from vllm_structured_plugin.integration import (
    draft_note,
    endings,
    metrics,
    seams,
    selection,
    validation,
    verdicts,
)
from vllm_structured_plugin.integration.endings import Ending
from vllm_structured_plugin.integration.grammar import PluginBackend, PluginGrammar
from vllm_structured_plugin.integration.sampler_bans import bans_of
from vllm_structured_plugin.masks.bits import allow_only, allows, set_bit
from vllm_structured_plugin.masks.buffers import Buffer
from vllm_structured_plugin.masks.fill import Filler, Reasoning, Step

logger = logging.getLogger("vllm.structured_plugin")

_STOCK = "vllm.v1.structured_output:StructuredOutputManager"
_CALLS = {
    "grammar_init": ("request",),
    "trim_spec_tokens": ("request", "spec_tokens"),
    "grammar_bitmask": (
        "requests",
        "structured_output_request_ids",
        "scheduled_spec_decode_tokens",
    ),
    "accept_tokens": ("request", "new_token_ids"),
    "clear_backend": (),
    "_get_reasoner": ("request",),
    "_get_constraint_bounds": ("request", "spec_tokens", "spec_tokens_committed"),
    "_masked_reasoning_ends": ("request",),
}


class PluginManager(StructuredOutputManager):
    def __init__(self, vllm_config: Any) -> None:
        for name, parameters in _CALLS.items():
            seams.require(f"{_STOCK}.{name}", "self", *parameters)
        super().__init__(vllm_config)
        if vllm_config.model_config.skip_tokenizer_init:
            return  # the front end refuses every constraint
        endings.install()
        metrics.install_sender()
        self._max_model_len = vllm_config.model_config.max_model_len
        self._backend = self.backends[BACKEND] = PluginBackend(
            vllm_config, self.tokenizer, vllm_config.model_config.get_vocab_size()
        )
        self.service = service = self._backend.service
        service.compiler.loads_templates = True
        self._may_reason = self.reasoner_cls is not None and not self.enable_in_reasoning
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

    def grammar_init(self, request: Any) -> None:
        if request.structured_output_request is None:
            return
        ready: Future[PluginGrammar] = Future()
        request.structured_output_request.grammar = ready

        def finish(compiling: Future[Compiled]) -> None:
            try:
                ready.set_result(self._grammar(request, compiling.result()))
            except Exception as error:
                self._refuse(ready, error)

        try:
            compiling = validation.submit(
                self.service, request.sampling_params, self._backend.config
            )
        except (RefusalError, OptionError) as error:
            self._refuse(ready, error)
            return
        if self._use_async_grammar_compilation:
            compiling.add_done_callback(finish)
        else:
            finish(compiling)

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
            step.cursors.append(grammar.cursor)
            step.drafts.append(drafts)
            if self._may_reason and (reasoning := self._reasoning(request, drafts)):
                step.reasoning[index] = reasoning
            if grammar.bans or grammar.wrap_up:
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
        if grammar.is_plain and not self._may_reason:
            return grammar.cursor.accept(new_token_ids) or self._fail(request, grammar)
        if ending := grammar.ending:
            new_token_ids, ending.fed = new_token_ids[ending.fed :], 0
        if (ending and ending.rejected) or not self._feed(request, new_token_ids):
            return self._fail(request, grammar)
        ended = request.status == RequestStatus.FINISHED_STOPPED or (
            request.is_finished() and grammar.cursor.is_finished
        )
        if ended and grammar.cursor.steered_at is not None:
            self.service.stats.count("outputs_steered")
            if not verdicts.unpack(request.stop_reason):
                request.stop_reason = verdicts.STEERED
        return True

    def _grammar(self, request: Any, compiled: Compiled) -> PluginGrammar:
        service, params = self.service, request.sampling_params
        budget, wrap_up = None, None
        if service.options.for_request(params.extra_args).finish_within_budget:
            budget = min(request.max_tokens, self._max_model_len - request.num_prompt_tokens)
            closing = self._tokens_to_end_reasoning(request)
            service.check_budget(compiled, budget, len(closing))
            wrap_up = (service.tokens_needed(compiled), closing) if closing else None
        cursor = service.cursor(
            compiled,
            service.table,
            frozenset({*params.all_stop_token_ids, *params.stop_token_ids_set}),
            budget,
        )
        grammar = PluginGrammar(cursor)
        grammar.wrap_up = wrap_up
        grammar.bans = bans_of(params, cursor)
        if Ending.is_needed(params, cursor):
            grammar.ending = Ending(params, cursor, self._feed)
        grammar.is_plain = budget is None and not (grammar.bans or grammar.ending)
        if selection.drafts_from_grammar(self.vllm_config):
            is_reasoning = self._get_constraint_bounds(request, ()).constraint_start > 0
            draft_note.attach(request, compiled.target, cursor.ends, is_reasoning)
        return grammar

    def _refuse(self, ready: Future[PluginGrammar], error: Exception) -> None:
        if isinstance(error, RefusalError):
            self.service.stats.count(f"refusals/{error.problems[0].category}")
        elif not isinstance(error, OptionError):
            logger.error("A grammar could not be set up.", exc_info=error)
        ready.set_exception(error)

    def _tokens_to_end_reasoning(self, request: Any) -> list[int]:
        if not self._get_constraint_bounds(request, ()).constraint_start:
            return []
        marker = self._get_reasoner(request).reasoning_end_str
        if not marker:
            reason = '"finish_within_budget" cannot end this model\'s reasoning. Set it to false.'
            raise refusal("unsupported", reason)
        return list(self.tokenizer.encode(marker, add_special_tokens=False))

    def _reasoning(self, request: Any, drafts: Any) -> Reasoning | None:
        if request.structured_output_request.reasoning_ended:
            return None
        cursor = request.structured_output_request.grammar.cursor
        try:
            bounds = self._get_constraint_bounds(request, strip_speculative_padding(drafts))
            if not bounds.constraint_start:
                return None
            forbidden = self._masked_reasoning_ends(request)
        except Exception as error:  # in the reasoning parser; it would end the engine
            logger.exception("The reasoning parser failed.")
            cursor.failure = f"The reasoning parser failed with {type(error).__name__}."
            return None
        if not cursor.is_complete:  # ending now would leave the constraint unmet
            forbidden += tuple(cursor.ends & cursor.vocabulary.special)
        return Reasoning(bounds.grammar_start, bounds.constraint_start, forbidden)

    def _adjust(
        self, request: Any, drafts: Any, reasoning: Reasoning | None, buffer: Buffer, index: int
    ) -> None:
        """The rare changes that are made to a row after it has been filled."""
        grammar, stride = request.structured_output_request.grammar, self._filler.stride
        first = index * stride
        if grammar.wrap_up and reasoning:
            needed, closing = grammar.wrap_up
            for position in range(min(reasoning.first_masked, stride)):
                spare = grammar.cursor.room - position - needed
                if 0 < spare <= len(closing):
                    allow_only(buffer.edit(first + position), [closing[-spare]])
        if bans := grammar.bans:
            latest = list(request.output_token_ids[-max(map(len, bans.words), default=1) :])
            bans.emptied = False
            for position, draft in enumerate((*drafts, -1)[:stride]):
                row, produced = buffer.rows[first + position], request.num_output_tokens + position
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

    def _feed(self, request: Any, tokens: list[int]) -> bool:
        structured = request.structured_output_request
        cursor = structured.grammar.cursor
        if self._may_reason and tokens and not structured.reasoning_ended:
            start, _ = self._get_constraint_bounds(request, tokens, spec_tokens_committed=True)
            cursor.room -= min(start, len(tokens)) * bool(structured.grammar.wrap_up)
            if start > len(tokens):
                return not cursor.failure
            structured.reasoning_ended = True
            tokens = tokens[start:]
        return bool(cursor.accept(tokens))

    def _fail(self, request: Any, grammar: PluginGrammar) -> bool:
        cause = grammar.cursor.failure or "The model produced a token that the constraint forbids."
        if grammar.bans and grammar.bans.emptied:
            cause = (
                f"Every token that the constraint allows is ruled out by {grammar.bans.settings}."
            )
        request.stop_reason = cause
        self.service.stats.count("requests_failed")
        return False
