"""vLLM's real input processor, scheduler and output processor, around a model that is a script."""

import copy
import itertools
import time
from collections import deque
from typing import NamedTuple

import numpy as np
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput, SamplingMaskLists
from vllm.v1.request import Request

from harness.text import allowed
from tests.support.with_vllm import vllm_versions
from vllm_structured_plugin.runtime.table.bits import allows

_BLOCK_SIZE = 16
_BLOCKS = 256
_NO_DRAFT = -1  # stands after the last draft, and equals no token
_PATIENCE_S = 30


class _Step(NamedTuple):
    scheduled: SchedulerOutput
    masks: GrammarOutput | None


class Model:
    """Says the next token of its script if the mask allows it, and else the first that it does."""

    def __init__(self, script, eos):
        self._script = deque(script)
        self._eos = eos

    def sample(self, row):
        wish = self._script[0] if self._script else self._eos
        if row is not None and not allows(row, wish):
            return allowed(row)[0]
        if self._script:
            self._script.popleft()
        return wish


class Engine:
    """Runs one request at a time. `lookahead` schedules each step before the last has ended."""

    def __init__(self, core):
        self.core = core
        self.lookahead = False
        self._inputs = InputProcessor(core.front_end_config)
        self._outputs = OutputProcessor(core.tokenizer, collect_stats=False)
        self._numbers = itertools.count()

    def params(self, constraint, **sampling):
        return SamplingParams(
            structured_outputs=constraint and StructuredOutputsParams(**constraint),
            **{"max_tokens": 100, "output_kind": RequestOutputKind.DELTA, **sampling},
        )

    @property
    def requests(self):
        return list(self._scheduler.requests.values())

    def open(self):
        """Begin a request. `add` gives it each of its turns."""
        self.key = str(next(self._numbers))
        self._scheduler = self.new_scheduler()
        self._next_step = None

    def add(self, prompt, params, *, resumable=False, **reasoning):
        incoming = self._inputs.process_inputs(
            self.key,
            {"type": "token", "prompt_token_ids": self.core.encode(prompt)},
            params,
            supported_tasks=("generate",),
            resumable=resumable,
        )
        incoming.external_req_id = self.key
        for name, value in reasoning.items():
            setattr(incoming, name, value)
        self._outputs.add_request(incoming, prompt)
        # It reaches the engine as a copy.
        request = Request.from_engine_core_request(copy.deepcopy(incoming), None)
        self.core.manager.grammar_init(request)
        self._scheduler.add_request(request)

    def run(self, script, drafts=()):
        """The chunks up to the end of a turn. Drafts are what follows the output in `drafts`."""
        return self.run_model(Model(script, self.core.eos), drafts)

    def run_model(self, model, drafts=()):
        width = self.core.config.num_speculative_tokens
        chunks = []
        produced = 0
        deadline = time.monotonic() + _PATIENCE_S
        while not (chunks and chunks[-1].finish_reason):
            assert time.monotonic() < deadline
            step = self._next_step or self._with_masks(self._scheduler.schedule())
            if not step.scheduled.num_scheduled_tokens:
                time.sleep(0.001)  # leave the interpreter to the thread that sets up the grammar
            following = self._scheduler.schedule() if self.lookahead else None

            sampled = self._sample(model, step)
            results = self._scheduler.update_from_output(step.scheduled, self._output(sampled))
            outputs = [output for batch in results.values() for output in batch.outputs]
            produced += sum(len(output.new_token_ids) for output in outputs)

            proposed = DraftTokenIds([self.key], [list(drafts[produced : produced + width])])
            if following:
                self._scheduler.update_draft_token_ids_in_output(proposed, following)
                self._next_step = self._with_masks(following)
            elif sampled:
                self._scheduler.update_draft_token_ids(proposed)

            for batch in results.values():
                replies = vllm_versions.process(self._outputs, batch)
                chunks += [reply.outputs[0] for reply in replies]
        return chunks

    def generate(self, prompt, params, script, drafts=(), **reasoning):
        self.open()
        self.add(prompt, params, **reasoning)
        return self.run(script, drafts)

    def _with_masks(self, scheduled):
        return _Step(scheduled, self._scheduler.get_grammar_bitmask(scheduled))

    def _sample(self, model, step):
        """The drafts that the model agrees with, and one token more."""
        if self.key not in step.scheduled.num_scheduled_tokens:
            return []
        if self._scheduler.requests[self.key].num_stale_output_tokens:
            return [0]  # the scheduler drops it, so the script must wait
        drafts = step.scheduled.scheduled_spec_decode_tokens.get(self.key, ())
        rows = np.asarray(step.masks.grammar_bitmask) if step.masks else None
        sampled = []
        for position, draft in enumerate([*drafts, _NO_DRAFT]):
            token = model.sample(None if rows is None else rows[position])
            sampled.append(token)
            if token != draft:
                break
        return sampled

    def _output(self, sampled):
        if not sampled:
            return ModelRunnerOutput([])
        tokens = np.array(sampled)[:, None]
        logprobs = LogprobsLists(tokens, -np.ones(tokens.shape), np.ones(len(sampled), int), [0])
        output = ModelRunnerOutput([self.key], [sampled], logprobs)
        if self.core.config.model_config.return_sampling_mask:  # each token was its only candidate
            ends = np.arange(len(sampled) + 1)
            output.sampling_masks = SamplingMaskLists(np.array(sampled), ends, [0, len(sampled)])
        return output

    def new_scheduler(self):
        config = self.core.config
        config.cache_config.num_gpu_blocks = _BLOCKS
        config.cache_config.enable_prefix_caching = False
        config.scheduler_config.async_scheduling = self.lookahead
        cache = KVCacheConfig(_BLOCKS, [], [])
        kind = AsyncScheduler if self.lookahead else Scheduler
        return kind(config, cache, self.core.manager, _BLOCK_SIZE)


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]
