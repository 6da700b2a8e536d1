"""Follows a constrained request while its model reasons, and the constraint has not begun.

An *early stop* is a stop token that the model picks in reasoning. The worker has fed it to the
model by the time that the scheduler sees it, so it stays in the sequence. It does not end the
request: the masks that follow allow only the marker that closes reasoning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.core.parser_guard import guarded
from vllm_structured_plugin.integration.shared.markers import (
    EndsByText,
    Markers,
    at_start,
    markers_of,
    text_of,
)
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row, RowPlan
from vllm_structured_plugin.runtime.matcher import Matcher, without_padding
from vllm_structured_plugin.runtime.table.bits import allow_only, set_bit

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.request import StructuredOutputRequest

_NO_ANSWER = "The model ended before its answer began"
_NO_CLOSER = f"{_NO_ANSWER}, and the reasoning parser has no marker to end reasoning with."
_NOT_OPENED = (
    "The model answered without reasoning, so the constraint never began. "
    "Turn thinking off for this request, or serve the model without a reasoning parser."
)
_NOT_CLOSED = f"{_NO_ANSWER}, and the reasoning parser did not take its own end marker."


class _Bounds(NamedTuple):
    """Where the answer begins among some tokens. Both are past their end if it does not."""

    first_fed: int  # the first token that the constraint sees
    first_masked: int  # the first that it masks, which is later if that token ends reasoning


# The first token is the answer's, though its row also allowed the markers.
_SKIPPED = _Bounds(first_fed=0, first_masked=1)


def begin(
    manager: StructuredOutputManager, request: Request, matcher: Matcher
) -> ReasoningPhase | None:
    """Return None if the constraint holds from the first token."""
    if manager.reasoner_cls is None or manager.enable_in_reasoning:
        return None
    if _structured(request).reasoning_ended:
        return None
    markers = guarded(matcher, _read_prompt, manager, request, matcher.vocabulary)
    if matcher.failure:
        raise MatchError(matcher.failure)
    _structured(request).reasoning_ended = markers is None
    if markers is None:
        return None
    return ReasoningPhase(manager, markers, matcher)


def _read_prompt(
    manager: StructuredOutputManager, request: Request, vocabulary: Vocabulary
) -> Markers | None:
    """Set up the request's parser. Return its markers, if the output starts in reasoning."""
    parser = manager._get_reasoner(request)
    assert parser is not None, "the manager has a parser class"
    prompt = request.prompt_token_ids or ()
    is_told_so = _structured(request).reasoning_ended is False
    is_reasoning = is_told_so or not parser.is_reasoning_end(prompt)
    if ends := markers_of(parser).ends:
        stand_in = EndsByText(parser, ends, vocabulary)
        _structured(request).reasoner = stand_in  # type: ignore[assignment]  # has what vLLM calls
    return at_start(parser, prompt, vocabulary, is_reasoning=is_reasoning)


