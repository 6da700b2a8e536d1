"""Ends a constrained request's reasoning once it has used up its `thinking_token_budget`.

vLLM's sampler would write its end marker over the mask: into a marker that we are closing with, or
into the answer. So the front end takes the budget away from it, and the masks force the marker.
The count is vLLM's: the tokens after the latest opener, those in the prompt included.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.integration.core.parser_guard import guarded
from vllm_structured_plugin.integration.core.reasoning import ReasoningPhase
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.shared.markers import Markers, encode, markers_of
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.bits import allow_only

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

# Only these can spell out the reasoning, where the constraint holds from the first token.
_KINDS_WITH_REASONING = ("grammar", "structural_tag")


def of_request(
    manager: StructuredOutputManager,
    request: Request,
    matcher: Matcher,
    constraint: Constraint,
    phase: ReasoningPhase | None,
) -> ThinkingBudget | None:
    """Return None if the request has no budget, or cannot reason."""
    assert request.sampling_params is not None, "a constraint comes from sampling parameters"
    budget = messages.thinking_budget(request.sampling_params)
    config = manager.vllm_config.reasoning_config
    if budget is None or config is None:
        return None
    if phase is None and constraint.kind not in _KINDS_WITH_REASONING:
        return None
    known = phase.markers if phase else guarded(matcher, _markers, manager, request)
    markers = known or Markers()

    def tokens_of(text: str | None) -> tuple[int, ...]:
        return tuple(encode(text, manager.tokenizer, matcher.vocabulary))

    return ThinkingBudget(
        budget,
        opener=tokens_of(config.reasoning_start_str or markers.opener),
        closer=tokens_of(markers.closer or config.reasoning_end_str),
        forced=tokens_of(config.reasoning_end_str or markers.closer),
        prompt=request.prompt_token_ids or (),
    )


def _markers(manager: StructuredOutputManager, request: Request) -> Markers:
    parser = manager._get_reasoner(request) if manager.reasoner_cls else None
    return markers_of(parser) if parser else Markers()


class _Progress(NamedTuple):
    latest: tuple[int, ...] = ()  # as many tokens as the longest marker has
    used: int | None = None  # the tokens since the opener, or None outside reasoning


class ThinkingBudget:
    def __init__(
        self,
        budget: int,
        *,
        opener: tuple[int, ...],
        closer: tuple[int, ...],
        forced: tuple[int, ...],
        prompt: Iterable[int],
    ) -> None:
        """`forced` is the closer, or the operator's phrase that ends in it."""
        self.is_over = not (opener and forced)
        self._budget = budget
        self._opener = opener
        self._closer = closer
        self._forced = forced
        self._window = max(len(opener), len(closer), len(forced))
        self._progress = _Progress()
        self._output_read = 0
        for token in prompt:
            self._progress = self._after(self._progress, token)

    def narrow(self, request: Request, free_rows: float, row: Row) -> Narrowing:
        """Force the marker in each of the first `free_rows` that is over budget and allows it."""
        self._catch_up(request)
        progress = self._progress
        while not self.is_over and row.position < free_rows:
            if progress.used is not None and progress.used >= self._budget:
                token = self._next_forced(progress)
                if row.allows(token):
                    allow_only(row.overwrite(), [token])
            progress = self._after(progress, (yield))

    def _catch_up(self, request: Request) -> None:
        for token in request.output_token_ids[self._output_read :]:
            was_reasoning = self._progress.used is not None
            self._progress = self._after(self._progress, token)
            # Reasoning ends once. An opener in the answer is only text.
            self.is_over |= was_reasoning and self._progress.used is None
            self._output_read += 1

    def _after(self, progress: _Progress, token: int) -> _Progress:
        latest = (*progress.latest, token)[-self._window :]
        if _ends_with(latest, self._opener):
            return _Progress(latest, used=0)
        if progress.used is None or _ends_with(latest, self._closer):
            return _Progress(latest, used=None)
        return _Progress(latest, progress.used + 1)

    def _next_forced(self, progress: _Progress) -> int:
        """The model may have begun the marker by itself."""
        lengths = reversed(range(len(self._forced)))
        written = next(n for n in lengths if _ends_with(progress.latest, self._forced[:n]))
        return self._forced[written]


def _ends_with(tokens: tuple[int, ...], end: tuple[int, ...]) -> bool:
    return not end or tokens[-len(end) :] == end
