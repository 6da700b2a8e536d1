"""All that the engine core knows of one constrained request, and every decision about it.

In each step the scheduler reaches these methods, in this order:

1. `trim_drafts`, before the step is scheduled;
2. `plan_rows`, before its masks are filled;
3. `check_stop`, once for each sampled token;
4. `accept`, once, with those tokens. Only this sets a stop reason of ours.

A *plain* request has no stop strings, ordinary stop tokens, bans, reasoning, budget, `end_loops` or
repeats to drop. Most are plain, and for speed they skip 2 and 3.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import Request, RequestStatus

from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.drafts.builder import Output
from vllm_structured_plugin.integration.core.reasoning import ReasoningPhase, is_early_stop
from vllm_structured_plugin.integration.core.thinking_budget import ThinkingBudget
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.shared.grammar import PluginGrammar
from vllm_structured_plugin.integration.shared.messages import TextUpdate
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.dropping.dropper import Dropper
from vllm_structured_plugin.runtime.filters import chain
from vllm_structured_plugin.runtime.filters.bans import Bans
from vllm_structured_plugin.runtime.filters.chain import Filter, RowPlan
from vllm_structured_plugin.runtime.filters.loops.filter import LoopFilter
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.stop_strings import Hit, StopStrings
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

if TYPE_CHECKING:
    import torch
    from vllm.sampling_params import SamplingParams

StopCheck = Callable[[Request, int], bool]  # vLLM's `check_stop`

_FORBIDDEN_TOKEN = "The model produced a token that the constraint forbids."


def constrained(request: Request) -> ConstrainedRequest | None:
    """Return None under another backend, without a constraint, and while a turn's compiles."""
    structured = request.structured_output_request
    if structured is None:
        return None
    if type(structured._grammar) is ConstrainedRequest:  # the property takes much longer
        return structured._grammar
    grammar = structured.grammar
    return grammar if isinstance(grammar, ConstrainedRequest) else None


