"""Many requests of many kinds, with aborts, hostile constraints and a busy host.

It exits with 1 if an honest request is refused or fails, if a mask is wrong, or if memory grows.
"""

from __future__ import annotations

import argparse
import gc
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import psutil
from tqdm import tqdm

from benchmarks import heavy, workloads
from harness.text import mask
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table
from vllm_structured_plugin.runtime.table.bits import allows
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

if TYPE_CHECKING:
    from vllm.v1.request import Request

BATCH = 128
WIDTH = 2  # drafts a step: one that is right, and one at random
CACHE_BYTES = 32 * 2**20  # the least that is allowed, so that the table is often emptied
HOSTILE_EVERY = 100
HEAVY_EVERY = 50
TOOLS_EVERY = 20
AGENTS = [(10, "json"), (30, "json"), (30, "qwen_xml"), (100, "qwen_xml"), (300, "json")]
BUSY_TENTH = 3  # of the requests: other processes then want every core
ABORT_CHANCE = 0.005  # for each request in each step
COMPARE_CHANCE = 0.005
MAX_GROWTH_MIB = 64
# Compile processes come and go, in the front end and in the engine, and one takes about 40 MiB.
MAX_COMPILE_GROWTH_MIB = 2 * MAX_GROWTH_MIB


@dataclass
class Running:
    request: Request
    to_come: list[int]
    kind: str

    @property
    def is_hostile(self):
        return self.kind == "hostile"


class Memory(NamedTuple):
    own_mib: float
    compile_processes_mib: float

    @classmethod
    def measure(cls):
        gc.collect()
        process = psutil.Process()
        children = sum(child.memory_info().rss for child in process.children())
        return cls(process.memory_info().rss / 2**20, children / 2**20)


def hostile(number):
    """Each is new, so that none is answered from the cache."""
    constraints = [
        {"json": {"$ref": "#", "title": str(number)}},
        {"json": workloads.reference_chain(600, {"const": number})},
        {"json": "[" * (500 + number % 1000)},
        {"regex": f"({number}"},
        {"grammar": f'start: "{number}" start'},
        {"grammar": f'start: "{number}" | /[a-z ]+/'},
        {"grammar": f'root ::= root "{number}"'},
        {"grammar": f'root ::= part+ "{number}"\npart ::= [a-z ] | [a-z ] part+ part+'},
        {"grammar": f'start: e "{number}"\ne: e e | e e e | /[a-z ]/'},
    ]
    turn = number // HOSTILE_EVERY
    return workloads.Job(constraints[turn % len(constraints)], " information" * 300)


