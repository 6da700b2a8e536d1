"""A constrained request while its model reasons, and the constraint has not begun.

An *early end* is an end token that the model picks in reasoning. The worker has fed it to the
model by the time that the scheduler sees it, so it stays in the sequence. It does not end the
request: the masks that follow allow only the marker that closes reasoning.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm.v1.structured_output.utils import strip_speculative_padding

from vllm_structured_plugin.decoding.buffers import Buffer
from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.decoding.fill import Reasoning
from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.integration.shared.markers import (
    EndsByText,
    Markers,
    markers_of,
    text_of,
)
from vllm_structured_plugin.table.bits import allow_only, set_bit
from vllm_structured_plugin.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

logger = logging.getLogger("vllm.structured_plugin")

_NO_ANSWER = "The model ended before its answer began"
_NO_CLOSER = f"{_NO_ANSWER}, and the reasoning parser has no marker to end reasoning with."
_NOT_OPENED = (
    "The model answered without reasoning, so the constraint never began. "
    "Turn thinking off for this request, or serve the model without a reasoning parser."
)
_NOT_CLOSED = f"{_NO_ANSWER}, and the reasoning parser did not take its own end marker."


def begin(
    manager: StructuredOutputManager, request: Request, vocabulary: Vocabulary
) -> ReasoningPhase | None:
    """None if the constraint holds from the first token."""
    structured = request.structured_output_request
    if manager.reasoner_cls is None or manager.enable_in_reasoning or structured.reasoning_ended:
        return None
    parser, prompt = manager._get_reasoner(request), request.prompt_token_ids or ()
    markers = markers_of(parser)
    is_reasoning = manager._get_constraint_bounds(request, ()).constraint_start > 0
    if markers.only_if_asked and markers.opener:
        is_reasoning = markers.opener.encode() in text_of(prompt, vocabulary)
    if markers.ends:
        structured.reasoner = EndsByText(parser, markers.ends, vocabulary)
        if structured.reasoner.is_at_end(prompt):
            is_reasoning = False
    structured.reasoning_ended = not is_reasoning
    if not is_reasoning:
        return None
    may_skip = markers.may_skip and not _is_open(markers, text_of(prompt, vocabulary))
    return ReasoningPhase(manager, markers._replace(may_skip=may_skip))


class ReasoningPhase:
    """It is passed its request in each call, since holding it would make a reference cycle."""

    def __init__(self, manager: StructuredOutputManager, markers: Markers) -> None:
        self.answer_tokens = 0  # that `finish_within_budget` keeps for the shortest answer
        self._manager = manager
        self._markers = markers
        self._closer = self._encode(markers.closer)
        opener = self._encode(markers.opener)
        # The tokens that must come next. Granite's parser sees no reasoning without its opener.
        self._forced = opener if markers.only_if_asked else []
        # Until the first token, for a model that may skip reasoning: those that do not skip it.
        self._first_markers: list[int] = []
        if markers.may_skip and len(opener) == len(self._closer) == 1:
            self._first_markers = opener + self._closer
        self._is_closing = False

    def tokens_needed(self) -> int:
        """By the shortest reasoning."""
        if not self._closer:
            reason = '"finish_within_budget" cannot end this model\'s reasoning. Set it to false.'
            raise refusal("unsupported", reason)
        opener_tokens = 1 if self._first_markers else len(self._forced)
        return opener_tokens + len(self._closer)

    def plan(self, request: Request, cursor: Cursor, drafts: Sequence[int]) -> Reasoning | None:
        """Where among this step's drafts the constraint begins."""
        try:
            first_fed, first_masked = self._bounds(request, strip_speculative_padding(drafts))
            return Reasoning(first_fed, first_masked, self._manager._masked_reasoning_ends(request))
        except Exception as error:
            _parser_failed(cursor, error)
            return None

    def narrow(
        self,
        request: Request,
        cursor: Cursor,
        drafts: Sequence[int],
        buffer: Buffer,
        rows: range,
    ) -> None:
        """Restrict the rows that the constraint does not mask, as the markers require."""
        reasoner, forced = request.structured_output_request.reasoner, self._forced
        for position, (row, draft) in enumerate(zip(rows, (*drafts, -1), strict=False)):
            if self._first_markers and position == 0:
                cursor.fill(buffer.edit(row))
                for token in self._first_markers:
                    set_bit(buffer.edit(row), token, True)
                continue
            if not forced and self._is_out_of_tokens(cursor.tokens_left - position):
                forced = self._closer
            if forced:
                allow_only(buffer.edit(row), forced[:1])
                if draft != forced[0]:
                    return
                forced = forced[1:]
                continue
            if isinstance(reasoner, EndsByText):
                for token in reasoner.overshooting(request.all_token_ids, drafts[:position]):
                    set_bit(buffer.edit(row), token, False)
            if is_early_end(draft, cursor):
                forced = self._closer

    def accept(self, request: Request, cursor: Cursor, tokens: list[int]) -> bool:
        """Take the request's latest tokens. Sets `reasoning_ended` if reasoning ends in them."""
        try:
            first_fed, _ = self._bounds(request, tokens, committed=True)
        except Exception as error:
            _parser_failed(cursor, error)
            return False
        self._first_markers = []
        for count, token in enumerate(tokens[:first_fed], 1):
            if not self._take(request, cursor, token, is_last=count == first_fed):
                return False
        if first_fed > len(tokens):
            return True
        request.structured_output_request.reasoning_ended = True
        return cursor.accept(tokens[first_fed:])

    def _bounds(
        self, request: Request, tokens: Sequence[int], *, committed: bool = False
    ) -> tuple[int, int]:
        """Of these tokens, the first that the constraint sees, and the first that it masks."""
        if self._first_markers and tokens and tokens[0] not in self._first_markers:
            return 0, 1
        first_fed, first_masked = self._manager._get_constraint_bounds(request, tokens, committed)
        return first_fed, first_masked

    def _take(self, request: Request, cursor: Cursor, token: int, *, is_last: bool) -> bool:
        if not self._forced and self._is_out_of_tokens(cursor.tokens_left):
            self._close(request, cursor)
        if self.answer_tokens:
            cursor.tokens_left -= 1
        if self._forced:
            expected, *self._forced = self._forced
            if token != expected:
                return False
            if self._is_closing and not (self._forced or is_last):
                cursor.failure = cursor.failure or _NOT_CLOSED
        elif not is_last and is_early_end(token, cursor):
            self._close(request, cursor)
        return not cursor.failure

    def _is_out_of_tokens(self, tokens_left: int) -> bool:
        return bool(self.answer_tokens) and tokens_left <= self.answer_tokens + len(self._closer)

    def _close(self, request: Request, cursor: Cursor) -> None:
        if not self._closer:
            cursor.failure = _NO_CLOSER
        elif self._markers.needs_opener:
            # The latest token is left out, as it may be a closer that the budget has forced.
            text = text_of(request.all_token_ids[:-1], cursor.vocabulary)
            if not _is_open(self._markers, text):
                cursor.failure = _NOT_OPENED
        self._forced = self._closer
        self._is_closing = True

    def _encode(self, marker: str | None) -> list[int]:
        if not marker:
            return []
        return list(self._manager.tokenizer.encode(marker, add_special_tokens=False))


def _is_open(markers: Markers, text: bytes) -> bool:
    """Whether the latest marker in the text is an opener."""
    if not (markers.opener and markers.closer):
        return True
    return text.rfind(markers.opener.encode()) > text.rfind(markers.closer.encode())


def is_early_end(token: int, cursor: Cursor) -> bool:
    """If the constraint allows an empty answer, an end token is simply the end."""
    return token in cursor.ends and token in cursor.vocabulary.special and not cursor.is_complete


def _parser_failed(cursor: Cursor, error: Exception) -> None:
    """Raising it would end the engine."""
    logger.error("The reasoning parser failed.", exc_info=error)
    cursor.failure = f"The reasoning parser failed with {type(error).__name__}."
