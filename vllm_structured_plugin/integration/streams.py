"""The front end's side of an output: where its text is cut, and how it is split into chunks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection
from typing import Any

from vllm.exceptions import GenerationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason, output_processor

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.integration import seams, verdicts
from vllm_structured_plugin.masks.stop_strings import Hit
from vllm_structured_plugin.vocabulary import Vocabulary

_ALIGN = f"_{BACKEND}_align"
_HIDDEN = f"_{BACKEND}_hidden"
_STATE = "vllm.v1.engine.output_processor:RequestState"


def install() -> None:
    seams.require(f"{_STATE}.from_new_request", "tokenizer", "request")
    seams.require(
        f"{_STATE}.make_request_output",
        *("self", "new_token_ids", "pooling_output", "finish_reason", "stop_reason"),
    )
    seams.require(
        f"{_STATE}._new_completion_output", "self", "token_ids", "finish_reason", "stop_reason"
    )
    detokenizer = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"
    seams.require(f"{detokenizer}.update", "self", "new_token_ids", "stop_terminated")
    output_processor.RequestState = _AlignedState


def ask_for_alignment(params: Any) -> None:
    params.extra_args = {**(params.extra_args or {}), _ALIGN: True}


def show_special_tokens(params: Any, vocabulary: Vocabulary) -> None:
    """All but the end tokens, which the client did not ask to see."""
    if params.skip_special_tokens:
        params.skip_special_tokens = params.spaces_between_special_tokens = False
        hidden = sorted(params.all_stop_token_ids & vocabulary.special)
        params.extra_args = {**(params.extra_args or {}), _HIDDEN: hidden}


class _Text:
    """Stands in for a request's detokenizer, and notes where the text of each token ends."""

    def __init__(self, detokenizer: Any, hidden: Collection[int], *, constrained: bool) -> None:
        self.ends = [0]
        self._inner = detokenizer
        self._hidden = hidden
        self._held_for = [] if detokenizer.include_stop_str_in_output else detokenizer.stop
        if constrained:  # only the engine knows whether a stop string counts
            detokenizer.stop = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        stop: str | None = None
        for count, token in enumerate(new_token_ids, 1):
            if token in self._hidden:
                self._inner.token_ids.append(token)
            else:
                stop = self._inner.update([token], stop_terminated and count == len(new_token_ids))
            self.ends.append(max(len(self._inner.output_text), self.ends[-1]))
            if stop:
                break
        return stop

    def cut(self, hit: Hit) -> None:
        inner = self._inner
        if not inner.include_stop_str_in_output:  # vLLM took the last token for a stop token
            inner.update([inner.token_ids.pop()], False)
        if hit.filler is not None:
            inner.update([hit.filler], False)
            inner.token_ids.pop()
            inner.output_text = inner.output_text[:-1]
        start = len(inner.output_text)
        for _ in range(hit.later + 1):
            start = inner.output_text.rfind(hit.stop, 0, start + len(hit.stop) - 1)
        if start >= 0:
            kept = len(hit.stop) if inner.include_stop_str_in_output else 0
            inner.output_text = inner.output_text[: start + kept]

    def settled_tokens(self) -> int:
        """How many tokens lie wholly before any tail that could become a stop string."""
        text = self._inner.output_text
        safe = len(text)
        for stop in self._held_for:
            start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            safe = safe if start < 0 else min(safe, start)
        return bisect_right(self.ends, safe) - 1


class _AlignedState(output_processor.RequestState):
    _text: _Text | None = None
    _sent = 0  # tokens

    @classmethod
    def from_new_request(cls, tokenizer: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        state = super().from_new_request(tokenizer, request, *args, **kwargs)
        params = request.sampling_params
        state._constrained = (
            getattr(params and params.structured_outputs, "_backend", "") == BACKEND
        )
        notes = (params and params.extra_args) or {}
        hidden = notes.get(_HIDDEN) if state._constrained else None
        hidden = hidden if isinstance(hidden, list) else []
        # Without stop strings nothing is held back, and vLLM's chunks are aligned as they are.
        stops = getattr(state.detokenizer, "stop", None)
        if stops is not None and (hidden or (stops and (state._constrained or _ALIGN in notes))):
            text = _Text(state.detokenizer, hidden, constrained=state._constrained)
            state.detokenizer = state._text = text
        return state

    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if finish_reason == FinishReason.ERROR and self._constrained and stop_reason and self.queue:
            self.queue.put(
                GenerationError(stop_reason)
            )  # vLLM would say only "Internal server error"
            return None
        if text := self._text:
            if verdict := verdicts.unpack(stop_reason):
                text.cut(verdict[0])
                stop_reason = verdict[1]
            if finish_reason is None and self._is_delta and text.settled_tokens() <= self._sent:
                return None
        return super().make_request_output(
            new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )

    @property
    def _is_delta(self) -> bool:
        return bool(self.output_kind == RequestOutputKind.DELTA)

    def _new_completion_output(
        self, token_ids: list[int], finish_reason: Any, stop_reason: Any
    ) -> Any:
        text = self._text
        if not (text and self._is_delta):
            return super()._new_completion_output(token_ids, finish_reason, stop_reason)
        logprobs, first = self.logprobs_processor.logprobs, self._sent
        if finish_reason is None:
            self._sent = text.settled_tokens()
        else:
            self._sent = text.num_output_tokens()
            if logprobs:  # leave out those that come after the one in which the stop string begins
                self._sent = min(self._sent, bisect_right(text.ends, len(text.output_text)))
        output = super()._new_completion_output([], finish_reason, stop_reason)
        end = text.ends[self._sent] if finish_reason is None else None
        output.text = text.output_text[text.ends[first] : end]
        output.token_ids = text.output_token_ids[first : self._sent]
        output.logprobs = logprobs and logprobs[first : self._sent]
        return output
