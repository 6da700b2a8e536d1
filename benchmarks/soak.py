"""Many requests over many schemas, with aborts and hostile constraints. Exits 1 on a fault."""

import argparse
import gc
import os
import random

import numpy as np
import psutil
from tqdm import tqdm

from benchmarks import workloads
from harness.text import mask
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.table.bits import allows
from vllm_structured_plugin.table.table import Table

BATCH, WIDTH, CACHE_BYTES = 128, 2, 32 * 2**20
MOST_GROWTH_MIB = 64  # helpers come and go, and one takes about 40


def hostile(number):
    """Each is new, so that none is answered from the cache."""
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(600)}
    kinds = [
        {"json": {"$ref": "#", "title": str(number)}},
        {"json": {"$ref": "#/$defs/d0", "$defs": {**links, "d600": {"const": number}}}},
        {"json": "[" * (500 + number % 1000)},
        {"regex": f"({number}"},
        {"grammar": f'start: "{number}" start'},
        {"grammar": f'start: "{number}" | /[a-z ]+/'},
        {"grammar": f'root ::= root "{number}"'},
        {"grammar": f'root ::= part+ "{number}"\npart ::= [a-z ] | [a-z ] part+ part+'},
    ]
    return workloads.Job(kinds[number // 100 % len(kinds)], " information" * 300)


class Soak:
    def __init__(self, core, schemas):
        self.core, self.rng = core, random.Random(0)
        self.schemas = [workloads.schema(self.rng, 4) for _ in range(schemas)]
        self.fresh = Table(core.manager.service.vocabulary, 2**23, 10)
        self.running = {}  # by id: the request, its tokens to come, and whether it is hostile
        self.counts = dict.fromkeys(
            ["finished", "aborted", "refused", "failed", "rows", "compared", "wrong"], 0
        )

    def admit(self, number):
        is_hostile = number % 100 == 99
        job = (
            hostile(number)
            if is_hostile
            else workloads.job(self.rng.choice(self.schemas), self.rng)
        )
        try:
            request = self.core.wait(self.core.submit(job.constraint))
        except Exception:
            self.counts["refused" if is_hostile else "wrong"] += 1
            return
        self.running[request.request_id] = (
            request,
            [*self.core.encode(job.text), self.core.eos],
            is_hostile,
        )

    def step(self):
        manager, rng, counts = self.core.manager, self.rng, self.counts
        requests = {key: entry[0] for key, entry in self.running.items()}
        drafts = {key: [left[0], rng.choice(left)] for key, (_, left, _) in self.running.items()}
        rows = manager.grammar_bitmask(requests, list(requests), drafts)
        for index, (key, (request, left, is_hostile)) in enumerate(list(self.running.items())):
            own, tokens = rows[index * (WIDTH + 1) :], left[:2]
            if not is_hostile:
                counts["rows"] += len(tokens)
                counts["wrong"] += not all(map(allows, own, tokens))
                if rng.random() < 0.005:
                    counts["compared"] += 1
                    counts["wrong"] += not np.array_equal(own[0], self._from_scratch(request))
            del left[:2]
            if not manager.accept_tokens(request, tokens):
                outcome = "failed" if is_hostile else "wrong"
            else:
                outcome = "finished" if not left else "aborted" if rng.random() < 0.005 else None
            if outcome:
                counts[outcome] += 1
                del self.running[key]

    def _from_scratch(self, request):
        cursor = request.structured_output_request.grammar.cursor
        self.fresh.clear()
        twin = TableCursor(self.fresh, cursor.program, cursor.ends)
        twin.accept(cursor.tokens)
        return mask(twin)


def memory():
    gc.collect()
    process = psutil.Process()
    return [
        sum(each.memory_info().rss for each in group) / 2**20
        for group in ([process], process.children())
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--schemas", type=int, default=3000)
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from harness.core import Core

    samples = []
    with Core(drafts=WIDTH, options={"cache_bytes": CACHE_BYTES, "mask_budget_ms": 2}) as core:
        soak = Soak(core, arguments.schemas)
        for number in tqdm(range(arguments.requests), unit="request", mininterval=5):
            soak.admit(number)
            while len(soak.running) >= BATCH:
                soak.step()
            if (number + 1) % max(arguments.requests // 10, 1) == 0:
                samples.append(memory())
        while soak.running:
            soak.step()
        emptied = core.manager.service.table.generation - 1
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    print(f"the mask table was emptied {emptied} times")
    for name, sizes in zip(("engine", "sandbox"), zip(*samples, strict=True), strict=True):
        print(f"{name} MiB at each tenth:", *(f"{size:.0f}" for size in sizes))
    growth = max(np.subtract(samples[-1], samples[len(samples) // 2]))
    if soak.counts["wrong"] or growth > MOST_GROWTH_MIB:
        raise SystemExit(
            f"{soak.counts['wrong']} wrong; memory grew {growth:.0f} MiB in the second half"
        )


if __name__ == "__main__":
    main()
