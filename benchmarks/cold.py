"""MaskBench's cold measure: each schema is met once, beside vLLM's own backends.

    git clone --depth 1 https://github.com/guidance-ai/jsonschemabench
    python -m benchmarks.cold jsonschemabench/maskbench/data --limit 500

A request is admitted with a schema that the backend has never seen, and writes that schema's first
valid instance through vLLM's manager. The figures are over the schemas that all backends serve.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from benchmarks import maskbench, workloads
from benchmarks.masks import BACKENDS
from benchmarks.tables import print_table

# It pays for what is done once in a process, such as starting a compile process.
WARM_UP = workloads.Job({"json": {"enum": ["warm"]}}, '"warm"')
COLUMNS = [
    "backend",
    "schemas served",
    "µs a mask: mean",
    "p50",
    "p99",
    "worst",
    "ms to the first mask: p50",
    "p99",
    "worst",
]


class Timing(NamedTuple):
    """Of one request, in seconds."""

    to_first_mask: float  # by the clock, since other threads and processes do the compiling
    masks: list[float]  # the scheduler thread's CPU time to fill each row, and to accept its token


def time_request(core, job):
    """None if the backend refuses the schema, or rejects the text."""
    manager = core.manager
    tokens = [*core.encode(job.text), core.eos]
    submitted = time.perf_counter()
    try:
        request = core.wait(core.submit(job.constraint))
    except Exception:  # each backend refuses in its own way
        return None
    admission = time.perf_counter() - submitted

    requests = {request.request_id: request}
    request_ids = list(requests)
    masks = []
    for token in tokens:
        started = time.thread_time()
        manager.grammar_bitmask(requests, request_ids, {})
        is_accepted = manager.accept_tokens(request, [token])
        masks.append(time.thread_time() - started)
        if not is_accepted:
            return None
    return Timing(admission + masks[0], masks)


def _serve(parent, backend, model, reading, jobs):
    """Sends None when it is ready, and then the result of each job."""
    from harness.core import Core

    options = {"schema_reading": reading} if backend == "structured_plugin" else None
    with Core(model, backend=backend, options=options) as core:
        assert time_request(core, WARM_UP)
        gc.collect()
        gc.freeze()  # as vLLM's engine does after start-up
        parent.send(None)
        for job in jobs:
            parent.send(time_request(core, job))


def measure(backend, model, jobs, arguments):
    """In a process of its own, which is started again if a schema crashes it or takes too long."""
    context = multiprocessing.get_context("spawn")
    reading = "intended" if arguments.intended else "literal"
    timings = []
    with tqdm(total=len(jobs), desc=f"{backend:18}", unit="schema", disable=None) as progress:
        while len(timings) < len(jobs):
            rest = jobs[len(timings) :]
            results, sender = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(sender, backend, model, reading, rest))
            child.start()
            sender.close()
            try:
                results.recv()
                for timing in _received(results, len(rest), arguments.timeout):
                    timings.append(timing)
                    progress.update()
                if len(timings) == len(jobs):
                    child.join(arguments.timeout)
            finally:
                child.kill()
                child.join()
    return timings


def _received(results, count, timeout):
    """Ends with None for a job that gets no answer."""
    for _ in range(count):
        try:
            if not results.poll(timeout):
                raise EOFError
            yield results.recv()
        except EOFError:
            yield None
            return


def summary(measured):
    """A row for each backend, from its timings. Empty if no schema is served by all."""
    served_by_all = [timings for timings in zip(*measured.values(), strict=True) if all(timings)]
    rows = []
    for backend, timings in zip(measured, zip(*served_by_all, strict=True), strict=False):
        served = sum(timing is not None for timing in measured[backend])
        masks = [1e6 * seconds for timing in timings for seconds in timing.masks]
        first = [1e3 * timing.to_first_mask for timing in timings]
        rows.append([backend, served, statistics.fmean(masks), *_spread(masks), *_spread(first)])
    return rows


def _spread(values):
    """The median, the 99th percentile and the largest."""
    ordered = sorted(values)
    return statistics.median(ordered), ordered[int(0.99 * len(ordered))], ordered[-1]


def _valid_texts(case):
    return [instance.text for instance in case.instances if instance.is_valid]


def _parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    maskbench.add_arguments(parser)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--model", help="whose tokenizer to use; Tekken's 131,072 tokens if none")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one schema")
    parser.add_argument("--out", type=Path, help="write each schema's timings to this JSON file")
    return parser.parse_args()


def main():
    arguments = _parse_arguments()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    chosen = maskbench.choose_cases(arguments, _valid_texts)
    cases = {case.schema: case for case in chosen}.values()  # a second copy would not be cold
    jobs = [workloads.Job({"json": case.schema}, _valid_texts(case)[0]) for case in cases]
    with workloads.large_vocabulary() as tekken:
        model = arguments.model or tekken
        measured = {name: measure(name, model, jobs, arguments) for name in arguments.backends}

    if arguments.out:
        names = [case.name for case in cases]
        by_name = {key: dict(zip(names, each, strict=True)) for key, each in measured.items()}
        arguments.out.write_text(json.dumps(by_name))
    compared = sum(map(all, zip(*measured.values(), strict=True)))
    if not compared:
        raise SystemExit("No schema is served by all backends.")
    print(f"{len(jobs):,} schemas. The times are over the {compared:,} that all backends serve.")
    print_table(COLUMNS, summary(measured))


if __name__ == "__main__":
    main()