@contextmanager
def busy_host():
    """A process for each core, which spins until it is killed or this one has ended."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


class Soak:
    """Only a hostile request may be refused or fail."""

    def __init__(self, core, schemas):
        self._core = core
        self._rng = random.Random(0)
        self._schemas = [workloads.schema(self._rng, 4) for _ in range(schemas)]
        self._agents = [heavy.Agent(self._rng, tools, style) for tools, style in AGENTS]
        self._spare_table = Table(core.manager.service.vocabulary, 2**24, 1000)
        self.running = {}  # by request id
        self.counts = dict.fromkeys(
            [
                "finished",
                "aborted",
                "hostile refused",
                "hostile failed",
                "honest refused",
                "honest failed",
                "rows",
                "compared",
                "wrong",
            ],
            0,
        )
        self.honest_errors = Counter()  # by the kind of request, and what it was told

    def admit(self, number):
        core = self._core
        kind, job, sampling = self._choose(number)
        try:
            request = core.wait(core.submit(job.constraint, **(sampling or {})))
        except Exception as error:
            self._count_error(kind, "refused", error)
            return
        output = [*core.encode(job.text), core.eos]
        self.running[request.request_id] = Running(request, output, kind)

    def _choose(self, number):
        """The kind of request, its job, and its arguments for SamplingParams."""
        rng = self._rng
        if (number + 1) % HOSTILE_EVERY == 0:
            return "hostile", hostile(number), None
        if number % HEAVY_EVERY == 1:
            make = heavy.KINDS[number // HEAVY_EVERY % len(heavy.KINDS)]
            return make.__name__, *make(rng)
        if number % TOOLS_EVERY == 0:
            return "tools", rng.choice(self._agents).job(), None
        return "schema", workloads.job(rng.choice(self._schemas), rng), None

    def _count_error(self, kind, what, cause):
        if kind == "hostile":
            self.counts[f"hostile {what}"] += 1
        else:
            self.counts[f"honest {what}"] += 1
            self.honest_errors[f"{kind} {what}: {cause}"] += 1

    def step(self):
        batch = dict(self.running)
        requests = {key: each.request for key, each in batch.items()}
        drafts = {
            key: [each.to_come[0], self._rng.choice(each.to_come)] for key, each in batch.items()
        }
        rows = self._core.batch_rows(requests, drafts)
        for index, (key, each) in enumerate(batch.items()):
            tokens = each.to_come[:2]  # the right draft, and one token more
            del each.to_come[:2]
            if not each.is_hostile:
                self._check(each.request, rows[index * (WIDTH + 1) :], tokens)
            if not self._goes_on(each, tokens):
                del self.running[key]

    def _check(self, request, rows, tokens):
        self.counts["rows"] += len(tokens)
        if not all(map(allows, rows, tokens)):
            self.counts["wrong"] += 1
        matcher = _matcher_of(request)
        has_budget = "finish_within_budget" in (request.sampling_params.extra_args or {})
        is_comparable = isinstance(matcher, TableMatcher) and not has_budget
        if self._rng.random() < COMPARE_CHANCE and is_comparable and not matcher.failure:
            self.counts["compared"] += 1
            if not np.array_equal(rows[0], self._mask_from_an_empty_table(matcher)):
                self.counts["wrong"] += 1

    def _goes_on(self, running, tokens):
        """Commits the tokens. If the request ends, counts how."""
        if not self._core.manager.accept_tokens(running.request, tokens):
            cause = _matcher_of(running.request).failure or "a valid token was rejected"
            self._count_error(running.kind, "failed", cause)
        elif not running.to_come:
            self.counts["finished"] += 1
        elif self._rng.random() < ABORT_CHANCE:
            self.counts["aborted"] += 1
        else:
            return True
        return False

    def _mask_from_an_empty_table(self, matcher):
        self._spare_table.clear()
        twin = Runtime(self._spare_table).matcher(matcher.program, matcher.stop_tokens)
        twin.accept(matcher.tokens)
        return mask(twin)


def _matcher_of(request):
    return request.structured_output_request.grammar.matcher


def faults(soak, samples):
    """Memory may grow in the first half, while the caches fill."""
    halfway = samples[len(samples) // 2]
    own_growth = samples[-1].own_mib - halfway.own_mib
    compile_growth = samples[-1].compile_processes_mib - halfway.compile_processes_mib
    for error, count in soak.honest_errors.items():
        yield f"{count} honest: {error}"
    if soak.counts["wrong"]:
        yield f"{soak.counts['wrong']} wrong"
    if own_growth > MAX_GROWTH_MIB:
        yield f"this process grew by {own_growth:.0f} MiB in the second half"
    if compile_growth > MAX_COMPILE_GROWTH_MIB:
        yield f"the compile processes grew by {compile_growth:.0f} MiB in the second half"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--schemas", type=int, default=3000)
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from harness.core import Core  # vLLM reads its logging level when it is imported

    samples = []
    with Core(drafts=WIDTH, options={"cache_bytes": CACHE_BYTES}) as core:
        soak = Soak(core, arguments.schemas)
        tenths = np.array_split(range(arguments.requests), 10)
        for index, numbers in enumerate(tqdm(tenths, unit="tenth")):
            with busy_host() if index == BUSY_TENTH else nullcontext():
                for number in numbers.tolist():
                    soak.admit(number)
                    while len(soak.running) >= BATCH:
                        soak.step()
            samples.append(Memory.measure())
        while soak.running:
            soak.step()
        emptied = core.manager.service.runtime.table.generation - 1
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    print(f"the mask table was emptied {emptied} times")
    print("MiB at each tenth:")
    print("  front end and engine:", *(f"{sample.own_mib:.0f}" for sample in samples))
    print("  compile processes:", *(f"{sample.compile_processes_mib:.0f}" for sample in samples))
    found = list(faults(soak, samples))
    if found:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
