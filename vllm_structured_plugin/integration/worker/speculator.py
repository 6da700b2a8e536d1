"""The worker's side of the speculative method "grammar"."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_structured_plugin.drafts.drafter import Drafter, Output
from vllm_structured_plugin.integration.shared import (
    draft_note,
    requirements,
    selection,
    tokenizers,
)
from vllm_structured_plugin.integration.shared.markers import EndsByText, markers_of
from vllm_structured_plugin.table.table import Table


@dataclass
class _Request:
    output: Output
    seen: int  # of its tokens, prompt included
    reasoner: Any  # while it is reasoning
    history: list[int]  # likewise


class GrammarSpeculator(NgramGPUSpeculator):
    """vLLM's n-gram look-up runs first, on the device. Constrained requests then improve on it."""

    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        requirements.check(requirements.WORKER)
        super().__init__(vllm_config, device, req_states)
        options, model = selection.note(vllm_config), vllm_config.model_config
        self._tokenizer = cached_tokenizer_from_config(model_config=model)
        vocabulary = tokenizers.vocabulary(self._tokenizer, model.get_vocab_size())
        self._vocabulary = vocabulary
        table = Table(vocabulary, options.table_bytes // 2, options.mask_budget_ms)
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        self._drafter = Drafter(table, encode, self.num_speculative_steps)
        self._requests: dict[str, _Request] = {}
        self._window = torch.arange(-self.num_speculative_steps - 1, 0, device=device)
        config = vllm_config.structured_outputs_config
        if config.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(config.reasoning_parser_plugin)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """A resumed request is followed again from its first token, and so is a new turn."""
        self._requests.pop(new_req_data.req_id, None)
        if note := draft_note.read(new_req_data.sampling_params):
            reasoner, history = None, []
            if note.is_reasoning:
                name = self.vllm_config.structured_outputs_config.reasoning_parser
                parser = ReasoningParserManager.get_reasoning_parser(name)
                reasoner = parser(tokenizer=self._tokenizer, **(note.parser_arguments or {}))
                if ends := markers_of(reasoner).ends:
                    reasoner = EndsByText(reasoner, ends, self._vocabulary)
                history = list(new_req_data.prompt_token_ids or ())
            output = self._drafter.follow(note.program, note.ends)
            prompt = int(self.req_states.prompt_len.np[req_index])
            self._requests[new_req_data.req_id] = _Request(output, prompt, reasoner, history)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for key in finished_req_ids:
            self._requests.pop(key, None)

    def reset_state(self) -> None:
        self._drafter.forget()

    @torch.inference_mode()
    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        drafts = super().propose(input_batch, *args, **kwargs)
        if kwargs.get("dummy_run") or self._requests.keys().isdisjoint(input_batch.req_ids):
            return drafts
        slots, tokens = input_batch.idx_mapping.long(), self.req_states.all_token_ids.gpu
        lengths = self.req_states.total_len.gpu[slots].long()[:, None]
        latest = tokens[slots[:, None], (lengths + self._window).clamp(min=0)]
        # One copy to the host. The scheduler waits for these tokens too, before its next masks.
        rows = torch.cat((drafts, latest, slots[:, None], lengths), dim=1).tolist()
        width = self.num_speculative_steps
        for key, row in zip(input_batch.req_ids, rows, strict=False):
            if request := self._requests.get(key):
                *_, last, slot, length = row
                new = length - request.seen
                if new <= width + 1:
                    produced = row[-2 - new : -2]
                else:
                    produced = tokens[slot, request.seen : length].tolist()
                request.seen = length
                # Where look-up finds nothing, it repeats the last token.
                looked_up = [] if row[:width].count(last) == width else row[:width]
                if request.reasoner:
                    produced = _after_reasoning(request, produced)
                if not request.reasoner:
                    ours = self._drafter.draft(request.output, produced, looked_up)
                    row[: len(ours)] = ours
        drafts.copy_(torch.tensor([row[:width] for row in rows]), non_blocking=True)
        return drafts


def _after_reasoning(request: _Request, produced: list[int]) -> list[int]:
    for index, token in enumerate(produced):
        request.history.append(token)
        end = request.reasoner.find_reasoning_end([token])
        if (
            request.reasoner.is_reasoning_end_streaming(request.history, [token])
            if end is None
            else not end.offset
        ):
            request.reasoner, request.history = None, []
            return produced[index if end and end.implicit else index + 1 :]
    return []