class ReasoningPhase:
    """A part of a `ConstrainedRequest`. It makes sure that reasoning is followed by an answer."""

    def __init__(
        self, manager: StructuredOutputManager, markers: Markers, matcher: Matcher
    ) -> None:
        self.has_ended = False
        self.answer_tokens: int | None = None  # what `finish_within_budget` keeps for the answer
        self.was_cut = False  # for their sake
        self._manager = manager
        self.markers = markers
        self._matcher = matcher
        tokens = markers.in_tokens(manager.tokenizer, matcher.vocabulary)
        self.marker_tokens = tokens
        self._closer = tokens.closer
        self._false_end = tokens.false_end
        self._forced = tokens.forced  # the tokens that must come next
        self._is_closing = False  # whether those are the closer's
        self._first_markers = tokens.first  # until the first token

    def plan(self, request: Request, drafts: Sequence[int]) -> RowPlan | None:
        """Find where among the drafts the constraint begins. Return None if the parser fails."""
        return guarded(self._matcher, self._plan, request, drafts)

    def narrow(self, request: Request, row: Row) -> Narrowing:
        """Filter the rows that the constraint does not mask, as the markers require."""
        matcher = self._matcher
        parser = _structured(request).reasoner
        forced = self._forced
        drafts: list[int] = []
        if self._first_markers and not row.is_masked:
            matcher.fill(row.overwrite())
            for token in self._first_markers:
                set_bit(row.edit(), token, True)
            drafts.append((yield))

        while not row.is_masked:
            if not forced and self._is_out_of_tokens(matcher.tokens_left - row.position):
                forced = self._closer
            if forced:
                allow_only(row.overwrite(), forced[:1])
                forced = forced[1:]
                drafts.append((yield))
                continue
            if isinstance(parser, EndsByText):
                row.forbid(parser.overshooting(request.all_token_ids, drafts))
            if self._false_end:
                *head, last = self._false_end
                if [*request.all_token_ids[-len(head) :], *drafts][-len(head) :] == head:
                    row.forbid([last])
            drafts.append((yield))
            if is_early_stop(drafts[-1], matcher):
                forced = self._closer

    def accept(self, request: Request, tokens: list[int]) -> bool:
        """Take the request's latest tokens, and feed the matcher those that follow reasoning."""
        bounds = guarded(self._matcher, self._bounds, request, tokens, are_committed=True)
        if bounds is None:
            return False
        first_fed = bounds.first_fed
        self._first_markers = []
        for count, token in enumerate(tokens[:first_fed], 1):
            if not self._take(request, token, ends_reasoning=count == first_fed):
                return False
        if first_fed > len(tokens):
            return True
        self.has_ended = True
        _structured(request).reasoning_ended = True
        return self._matcher.accept(tokens[first_fed:])

    def _plan(self, request: Request, drafts: Sequence[int]) -> RowPlan:
        bounds = self._bounds(request, without_padding(drafts))
        forbidden = self._manager._masked_reasoning_ends(request)
        return RowPlan(bounds.first_fed, bounds.first_masked, forbidden)

    def _bounds(
        self, request: Request, tokens: Sequence[int], *, are_committed: bool = False
    ) -> _Bounds:
        """Ask the parser about one token at a time, as it is asked when they are sampled.

        Given several at once, it may miss an end that it would then report, as Kimi K3's does.
        """
        if self._first_markers and tokens and tokens[0] not in self._first_markers:
            return _SKIPPED
        parser = _structured(request).reasoner
        assert parser is not None, "`begin` has set it up"
        for index, token in enumerate(tokens):
            end = parser.find_reasoning_end([token])
            if end is None:  # it takes the tokens before this one to tell
                so_far = _sequence(request, tokens, index + 1, are_committed=are_committed)
                if parser.is_reasoning_end_streaming(so_far, (token,)):
                    return _Bounds(index + 1, index + 1)
            elif end.offset == 0:
                return _Bounds(index if end.implicit else index + 1, index + 1)
        return _Bounds(len(tokens) + 1, len(tokens) + 1)

    def _take(self, request: Request, token: int, *, ends_reasoning: bool) -> bool:
        """Follow one token of reasoning, by the same rules that `narrow` masked it by."""
        matcher = self._matcher
        if not self._forced and self._is_out_of_tokens(matcher.tokens_left):
            self.was_cut = True
            self._close(request)
        matcher.spend_token()
        if self._forced:
            expected, *self._forced = self._forced
            if token != expected:
                return False
            if self._is_closing and not self._forced and not ends_reasoning:
                matcher.fail(_NOT_CLOSED)
        elif not ends_reasoning and is_early_stop(token, matcher):
            self._close(request)
        return not matcher.failure

    def _is_out_of_tokens(self, tokens_left: int) -> bool:
        if self.answer_tokens is None:
            return False
        return tokens_left <= self.answer_tokens + len(self._closer)

    def _close(self, request: Request) -> None:
        matcher = self._matcher
        if not self._closer:
            matcher.fail(_NO_CLOSER)
        elif self.markers.needs_opener:
            # The latest token is left out, as it may be a closer that the budget has forced.
            text = text_of(request.all_token_ids[:-1], matcher.vocabulary)
            if not self.markers.is_open(text):
                matcher.fail(_NOT_OPENED)
        self._forced = self._closer
        self._is_closing = True


def _sequence(
    request: Request, tokens: Sequence[int], count: int, *, are_committed: bool
) -> Sequence[int]:
    """Return the request's tokens up to the first `count` of these, without copying them."""
    from vllm.v1.token_buffer import TokenIdsView  # a server without reasoning does not need it

    view = TokenIdsView(request._all_token_ids, () if are_committed else tokens)
    for _ in tokens[count:]:
        view.pop()
    return view


def is_early_stop(token: int, matcher: Matcher) -> bool:
    """If the constraint allows an empty answer, a stop token is simply the end."""
    return (
        token in matcher.stop_tokens
        and token in matcher.vocabulary.special
        and not matcher.is_complete
    )


def _structured(request: Request) -> StructuredOutputRequest:
    assert request.structured_output_request is not None, "only a constrained request comes here"
    return request.structured_output_request
