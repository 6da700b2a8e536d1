"""The workloads of the simulated server. Each gives a number of jobs."""

import json

from benchmarks import workloads
from benchmarks.workloads import Job
from harness.text import record

PROSE_WORDS = 100
ANSWER = {"json": record(answer={"type": "string"})}


def prose(count, rng):
    """One long string of random words, in which look-up finds about one token in ten."""
    return [Job(ANSWER, json.dumps({"answer": _text(rng)})) for _ in range(count)]


def half_free(count, rng):
    """Records, and between them text with no constraint."""
    records = workloads.shared(count, rng)
    return [Job(None, _text(rng)) if index % 2 else records[index // 2] for index in range(count)]


def _text(rng):
    return workloads.words(rng, rng.randint(PROSE_WORDS * 3 // 4, PROSE_WORDS * 5 // 4))


WORKLOADS = {
    "records": workloads.shared,
    "tools": workloads.tools,
    "prose": prose,
    "new": workloads.distinct,
    "half": half_free,
}
