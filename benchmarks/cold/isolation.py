"""Runs a contender in a process of its own, so that a schema cannot end the benchmark."""

import gc
import multiprocessing

from tqdm import tqdm

from benchmarks import workloads
from benchmarks.cold import contenders
from benchmarks.cold.timing import time_request

# It pays for what is done once in a process, such as starting a compile process.
WARM_UP = workloads.Job({"json": '{"enum": ["warm"]}'}, '"warm"')


def measure(name, settings, jobs, timeout):
    """Return each job's timing. The process is started again after a crash or a timeout."""
    context = multiprocessing.get_context("spawn")
    timings = []
    with tqdm(total=len(jobs), desc=f"{name:18}", unit="schema", disable=None) as progress:
        while len(timings) < len(jobs):
            rest = jobs[len(timings) :]
            results, sender = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(sender, name, settings, rest))
            child.start()
            sender.close()
            try:
                results.recv()
                for timing in _received(results, len(rest), timeout):
                    timings.append(timing)
                    progress.update()
                if len(timings) == len(jobs):
                    child.join(timeout)
            finally:
                child.kill()
                child.join()
    return timings


def _serve(parent, name, settings, jobs):
    """Send None when the contender is ready, and then the result of each job."""
    with contenders.started(name, settings) as contender:
        assert time_request(contender, WARM_UP)
        gc.collect()
        gc.freeze()  # as vLLM's engine does after start-up
        parent.send(None)
        for job in jobs:
            parent.send(time_request(contender, job))


def _received(results, count, timeout):
    """Yield the results, and end with None for a job that gets no answer."""
    for _ in range(count):
        try:
            if not results.poll(timeout):
                raise EOFError
            yield results.recv()
        except EOFError:
            yield None
            return
