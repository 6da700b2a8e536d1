"""Many requests over many schemas, with aborts and hostile constraints. Exits 1 on a fault."""

from __future__ import annotations

import argparse
import gc
import os
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import psutil
from tqdm import tqdm

from benchmarks import workloads
from harness.text import mask
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.table.bits import allows
from vllm_structured_plugin.table.table import Table

if TYPE_CHECKING:
    from vllm.v1.request import Request

BATCH = 128
WIDTH = 2  # drafts a step: one that is right, and one at random
CACHE_BYTES = 32 * 2**20  # the least that is allowed, so that the table is often emptied
HOSTILE_EVERY = 100
ABORT_CHANCE = 0.005  # for each request in each step
COMPARE_CHANCE = 0.005
MOST_GROWTH_MIB = 64
# Compile processes come and go, in the front end and in the engine, and one takes about 40 MiB.
MOST_COMPILE_GROWTH_MIB = 2 * MOST_GROWTH_MIB


@dataclass
class Running:
    request: Request
    to_come: list[int]
    is_hostile: bool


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
    ]
    turn = number // HOSTILE_EVERY
    return workloads.Job(constraints[turn % len(constraints)], " information" * 300)


class Soak:
    """A hostile request may be refused or fail. Any other that does is counted as wrong."""

    def __init__(self, core, schemas):
        self._core = core
        self._rng = random.Random(0)
        self._schemas = [workloads.schema(self._rng, 4) for _ in range(schemas)]
        self._spare_table = Table(core.manager.service.vocabulary, 2**23, 10)
        self.running = {}  # by request id
        self.counts = dict.fromkeys(
            ["finished", "aborted", "refused", "failed", "rows", "compared", "wrong"], 0
        )

    def admit(self, number):
        core = self._core
        is_hostile = (number + 1) % HOSTILE_EVERY == 0
        if is_hostile:
            job = hostile(number)
        else:
            job = workloads.job(self._rng.choice(self._schemas), self._rng)
        try:
            request = core.wait(core.submit(job.constraint))
        except Exception:
            self.counts["refused" if is_hostile else "wrong"] += 1
            return
        output = [*core.encode(job.text), core.eos]
        self.running[request.request_id] = Running(request, output, is_hostile)

    def step(self):
        batch = dict(self.running)
        requests = {key: each.request for key, each in batch.items()}
        drafts = {
            key: [each.to_come[0], self._rng.choice(each.to_come)] for key, each in batch.items()
        }
        rows = self._core.manager.grammar_bitmask(requests, list(requests), drafts)
        for index, (key, each) in enumerate(batch.items()):
            tokens = each.to_come[:2]  # the right draft, and one token more
            del each.to_come[:2]
            if not each.is_hostile:
                self._check(each.request, rows[index * (WIDTH + 1) :], tokens)
            ending = self._commit(each, tokens)
            if ending is not None:
                self.counts[ending] += 1
                del self.running[key]

    def _check(self, request, rows, tokens):
        self.counts["rows"] += len(tokens)
        if not all(map(allows, rows, tokens)):
            self.counts["wrong"] += 1
        if self._rng.random() < COMPARE_CHANCE:
            self.counts["compared"] += 1
            if not np.array_equal(rows[0], self._mask_from_an_empty_table(request)):
                self.counts["wrong"] += 1

    def _commit(self, running, tokens):
        """How the request has ended, or None if it goes on."""
        if not self._core.manager.accept_tokens(running.request, tokens):
            return "failed" if running.is_hostile else "wrong"
        if not running.to_come:
            return "finished"
        if self._rng.random() < ABORT_CHANCE:
            return "aborted"
        return None

    def _mask_from_an_empty_table(self, request):
        cursor = request.structured_output_request.grammar.cursor
        self._spare_table.clear()
        twin = TableCursor(self._spare_table, cursor.program, cursor.ends)
        twin.accept(cursor.tokens)
        return mask(twin)


def faults(wrong, samples):
    """Memory may grow in the first half, while the caches fill."""
    halfway = samples[len(samples) // 2]
    own_growth = samples[-1].own_mib - halfway.own_mib
    compile_growth = samples[-1].compile_processes_mib - halfway.compile_processes_mib
    if wrong:
        yield f"{wrong} wrong"
    if own_growth > MOST_GROWTH_MIB:
        yield f"this process grew by {own_growth:.0f} MiB in the second half"
    if compile_growth > MOST_COMPILE_GROWTH_MIB:
        yield f"the compile processes grew by {compile_growth:.0f} MiB in the second half"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--schemas", type=int, default=3000)
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from harness.core import Core  # vLLM reads its logging level when it is imported

    tenth = max(arguments.requests // 10, 1)
    samples = []
    with Core(drafts=WIDTH, options={"cache_bytes": CACHE_BYTES, "mask_budget_ms": 2}) as core:
        soak = Soak(core, arguments.schemas)
        for number in tqdm(range(arguments.requests), unit="request", mininterval=5):
            soak.admit(number)
            while len(soak.running) >= BATCH:
                soak.step()
            if (number + 1) % tenth == 0:
                samples.append(Memory.measure())
        while soak.running:
            soak.step()
        emptied = core.manager.service.table.generation - 1
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    print(f"the mask table was emptied {emptied} times")
    print("MiB at each tenth:")
    print("  front end and engine:", *(f"{sample.own_mib:.0f}" for sample in samples))
    print("  compile processes:", *(f"{sample.compile_processes_mib:.0f}" for sample in samples))
    found = list(faults(soak.counts["wrong"], samples))
    if found:
        raise SystemExit("; ".join(found))


if __name__ == "__main__":
    main()