class ConstrainedRequest(PluginGrammar):
    """vLLM's request holds it as its grammar, and is passed to each method to avoid a cycle."""

    __slots__ = (
        "checks_stops",
        "has_filters",
        "is_plain",
        "logprobs_before_mask",
        "loop_filter",
        "matcher",
        "output",
    )  # as in `Matcher`

    def __init__(
        self,
        matcher: Matcher,
        params: SamplingParams,
        stats: Stats,
        *,
        reasoning: ReasoningPhase | None,
        thinking_budget: ThinkingBudget | None,
        loop_filter: LoopFilter | None,
        dropper: Dropper | None,
        bans: Bans | None,
        logprobs_before_mask: bool,
        asked_for: frozenset[str],
        cache_salt: str | None,
    ) -> None:
        """`asked_for` names the options that the request has set itself."""
        super().__init__(matcher)
        self._params = params
        self._stats = stats
        self._reasoning = reasoning  # until the step in which it ends
        self._thinking_budget = thinking_budget  # likewise
        self._was_reasoning_cut = False
        self.loop_filter = loop_filter
        self._output = Output(matcher, cache_salt) if isinstance(matcher, TableMatcher) else None
        self.logprobs_before_mask = logprobs_before_mask
        self._asked_for = asked_for
        self._dropper = dropper
        self._tokens_before_matcher = 0  # those of the reasoning
        self._bans = bans
        self._stop_strings = StopStrings(params.stop, matcher) if params.stop else None

        # This is what `check_stop` leaves for `accept`.
        self._tokens_fed = 0
        self._was_rejected = False
        self._hit: Hit | None = None

        self._choose_path()

    def rollback(self, num_tokens: int) -> None:
        super().rollback(num_tokens)
        if self.loop_filter:
            self.loop_filter.rollback()

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        super().fill_bitmask(bitmask, batch_index)
        if self.loop_filter:
            row = bitmask[batch_index].numpy()
            self.matcher.attempt(partial(chain.narrow_one, row, [self.loop_filter.narrow]))

    def trim_drafts(self, request: Request, drafts: list[int]) -> list[int]:
        """Drop the drafts that follow an invalid one."""
        first_fed = 0
        if self._reasoning:
            plan = self._reasoning.plan(request, drafts)
            if plan is None or plan.first_fed >= len(drafts):
                return drafts
            first_fed = plan.first_fed
        if self.matcher.is_finished:
            return drafts[:first_fed]
        valid = first_fed + self.matcher.valid_prefix(drafts[first_fed:])
        # The first invalid draft is kept: its row is the one that samples the correction.
        return drafts[: valid + 1]

    def plan_rows(self, request: Request, drafts: Sequence[int]) -> RowPlan:
        """Say where in this step the constraint begins, and which filters its rows need."""
        filters: list[Filter] = []
        in_reasoning = self._reasoning and self._reasoning.plan(request, drafts)
        plan = in_reasoning or RowPlan()
        if self._reasoning and in_reasoning:
            filters.append(partial(self._reasoning.narrow, request))
        if self._thinking_budget:
            thinking_rows = plan.first_masked if in_reasoning else math.inf
            filters.append(partial(self._thinking_budget.narrow, request, thinking_rows))
        if self._dropper and self._dropper.is_closing:
            filters.append(self._dropper.narrow)
        if self.loop_filter and self.loop_filter.is_due(len(drafts)):
            filters.append(self.loop_filter.narrow)
        if self._bans:
            # In reasoning an ordinary stop token is only text, unless the answer may be empty.
            free_rows = plan.first_masked if in_reasoning and not self.matcher.is_complete else 0
            filters.append(partial(self._bans.narrow, request.output_token_ids, free_rows))
        return RowPlan(plan.first_fed, plan.first_masked, plan.forbidden, filters)

    def check_stop(self, request: Request, stock: StopCheck, max_model_len: int) -> bool:
        """Return whether the latest token ends the request, where the constraint allows that.

        To tell, the token has to be fed here, before `accept` hears of it.
        """
        matcher = self.matcher
        token = request.output_token_ids[-1]
        was_complete = matcher.is_complete
        matcher_index = len(matcher.tokens)
        self._tokens_fed += 1
        if not self._feed(request, [token]):
            self._was_rejected = True
            return True

        status = request.status
        stops = stock(request, max_model_len)
        if stops and request.status == RequestStatus.FINISHED_STOPPED:
            if was_complete or matcher.is_finished:
                return True
            stops = _overrule_stop(request, status, max_model_len)
        elif stops and request.status == RequestStatus.FINISHED_REPETITION and self._ends_loops:
            stops = _overrule_stop(request, status, max_model_len)
        if is_early_stop(token, matcher):  # it only ends reasoning, and is not in the text
            return stops

        was_fed = len(matcher.tokens) > matcher_index
        self._hit = self._find_stop_string(request, token, matcher_index if was_fed else None)
        if self._hit:
            request.status = RequestStatus.FINISHED_STOPPED
            return True
        return stops

    def accept(self, request: Request, tokens: list[int]) -> bool:
        """Take a step's tokens. Return False to fail the request."""
        if self.is_plain:
            return self.matcher.accept(tokens) or self._fail(request)
        unfed = tokens[self._tokens_fed :]
        self._tokens_fed = 0
        if self._was_rejected or not self._feed(request, unfed):
            return self._fail(request)
        if self._reasoning and self._reasoning.has_ended:
            self._was_reasoning_cut = self._reasoning.was_cut
            self._reasoning = self._thinking_budget = None
            self._choose_path()
        elif self._thinking_budget and self._thinking_budget.is_over:
            self._thinking_budget = None
            self._choose_path()
        is_over = request.is_finished()
        update = self._final_update(request) if is_over else None
        if self._dropper:
            self._report_drops(self._dropper, request, update)
            return not self.matcher.failure or self._fail(request)
        if update:
            request.stop_reason = messages.pack(update)
        return True

    @property
    def _ends_loops(self) -> bool:
        """Whether the loop filter ends a repeat. Before and after the answer, vLLM does."""
        is_reasoning = self._reasoning is not None and not self._reasoning.has_ended
        return self.loop_filter is not None and not is_reasoning and not self.matcher.is_finished

    def _choose_path(self) -> None:
        """Keep the request off the slower paths, unless it needs them."""
        # In reasoning and on a grammar library, drafts are left as they are.
        self.output = None if self._reasoning else self._output
        overrules_repeats = self.loop_filter and self._params.repetition_detection
        self.checks_stops = bool(
            self._reasoning
            or self._stop_strings
            or self.matcher.may_pass_a_stop_token
            or overrules_repeats
        )
        is_closing = self._dropper and self._dropper.is_closing
        self.has_filters = bool(
            self._reasoning or self._thinking_budget or self._bans or is_closing
        )
        may_edit_text = self.matcher.tokens_left != UNLIMITED or self.loop_filter or self._dropper
        self.is_plain = not (self.checks_stops or self.has_filters or may_edit_text)

    def _feed(self, request: Request, tokens: list[int]) -> bool:
        if tokens and self._reasoning and not self._reasoning.has_ended:
            return self._reasoning.accept(request, tokens)
        return self.matcher.accept(tokens)

    def _find_stop_string(
        self, request: Request, token: int, matcher_index: int | None
    ) -> Hit | None:
        vocabulary = self.matcher.vocabulary
        piece = vocabulary.pieces[token]
        is_hidden = self._params.skip_special_tokens and token in vocabulary.special
        if self._stop_strings is None or is_hidden or not piece:
            return None
        self._stop_strings.add(piece, matcher_index)
        if request.num_output_tokens <= self._params.min_tokens:
            return None
        return self._stop_strings.hit()

    def _report_drops(self, dropper: Dropper, request: Request, final: TextUpdate | None) -> None:
        """Tell the front end which text to leave out, and which to hold back."""
        matcher = self.matcher
        was_closing = dropper.is_closing
        dropper.follow()
        if matcher.failure:
            return
        if dropper.is_closing != was_closing:
            self._choose_path()
        if not matcher.is_finished:  # after that the output may go on, under `ignore_eos`
            self._tokens_before_matcher = request.num_output_tokens - len(matcher.tokens)
        before = self._tokens_before_matcher

        drops = dropper.take_drops(before, is_over=final is not None)
        certain_tokens = None
        if final is None and self._params.output_kind != RequestOutputKind.FINAL_ONLY:
            certain = dropper.certain_tokens()
            certain_tokens = before + certain if certain < len(matcher.tokens) else None
        if drops:
            self._stats.count("repeats_dropped", len(drops.cuts))
        if drops or final:
            update = (final or TextUpdate())._replace(drops=drops, certain_tokens=certain_tokens)
            request.stop_reason = messages.pack(update)
        else:
            request.stop_reason = messages.pack_certain_tokens(certain_tokens)

    def _final_update(self, request: Request) -> TextUpdate:
        is_whole = request.status == RequestStatus.FINISHED_STOPPED or self.matcher.is_finished
        # An output that is cut may still hold a call that parses.
        is_cut = request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        marks = self._marks() if is_whole or is_cut else []
        # Unless vLLM has set a stop reason, the request still holds the previous step's update.
        of_vllm = messages.unpack(request.stop_reason).stop_reason
        stop_reason = self._hit.stop if self._hit else of_vllm
        # A client that has not asked for an option does not look for its mark.
        is_cut_short = not self._asked_for.issuperset(marks)
        return TextUpdate(marks[0] if marks else stop_reason, self._hit, is_cut_short)

    def _marks(self) -> list[str]:
        """Count each way in which the output was shortened. The budget's mark comes first."""
        marks = []
        if self.matcher.steered_at is not None or self._was_reasoning_cut:
            self._stats.count("outputs_steered")
            marks.append(messages.STEERED)
        if self.loop_filter and self.loop_filter.has_closed_a_loop():
            self._stats.count("outputs_with_loops_ended")
            marks.append(messages.LOOP_ENDED)
        return marks

    def _fail(self, request: Request) -> bool:
        if self._bans and self._bans.left_nothing:
            cause = f"Every token that the constraint allows is ruled out by {self._bans.settings}."
        else:
            cause = self.matcher.failure or _FORBIDDEN_TOKEN
        request.stop_reason = cause
        self._stats.count("requests_failed")
        return False


def _overrule_stop(request: Request, status: RequestStatus, max_model_len: int) -> bool:
    """Undo vLLM's stop, which would cut the output. Return whether a limit stops it."""
    is_at_limit = (
        request.num_tokens >= max_model_len or request.num_output_tokens >= request.max_tokens
    )
    request.status = RequestStatus.FINISHED_LENGTH_CAPPED if is_at_limit else status
    request.stop_reason = None
    return is_at_limit
