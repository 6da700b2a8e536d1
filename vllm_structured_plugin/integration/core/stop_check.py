"""Lets a stop token or a stop string end a request only where the constraint allows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm.v1.request import RequestStatus

from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.decoding.stop_strings import StopStrings
from vllm_structured_plugin.integration.core.reasoning import is_early_end
from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import Core

Feed = Callable[[Any, list[int]], bool]


def install() -> None:
    patching.wrap(Core.CHECK_STOP, _check_stop)


def _check_stop(stock: Callable[[Any, int], bool], request: Any, max_model_len: int) -> bool:
    structured = request.structured_output_request
    ending: Ending | None = getattr(structured and structured.grammar, "ending", None)
    if ending is None:
        return stock(request, max_model_len)
    return ending.check(stock, request, max_model_len)


class Ending:
    """The scheduler asks about each token before the manager hears of any, so this feeds them."""

    def __init__(self, params: Any, cursor: Cursor, feed: Feed) -> None:
        self.fed = 0  # of this step's tokens
        self.rejected = False
        self._params = params
        self._cursor = cursor
        self._feed = feed
        self._strings = StopStrings(params.stop, cursor) if params.stop else None

    @staticmethod
    def is_needed(params: Any, cursor: Cursor) -> bool:
        """Special end tokens need nothing here: the masks see to them."""
        return bool(params.stop) or not cursor.ends <= cursor.vocabulary.special

    def check(self, stock: Callable[[Any, int], bool], request: Any, max_model_len: int) -> bool:
        cursor, token = self._cursor, request.output_token_ids[-1]
        was_complete, index = cursor.is_complete, len(cursor.tokens)
        self.fed += 1
        if not self._feed(request, [token]):
            self.rejected = True
            return True
        status, stopped = request.status, stock(request, max_model_len)
        if stopped and request.status == RequestStatus.FINISHED_STOPPED:
            if was_complete or cursor.is_finished:
                return True
            stopped = request.num_tokens >= max_model_len
            stopped |= request.num_output_tokens >= request.max_tokens
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED if stopped else status
            request.stop_reason = None
        if is_early_end(token, cursor):  # it only ends reasoning, and is not in the text
            return stopped
        return self._hits_string(request, token, index) or stopped

    def _hits_string(self, request: Any, token: int, index: int) -> bool:
        cursor, params = self._cursor, self._params
        piece = cursor.vocabulary.pieces[token]
        hidden = params.skip_special_tokens and token in cursor.vocabulary.special
        if self._strings is None or hidden or not piece:
            return False
        self._strings.add(piece, index if len(cursor.tokens) > index else None)
        if request.num_output_tokens <= params.min_tokens or not (hit := self._strings.hit()):
            return False
        request.status = RequestStatus.FINISHED_STOPPED
        request.stop_reason = messages.pack(hit, steered=cursor.steered_at is not None)
        return True
