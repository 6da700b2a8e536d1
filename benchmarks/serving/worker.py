"""A worker that runs no model. It plays known outputs, at the pace of a modelled GPU.

Its start-up is the CPU engine's, so the plugin's handshake is the real one. So is the staging of
masks. A call takes as long as its launches would, and an output is ready when the GPU would be.
"""

import time

import numpy as np
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)

from benchmarks.serving import gpu, sampler
from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.drafting.walker import packed
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.integration.cpu_engine.worker import InterpretedWorker
from vllm_structured_plugin.integration.shared.messages import StepMessage
from vllm_structured_plugin.integration.worker import masks
from vllm_structured_plugin.integration.worker.drafts import token_spellings

SCRIPT = "script"  # the key of a request's output in its `extra_args`


def sleep_until(moment):
    if (seconds := moment - time.perf_counter()) > 0:
        time.sleep(seconds)


class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self._output = output
        self._ready_at = ready_at

    def get_output(self):
        sleep_until(self._ready_at)
        return self._output

    def get_kv_connector_output(self):
        return None


class StandIn(InterpretedWorker):
    def simulate(self, model_name):
        config = self.vllm_config
        self._model = gpu.MODELS[model_name]
        self._vocabulary_size = config.model_config.get_vocab_size()
        self._stride = 1 + config.num_speculative_tokens
        self._graph_requests = config.get_decode_cudagraph_query_lens(self._stride)
        self._free_at = 0.0  # when the GPU will have done all that was launched
        self._work = []  # the start and the end of each piece, and the drafts that it verified
        self._checked = self._forbidden = 0

        slots = 2 * config.scheduler_config.max_num_seqs  # the worker hears late of an end
        self._free_slots = list(range(slots))
        self._slots = {}  # by request id
        self._prompts_left = {}  # likewise, in tokens
        self._scripts = np.zeros((slots, config.model_config.max_model_len), np.int32)
        self._positions = np.zeros(slots, np.int64)
        self._script_ends = np.zeros(slots, np.int64)
        self._drafts = np.zeros((slots, self._stride - 1), np.int32)
        self._draft_count = 0  # of the latest proposal
        self._staging = np.ones((slots, (self._vocabulary_size + 31) // 32), np.int32)
        self._automaton = np.zeros(records.AUTOMATON_WORDS, np.int32)
        self._automaton[: len(records.NOWHERE_RECORD)] = records.NOWHERE_RECORD
        self._spellings = packed(token_spellings(self.model_runner)).numpy()

    def report(self, start, end):
        """Return a span's busy seconds and drafts, and the tokens checked and forbidden so far."""
        starts, ends, drafts = np.array(self._work).T
        self._work.clear()
        busy = np.clip(ends, start, end) - np.clip(starts, start, end)
        drafted = drafts[(start <= ends) & (ends < end)]
        return float(busy.sum()), int(drafted.sum()), self._checked, self._forbidden

    def execute_model(self, scheduler_output):
        called_at = time.perf_counter()
        self._update_requests(scheduler_output)
        tokens = scheduler_output.total_num_scheduled_tokens
        if not tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._step = scheduler_output

        requests = len(scheduler_output.num_scheduled_tokens)
        widths = set(scheduler_output.num_scheduled_tokens.values())
        is_one_graph = (
            len(widths) == 1
            and requests <= self._graph_requests.get(min(widths), 0)
            and tokens <= gpu.MAX_GRAPH_TOKENS
        )
        launched_at = called_at + gpu.FORWARD_LAUNCH_SECONDS + gpu.REQUEST_LAUNCH_SECONDS * requests
        self._run(launched_at, self._model.forward_seconds(requests, tokens))
        if not is_one_graph:
            launched_at += gpu.LAYER_LAUNCH_SECONDS * self._model.layers
        sleep_until(launched_at)
        return None

    def sample_tokens(self, grammar_output):
        sent = grammar_output and grammar_output.grammar_bitmask
        draft_update = sent.draft_update if isinstance(sent, StepMessage) else None
        constrained = grammar_output.structured_output_request_ids if grammar_output else []
        staged = self._stage(sent.masks if draft_update else sent, len(constrained))

        # The rest stands for launches, and takes their time instead of its own.
        called_at = time.perf_counter()
        step = self._step
        request_ids = self._sampling(step.num_scheduled_tokens)
        slots = np.array([self._slots[request_id] for request_id in request_ids], np.int64)
        verified = step.scheduled_spec_decode_tokens
        draft_counts = np.array([len(verified.get(key, ())) for key in request_ids], np.int64)
        starts = self._positions[slots]
        counts = np.zeros_like(slots)
        sampler.sample(self._scripts, self._positions, slots, self._drafts, draft_counts, counts)

        numbers = {request_id: number for number, request_id in enumerate(constrained)}
        numbered = np.array([numbers.get(request_id, -1) for request_id in request_ids], np.int64)
        if staged:
            self._check(slots, starts, numbered, *staged)
        self._draft_count = step.num_spec_tokens_to_schedule
        if self._draft_count or draft_update:
            self._propose(slots, starts, numbered, draft_update)

        tokens = self._scripts[slots[:, None], starts[:, None] + np.arange(self._stride)].tolist()
        sampled = [line[:count] for line, count in zip(tokens, counts.tolist(), strict=True)]
        in_prompt = list(self._prompts_left.keys() & step.num_scheduled_tokens.keys())
        output = ModelRunnerOutput(request_ids + in_prompt, sampled + [[] for _ in in_prompt])

        launched_at = called_at + gpu.SAMPLE_LAUNCH_SECONDS
        if self._draft_count or verified:
            launched_at += gpu.DRAFTS_LAUNCH_SECONDS
        drafts = int(draft_counts.sum())
        self._run(
            launched_at, gpu.sample_seconds(len(slots) + drafts, self._vocabulary_size), drafts
        )
        sleep_until(launched_at)
        return PendingOutput(output, self._free_at)

    def take_draft_token_ids(self):
        request_ids = list(self._step.scheduled_spec_decode_tokens)
        drafts = self._drafts[:, : self._draft_count]
        return DraftTokenIds(
            request_ids, [drafts[self._slots[key]].tolist() for key in request_ids]
        )

    def _run(self, launched_at, seconds, drafts=0):
        start = max(launched_at, self._free_at)
        self._free_at = start + seconds
        self._work.append((start, self._free_at, drafts))

    def _update_requests(self, scheduler_output):
        assert not scheduler_output.preempted_req_ids, "the cache is too small"
        for request_id in scheduler_output.finished_req_ids & self._slots.keys():
            self._free_slots.append(self._slots.pop(request_id))
            self._prompts_left.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            slot = self._slots[new.req_id] = self._free_slots.pop()
            script = new.prompt_token_ids + new.sampling_params.extra_args[SCRIPT]
            self._scripts[slot, : len(script)] = script
            self._script_ends[slot] = len(script)
            self._positions[slot] = self._prompts_left[new.req_id] = len(new.prompt_token_ids)

    def _sampling(self, scheduled):
        """Return the requests that get a token, since all of their prompt has now been read."""
        for request_id in self._prompts_left.keys() & scheduled.keys():
            self._prompts_left[request_id] -= scheduled[request_id]
            if not self._prompts_left[request_id]:
                del self._prompts_left[request_id]
        return [request_id for request_id in scheduled if request_id not in self._prompts_left]

    def _stage(self, sent, requests):
        """Copy the masks as a real worker does. Return their ids, the table and the whole rows."""
        if sent is None:
            return None
        if isinstance(sent, MaskStep):
            table = masks.table_of(self.model_runner)
            table.install(sent)
            table.stage(sent.ids, list(range(requests)))
            return sent.ids, table.words.numpy(), sent.own_rows
        rows = self._staging[: len(sent)]
        rows[:] = sent
        return ~np.arange(len(rows), dtype=np.int32), self._automaton, rows

    def _check(self, slots, starts, numbered, ids, table, rows):
        first_rows = np.where(numbered < 0, sampler.NO_ROW, numbered * self._stride)
        ends = np.minimum(self._positions[slots], self._script_ends[slots])
        self._checked += int(np.maximum(ends - starts, 0)[numbered >= 0].sum())
        self._forbidden += sampler.count_forbidden(
            self._scripts, starts, ends, slots, first_rows, ids, table, rows
        )

    def _propose(self, slots, starts, numbered, update):
        nodes = np.full(len(slots), records.NOWHERE, np.int32)
        if update:
            self._automaton[update.start : update.end] = update.new_words
            addresses, words = update.changes
            self._automaton[addresses] = words
            nodes[numbered >= 0] = update.nodes[numbered[numbered >= 0]]
        sampler.propose(
            self._scripts,
            starts,
            self._positions,
            slots,
            nodes,
            self._automaton,
            self._spellings,
            self._drafts,
        )
