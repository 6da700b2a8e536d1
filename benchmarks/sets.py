"""What it costs to keep entries apart: each output as a list, and as a set in each reading.

    python -m benchmarks.sets

The time is the scheduler thread's, to fill a row and to accept its token.
"""

import argparse
import json
import random
import statistics

from benchmarks import workloads
from benchmarks.replay import replay
from benchmarks.tables import print_table
from benchmarks.workloads import Job, words
from harness.core import Core
from harness.text import record

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
CODES = [f"{first}-{second}" for first in workloads.WORDS for second in workloads.WORDS]
WAVES = 3  # after a cold one


def phrases(rng, count):
    """They begin alike, so each is at risk for several tokens."""
    return list({words(rng, 3): None for _ in range(2 * count)})[:count]


# name: the schema of an item, and what makes the items of an output
KINDS = {
    "1,000 strings": (TEXT, lambda rng: phrases(rng, 1000)),
    "100 strings with a pattern": ({**TEXT, "pattern": "^[a-z ]+$"}, lambda rng: phrases(rng, 100)),
    "100 short strings": ({**TEXT, "maxLength": 24}, lambda rng: phrases(rng, 100)),
    "100 of an enum of 900": ({"enum": CODES}, lambda rng: rng.sample(CODES, 100)),
    "100 integers": (INTEGER, lambda rng: rng.sample(range(1000), 100)),
    "100 objects": (
        record(id=INTEGER, name=TEXT),
        lambda rng: [{"id": rng.randrange(99), "name": name} for name in phrases(rng, 100)],
    ),
}


def microseconds_a_row(core, item, texts):
    """As a list, a set and a literal set, in turns since the machine's speed changes."""
    a_list = {"type": "array", "items": item}
    a_set = {**a_list, "uniqueItems": True}
    ways = [(a_list, "intended"), (a_set, "intended"), (a_set, "literal")]
    times = [[] for _ in ways]
    for _ in range(1 + WAVES):
        for (schema, reading), own in zip(ways, times, strict=True):
            jobs = [Job({"json": schema}, text) for text in texts]
            sampling = {"max_tokens": 10**6, "extra_args": {"schema_reading": reading}}
            own.append(replay(core, jobs, random.Random(0), **sampling).per_row)
    return [statistics.median(own[1:]) * 1e6 for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1, help="in each step")
    parser.add_argument("--drafts", type=int, default=0)
    arguments = parser.parse_args()

    rng = random.Random(0)
    rows = []
    with workloads.large_vocabulary() as model, Core(model, drafts=arguments.drafts) as core:
        core.drops_repeats = True
        for name, (item, make_items) in KINDS.items():
            texts = [json.dumps(make_items(rng)) for _ in range(arguments.requests)]
            rows.append([name, *microseconds_a_row(core, item, texts)])
    print_table(["items", "µs a row: a list", "a set", "a set, read literally"], rows)


if __name__ == "__main__":
    main()
