"""The front end's side of an output: where its text is cut, and how it is split into chunks."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.exceptions import GenerationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason, output_processor

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.decoding.stop_strings import Hit
from vllm_structured_plugin.integration.shared import messages, patching
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest

_ALIGN = f"_{BACKEND}_align"
_HIDDEN = f"_{BACKEND}_hidden"


def install() -> None:
    patching.wrap(FrontEnd.QUEUE_TURN, _queue_turn)
    patching.check(FrontEnd.REQUEST_STATE)
    output_processor.RequestState = _AlignedState


def ask_for_alignment(params: Any) -> None:
    params.extra_args = {**(params.extra_args or {}), _ALIGN: True}


def show_special_tokens(params: Any, vocabulary: Vocabulary) -> None:
    """All but the end tokens, which the client did not ask to see."""
    if params.skip_special_tokens:
        params.skip_special_tokens = params.spaces_between_special_tokens = False
        hidden = sorted(params.all_stop_token_ids & vocabulary.special)
        params.extra_args = {**(params.extra_args or {}), _HIDDEN: hidden}


class _Turn(NamedTuple):
    """Streaming input has several turns, each with its own parameters. Other requests have one."""

    is_constrained: bool
    ends: frozenset[int]  # the tokens that would end it, if it is constrained

    @classmethod
    def of(cls, params: SamplingParams | None) -> _Turn:
        if params is None or getattr(params.structured_outputs, "_backend", "") != BACKEND:
            return cls(False, frozenset())
        # With `ignore_eos`, an end token in the text is what the client asked for.
        ends = params.stop_token_ids if params.ignore_eos else params.all_stop_token_ids
        return cls(True, frozenset(ends))


def _queue_turn(
    stock: Callable[..., None],
    processor: output_processor.OutputProcessor,
    state: output_processor.RequestState,
    request: EngineCoreRequest,
    prompt: str | None,
) -> None:
    if request.resumable and isinstance(state, _AlignedState):
        state.next_turns.append(_Turn.of(request.sampling_params))
    stock(processor, state, request, prompt)


class _Text:
    """Stands in for a request's detokenizer, and notes where the text of each token ends."""

    def __init__(self, detokenizer: Any, hidden: Collection[int], *, constrained: bool) -> None:
        self.ends = [0]
        self.inner = detokenizer
        self._hidden = hidden
        self._held_for = [] if detokenizer.include_stop_str_in_output else detokenizer.stop
        if constrained:  # only the engine knows whether a stop string counts
            detokenizer.stop = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        stop: str | None = None
        for count, token in enumerate(new_token_ids, 1):
            if token in self._hidden:
                self.inner.token_ids.append(token)
            else:
                stop = self.inner.update([token], stop_terminated and count == len(new_token_ids))
            self.ends.append(max(len(self.inner.output_text), self.ends[-1]))
            if stop:
                break
        return stop

    def cut(self, hit: Hit) -> None:
        inner = self.inner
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

    def forget(self, index: int, characters: int) -> None:
        """That token, and that much text, have been taken out of the output."""
        self.ends[index + 1 :] = [end - characters for end in self.ends[index + 2 :]]

    def settled_tokens(self) -> int:
        """How many tokens lie wholly before any tail that could become a stop string."""
        text = self.inner.output_text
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
    _tokenizer: TokenizerLike | None = None  # if the text shows end tokens
    _turn: _Turn
    next_turns: deque[_Turn]

    @classmethod
    def from_new_request(cls, tokenizer: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        state = super().from_new_request(tokenizer, request, *args, **kwargs)
        params = request.sampling_params
        state._turn = _Turn.of(params)
        if request.resumable:
            state.next_turns = deque()
        constrained = state._turn.is_constrained
        notes = (params and params.extra_args) or {}
        hidden = notes.get(_HIDDEN) if constrained else None
        hidden = hidden if isinstance(hidden, list) else []
        # Without stop strings nothing is held back, and vLLM's chunks are aligned as they are.
        stops = getattr(state.detokenizer, "stop", None)
        if stops is not None and (hidden or (stops and (constrained or _ALIGN in notes))):
            text = _Text(state.detokenizer, hidden, constrained=constrained)
            state.detokenizer = state._text = text
        shows_ends = stops is not None and not (hidden or params.skip_special_tokens)
        if shows_ends and (constrained or request.resumable):
            state._tokenizer = tokenizer
        return state

    def apply_streaming_update(self, update: output_processor.StreamingUpdate) -> None:
        super().apply_streaming_update(update)
        self._turn = self.next_turns.popleft()

    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_failed = finish_reason == FinishReason.ERROR and self._turn.is_constrained
        if is_failed and stop_reason and self.queue:
            # vLLM would say only "Internal server error".
            self.queue.put(GenerationError(stop_reason))
            return None
        if self._tokenizer is not None and not self._turn.ends.isdisjoint(new_token_ids):
            new_token_ids = self._without_early_end(new_token_ids, finish_reason)
            if not new_token_ids and finish_reason is None:
                return None
        if text := self._text:
            if verdict := messages.unpack(stop_reason):
                text.cut(verdict[0])
                stop_reason = verdict[1]
            if finish_reason is None and self._is_delta and text.settled_tokens() <= self._sent:
                return None
        return super().make_request_output(
            new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )

    def _without_early_end(self, tokens: list[int], finish: FinishReason | None) -> list[int]:
        """Take out an end token that only ended reasoning.

        Its id goes with its text, since vLLM's parsers wait for the text of an id that they see.
        """
        assert self._tokenizer is not None
        if self.routed_experts_chunks or self.sampling_mask_chunks:
            return tokens  # these have an entry for each token that the model saw
        decode = self._tokenizer.decode
        passed = tokens[:-1] if finish == FinishReason.STOP else tokens
        for offset, token in enumerate(passed):
            is_special = token in self._turn.ends and not decode([token], skip_special_tokens=True)
            if is_special:
                self._remove(len(tokens) - offset, decode([token], skip_special_tokens=False))
                return tokens[:offset] + tokens[offset + 1 :]
        return tokens

    def _remove(self, from_end: int, spelling: str) -> None:
        detokenizer = self._text.inner if self._text else self.detokenizer
        index = detokenizer.num_output_tokens() - from_end
        text = detokenizer.output_text
        # With `include_stop_str_in_output`, the same token may also end the text, and stays there.
        searched = text if from_end == 1 else text.removesuffix(spelling)
        if (start := searched.rfind(spelling)) >= 0:
            detokenizer.output_text = text[:start] + text[start + len(spelling) :]
        del detokenizer.token_ids[-from_end]
        if self._text:
            self._text.forget(index, len(text) - len(detokenizer.output_text))
        if logprobs := self.logprobs_processor.logprobs:
            kept = self.logprobs_processor.logprobs = logprobs[:index]
            for entry in logprobs[index + 1 :]:  # flat logprobs can only be appended to
                kept.append(entry)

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
