"""Extends the state that vLLM's output processor keeps of each request, to edit its outputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vllm.exceptions import GenerationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.output_processor import RequestState

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.frontend.streams import sampling_masks
from vllm_structured_plugin.integration.frontend.streams.detokenizer import AlignedDetokenizer
from vllm_structured_plugin.integration.frontend.streams.early_stops import (
    EarlyStops,
    remove_logprobs,
)
from vllm_structured_plugin.integration.frontend.streams.edits import Edits
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.runtime.dropping.dropper import Drops, Position

if TYPE_CHECKING:
    import torch
    from vllm.outputs import CompletionOutput, PoolingRequestOutput, RequestOutput
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest


class _Turn(NamedTuple):
    """Streaming input has several turns, each with its own parameters. Other requests have one."""

    is_constrained: bool = False
    stop_tokens: frozenset[int] = frozenset()  # the tokens that would end it, if it is constrained

    @classmethod
    def of(cls, params: SamplingParams | None) -> _Turn:
        if params is None or params.structured_outputs is None:
            return cls()
        if params.structured_outputs._backend != BACKEND:
            return cls()
        # With `ignore_eos`, a stop token in the text is what the client asked for.
        stop_tokens = params.stop_token_ids if params.ignore_eos else params.all_stop_token_ids
        return cls(is_constrained=True, stop_tokens=frozenset(stop_tokens or ()))


@patching.replaces(patch_points.REQUEST_STATE)
class PluginRequestState(RequestState):
    """Every request in the process gets this state, though most only pass through it.

    Each method names just the parameters that it reads, and passes on whatever else vLLM gives it.
    """

    _turn: _Turn
    _next_turns: deque[_Turn]  # only with streaming input; in step with vLLM's queue of updates
    _aligned: AlignedDetokenizer | None = None  # if set, it is `self.detokenizer` too
    _tokens_sent = 0  # in the chunks that `_aligned` has cut
    _held_masks: Sequence[list[int]] = ()  # the sampling masks of the tokens after those
    _early_stops: EarlyStops | None = None  # if the text would show them
    _stops_removed = 0  # the engine core still counts those tokens
    _edits: Edits | None = None  # if it may have repeats

    @classmethod
    def from_new_request(
        cls,
        tokenizer: TokenizerLike | None,
        request: EngineCoreRequest,
        *args: object,
        **kwargs: object,
    ) -> PluginRequestState:
        state = super().from_new_request(tokenizer, request, *args, **kwargs)  # type: ignore[arg-type]
        assert isinstance(state, PluginRequestState)
        state._start(request, tokenizer)
        return state

    def _start(self, request: EngineCoreRequest, tokenizer: TokenizerLike | None) -> None:
        params = request.sampling_params
        self._turn = _Turn.of(params)
        if request.resumable:
            self._next_turns = deque()
        detokenizer = self.detokenizer
        dropped_by = messages.dropped_by(params) if params else None
        if dropped_by:
            self._edits = Edits(is_for_derender=dropped_by == messages.BY_DERENDER)
        if params is None or tokenizer is None:
            return
        if not isinstance(detokenizer, BaseIncrementalDetokenizer):
            return  # the client wants no text

        is_constrained = self._turn.is_constrained
        hidden = messages.hidden_tokens(params) if is_constrained else []
        wants_alignment = is_constrained or messages.asks_for_alignment(params)
        # Otherwise nothing is held back, and vLLM's chunks are aligned as they are.
        if hidden or dropped_by or (wants_alignment and detokenizer.stop):
            self._aligned = AlignedDetokenizer(detokenizer, hidden, is_constrained=is_constrained)
            self.detokenizer = self._aligned

        shows_stop_tokens = not (hidden or params.skip_special_tokens)
        may_be_constrained = is_constrained or request.resumable  # in this turn or a later one
        if shows_stop_tokens and may_be_constrained:
            self._early_stops = EarlyStops(tokenizer, detokenizer)

    def queue_turn(self, params: SamplingParams | None) -> None:
        self._next_turns.append(_Turn.of(params))

    def apply_streaming_update(self, *args: object, **kwargs: object) -> None:
        super().apply_streaming_update(*args, **kwargs)  # type: ignore[arg-type]
        if self._next_turns:  # none are queued if the feature is lost
            self._turn = self._next_turns.popleft()

    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: torch.Tensor | None,
        finish_reason: FinishReason | None,
        stop_reason: int | str | None,
        *args: object,
        **kwargs: object,
    ) -> RequestOutput | PoolingRequestOutput | None:
        """Make a step's output. The detokenizer and the logprobs have the new tokens by now."""
        is_running = finish_reason is None
        has_failed = finish_reason == FinishReason.ERROR and self._turn.is_constrained
        if has_failed and stop_reason and self.queue:
            # The engine core gives the cause there. vLLM would say only "Internal server error".
            self.queue.put(GenerationError(str(stop_reason)))
            return None

        is_silent = False
        if self._early_stops and not self._turn.stop_tokens.isdisjoint(new_token_ids):
            new_token_ids = self._without_early_stop(
                self._early_stops, new_token_ids, finish_reason
            )
            is_silent = not new_token_ids

        if self._turn.is_constrained and (stop_reason or self._aligned or not is_running):
            update = messages.unpack(stop_reason)
            self._apply(update)
            stop_reason = update.stop_reason
            if update.is_cut_short:  # only now, since the detokenizer has to know of a stop token
                finish_reason = FinishReason.LENGTH
        if self._aligned and self._is_delta:
            is_silent |= self._aligned.tokens_safe_to_send() <= self._tokens_sent
        if is_running and is_silent:
            return None

        return super().make_request_output(
            new_token_ids,
            pooling_output,
            finish_reason,
            stop_reason,
            *args,  # type: ignore[arg-type]
            **kwargs,  # type: ignore[arg-type]
        )

    def _apply(self, update: messages.TextUpdate) -> None:
        """Change the text as the engine core says."""
        cuts, edits = update.drops or Drops()
        removed = self._stops_removed
        if self._edits:
            self._edits.add((index - removed, kept) for index, kept in edits)
        if aligned := self._aligned:
            certain = None if update.certain_tokens is None else update.certain_tokens - removed
            aligned.drop(
                ((self._shifted(start), self._shifted(end)) for start, end in cuts), certain
            )
            if update.hit:
                aligned.cut_at(update.hit)

    def _shifted(self, position: Position) -> Position:
        return position._replace(tokens=position.tokens - self._stops_removed)

    def _without_early_stop(
        self, early_stops: EarlyStops, new_tokens: list[int], finish_reason: FinishReason | None
    ) -> list[int]:
        if self.routed_experts_chunks or self.sampling_mask_chunks:
            return new_tokens  # these have an entry for each token that the model saw
        from_end = early_stops.find(new_tokens, finish_reason, self._turn.stop_tokens)
        if from_end is None:
            return new_tokens
        kept = new_tokens.copy()
        index = early_stops.detokenizer.num_output_tokens() + from_end
        characters = early_stops.remove(kept.pop(from_end), from_end)
        if self._aligned:
            self._aligned.forget_token(index, characters)
        if self.logprobs_processor:
            remove_logprobs(self.logprobs_processor, index)
        self._stops_removed += 1
        return kept

    def _new_completion_output(
        self,
        token_ids: list[int],
        finish_reason: FinishReason | None,
        *args: object,
        **kwargs: object,
    ) -> CompletionOutput:
        """Give an aligned chunk the tokens that are safe to send, with their text and logprobs."""
        aligned = self._aligned
        if not (aligned and self._is_delta):
            output = super()._new_completion_output(token_ids, finish_reason, *args, **kwargs)  # type: ignore[arg-type]
            if self._edits:
                self._edits.add_to_whole(output)
            return output

        output = super()._new_completion_output([], finish_reason, *args, **kwargs)  # type: ignore[arg-type]
        logprobs = self.logprobs_processor.logprobs if self.logprobs_processor else None
        first = self._tokens_sent
        if finish_reason is None:
            end = aligned.tokens_safe_to_send()
            output.text = aligned.text_of(first, end)
        else:
            # Logprobs spell their tokens, and would show the rest of a stop string.
            end = aligned.tokens_up_to_cut() if logprobs else aligned.num_output_tokens()
            output.text = aligned.text_of(first, None)
        output.token_ids = aligned.output_token_ids[first:end]
        if self._edits:
            will_merge = self.queue is not None and self.queue.output is not None
            self._edits.add_to_chunk(output, first, will_merge=will_merge)
        output.logprobs = logprobs[first:end] if logprobs else logprobs
        has_masks = getattr(output, "sampling_mask", None) or self._held_masks
        if has_masks and installation.loss_of(features.SAMPLING_MASKS) is None:
            self._held_masks = sampling_masks.send_first(output, end - first, self._held_masks)
        self._tokens_sent = end
        return output

    @property
    def _is_delta(self) -> bool:
        return self.output_kind == RequestOutputKind.DELTA
