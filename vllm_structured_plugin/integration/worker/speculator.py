"""The worker's side of the speculative method "grammar"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_structured_plugin.drafts.drafter import Drafter, Output
from vllm_structured_plugin.integration.shared import (
    messages,
    requirements,
    selection,
    tokenizers,
)
from vllm_structured_plugin.integration.shared.parser_guard import guarded
from vllm_structured_plugin.integration.worker.reasoning import ReasoningFollower
from vllm_structured_plugin.json_types import JsonObject
from vllm_structured_plugin.table.table import Table

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.dp_utils import DPSyncState
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.states import RequestState


@dataclass
class _Request:
    output: Output
    seen: int  # of its tokens, prompt included
    reasoning: ReasoningFollower | None = None  # until reasoning ends


class GrammarSpeculator(NgramGPUSpeculator):
    """vLLM's n-gram look-up runs first, on the device. Constrained requests then improve on it."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        requirements.check(requirements.DRAFTER)
        requirements.check_loaded_classes()
        super().__init__(vllm_config, device, req_states)
        options = selection.register_engine(vllm_config)
        model_config = vllm_config.model_config
        self._tokenizer = cached_tokenizer_from_config(model_config=model_config)
        self._vocabulary = tokenizers.vocabulary(self._tokenizer, model_config.get_vocab_size())
        # It holds states but no masks, so it needs less than the core's.
        table = Table(self._vocabulary, options.table_bytes // 2, options.mask_budget_ms)
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        self._drafter = Drafter(table, encode, self.num_speculative_steps)
        self._requests: dict[str, _Request] = {}
        # A step adds at most its drafts and one token: their offsets from a sequence's end.
        self._latest_offsets = torch.arange(-self.num_speculative_steps - 1, 0, device=device)
        config = vllm_config.structured_outputs_config
        if config.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(config.reasoning_parser_plugin)

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        """A resumed request is followed again from its first token, and so is a new turn."""
        self._requests.pop(new_req_data.req_id, None)
        drafting = messages.read_drafting(new_req_data.sampling_params)
        if drafting is None:
            return
        output = self._drafter.follow(drafting.program, drafting.ends)
        request = _Request(output, seen=int(self.req_states.prompt_len.np[req_index]))
        if drafting.is_reasoning:
            prompt = new_req_data.prompt_token_ids or ()
            request.reasoning = guarded(
                output.cursor, self._follow_reasoning, prompt, drafting.parser_arguments
            )
        self._requests[new_req_data.req_id] = request

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in finished_req_ids:
            self._requests.pop(request_id, None)

    def reset_state(self) -> None:
        self._drafter.forget()

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        drafts = super().propose(
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            num_rejected,
            last_sampled,
            next_prefill_tokens,
            temperature,
            seeds,
            dp_sync_state,
            dummy_run,
            skip_attn_for_dummy_run,
            mm_inputs,
            is_profile,
            num_speculative_tokens,
        )
        if not dummy_run and not self._requests.keys().isdisjoint(input_batch.req_ids):
            self._improve(drafts, input_batch)
        return drafts

    def _improve(self, drafts: torch.Tensor, input_batch: InputBatch) -> None:
        width = self.num_speculative_steps
        all_tokens = self.req_states.all_token_ids.gpu
        slots = input_batch.idx_mapping.long()[:, None]
        lengths = self.req_states.total_len.gpu[slots].long()
        latest_tokens = all_tokens[slots, (lengths + self._latest_offsets).clamp(min=0)]
        # One copy to the host. The scheduler waits for these tokens too, before its next masks.
        lines = torch.cat((slots, lengths, latest_tokens, drafts), dim=1).tolist()

        improved = [line[-width:] for line in lines]
        for request_id, line, looked_up in zip(input_batch.req_ids, lines, improved, strict=False):
            request = self._requests.get(request_id)
            if request is None:
                continue
            slot, length, *latest = line[:-width]
            unseen = length - request.seen
            if unseen <= len(latest):
                produced = latest[len(latest) - unseen :]
            else:
                produced = all_tokens[slot, request.seen : length].tolist()
            request.seen = length
            # Where look-up finds nothing, it repeats the last token.
            found_nothing = looked_up.count(latest[-1]) == width
            ours = self._draft(request, produced, [] if found_nothing else looked_up)
            looked_up[: len(ours)] = ours
        drafts.copy_(torch.tensor(improved), non_blocking=True)

    def _draft(self, request: _Request, produced: list[int], looked_up: list[int]) -> list[int]:
        cursor = request.output.cursor
        if request.reasoning and not cursor.failure:
            answer = guarded(cursor, request.reasoning.answer_in, produced)
            if answer is None:
                return looked_up
            request.reasoning = None
            produced = answer
        return self._drafter.draft(request.output, produced, looked_up)

    def _follow_reasoning(
        self, prompt: Sequence[int], parser_arguments: JsonObject | None
    ) -> ReasoningFollower:
        name = self.vllm_config.structured_outputs_config.reasoning_parser
        parser_class = ReasoningParserManager.get_reasoning_parser(name)
        parser = parser_class(tokenizer=self._tokenizer, **(parser_arguments or {}))
        return ReasoningFollower(parser, prompt, self._vocabulary)
