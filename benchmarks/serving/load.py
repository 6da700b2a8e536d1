"""Keeps a number of requests running on a real engine core, and counts their tokens.

The front end is left out: it has validated and compiled each request before the clock starts.
"""

import gc
import itertools
import random
import time
from collections import deque
from typing import NamedTuple

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine import FinishReason

from benchmarks import workloads
from benchmarks.serving import gpu
from benchmarks.serving.traffic import WORKLOADS
from benchmarks.serving.worker import SCRIPT, StandIn

MIN_MEASURED_REQUESTS = 3
_MIN_SECONDS = 1.2  # of the runs for one point
WARM_UP_REQUESTS = 64  # so that each of the shared schemas is known
# llguidance narrows some masks to one way of splitting the text, which may not be the tokenizer's.
_MAX_FORBIDDEN_SHARE = {"guidance": 0.02}


class Setup(NamedTuple):
    backend: str
    drafts: int = 0
    is_constrained: bool = True


class Result(NamedTuple):
    tokens_per_second: float
    idle_share: float  # of the GPU's time
    tokens_per_step: float  # of one request
    drafts_per_step: float  # likewise
    by_arithmetic: float  # the tokens a second of a GPU that never waits, without drafts
    seconds: float


class Server:
    def __init__(self, folder, setup, model_name, executor, max_requests, prompt_tokens):
        speculation = {"method": "grammar", "num_speculative_tokens": setup.drafts}
        self._llm = LLM(
            folder,
            load_format="dummy",
            max_model_len=1024 + prompt_tokens,
            max_num_seqs=max_requests,
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            async_scheduling=True,
            distributed_executor_backend=executor,
            worker_cls=f"{StandIn.__module__}.{StandIn.__name__}",
            structured_outputs_config={"backend": setup.backend},
            speculative_config=speculation if setup.drafts else None,
            disable_log_stats=False,
        )
        self._core = self._llm.llm_engine.engine_core.engine_core
        self._core.collective_rpc("simulate", args=(model_name,))
        self._tokenizer = self._llm.get_tokenizer()
        self._setup = setup
        self._model = gpu.MODELS[model_name]
        self._prompt_tokens = prompt_tokens
        self._request_ids = map(str, itertools.count())

    def close(self):
        self._core.shutdown()

    def measure(self, workload, concurrency, seed):
        """Replace each request as it ends. The clock starts once the first ones all have a token.

        Those are cut to staggered lengths, so that requests end at the steady rate from the start.
        """
        rng = random.Random(f"{workload} {concurrency} {seed}")
        measured = max(concurrency, MIN_MEASURED_REQUESTS)
        jobs = WORKLOADS[workload](concurrency + measured, rng)
        shares = [(1 + index) / concurrency for index in range(concurrency)]
        rng.shuffle(shares)
        shares += [1] * measured
        waiting = deque(
            self._prepare(job, share, rng) for job, share in zip(jobs, shares, strict=True)
        )
        lengths = [len(request.sampling_params.extra_args[SCRIPT]) for request in waiting]
        gc.collect()
        gc.freeze()  # as vLLM's engine does after start-up

        running = {self._add(waiting.popleft()) for _ in range(concurrency)}
        without_a_token = set(running)
        while without_a_token:
            without_a_token -= {output.request_id for output in self._step(running)}

        started = time.perf_counter()
        tokens = request_steps = 0
        while waiting:
            while waiting and len(running) < concurrency:
                running.add(self._add(waiting.popleft()))
            outputs = self._step(running)
            request_steps += len(outputs)
            tokens += sum(len(output.new_token_ids) for output in outputs)
        ended = time.perf_counter()

        busy_seconds, drafts = self._finish(running, started, ended)
        return Result(
            tokens / (ended - started),
            1 - busy_seconds / (ended - started),
            tokens / request_steps,
            drafts / request_steps,
            self._by_arithmetic(concurrency, sum(lengths) / len(lengths)),
            ended - started,
        )

    def _prepare(self, job, share, rng):
        script = [*self._encode(job.text), self._tokenizer.eos_token_id]
        is_constrained = self._setup.is_constrained and job.constraint
        params = SamplingParams(
            temperature=0,
            max_tokens=max(round(share * len(script)), 1),
            structured_outputs=StructuredOutputsParams(**job.constraint)
            if is_constrained
            else None,
            output_kind=RequestOutputKind.DELTA,
            extra_args={SCRIPT: script},
        )
        prompt = self._encode(workloads.words(rng, self._prompt_tokens))[: self._prompt_tokens]
        return self._llm.llm_engine.input_processor.process_inputs(
            next(self._request_ids),
            {"type": "token", "prompt_token_ids": prompt},
            params,
            supported_tasks=("generate",),
        )

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _add(self, request):
        self._core.add_request(*self._core.preprocess_add_request(request))
        return request.request_id

    def _step(self, running):
        """Do as the engine's loop does, and take the requests that end out of `running`."""
        by_client, was_executed = self._core.step_fn()
        self._core.post_step(was_executed)
        if not was_executed and not by_client:
            time.sleep(0.001)  # all are waiting for their grammars
        outputs = by_client[0].outputs if by_client else []
        for output in outputs:
            if output.finish_reason is not None:
                assert output.finish_reason != FinishReason.ERROR, output.stop_reason
                running.remove(output.request_id)
        return outputs

    def _finish(self, running, started, ended):
        """Empty the engine, check the masks, and return the GPU's busy seconds and drafts."""
        self._core.abort_requests(list(running))
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._step(running)
        ((busy_seconds, drafts, checked, forbidden),) = self._core.collective_rpc(
            "report", args=(started, ended)
        )
        allowed_share = _MAX_FORBIDDEN_SHARE.get(self._setup.backend, 0)
        assert forbidden <= allowed_share * checked, f"{forbidden} of {checked} masks are wrong"
        assert bool(checked) == self._setup.is_constrained, "no mask was checked"
        return busy_seconds, drafts

    def _by_arithmetic(self, concurrency, output_tokens):
        tokens = concurrency * (1 + (self._prompt_tokens - 1) / output_tokens)
        seconds = self._model.forward_seconds(concurrency, tokens)
        return concurrency / (seconds + gpu.sample_seconds(concurrency, workloads.TEKKEN_TOKENS))


def _median(server, workload, concurrency, seed):
    """Measure for long enough that a moment's load on the host does not decide the result."""
    runs = []
    while sum(run.seconds for run in runs) < _MIN_SECONDS:
        runs.append(server.measure(workload, concurrency, f"{seed} {len(runs)}"))
    return sorted(runs)[len(runs) // 2]


def sweep(folder, setup, model_name, arguments):
    """Return the results of one engine, by workload and concurrency."""
    executor = arguments.executor or ("mp" if gpu.MODELS[model_name].gpus > 1 else "uni")
    max_requests = max(*arguments.requests, WARM_UP_REQUESTS)
    server = Server(folder, setup, model_name, executor, max_requests, arguments.prompt_tokens)
    results = {}
    try:
        for workload in arguments.workloads:
            if workload == "tools" and setup.backend == "guidance":
                continue  # it refuses this form of tag
            server.measure(workload, WARM_UP_REQUESTS, "warm-up")
            for concurrency in arguments.requests:
                results[workload, concurrency] = _median(
                    server, workload, concurrency, arguments.seed
                )
    finally:
        server.close()
    return results
