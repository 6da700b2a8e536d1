"""What it costs to keep entries apart: each output under `uniqueItems`, and again without.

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


def microseconds_a_row(core, schemas, texts):
    """Of each schema, taking turns so that the machine's changes of speed hit both."""
    times = [[] for _ in schemas]
    for _ in range(1 + WAVES):
        for schema, own in zip(schemas, times, strict=True):
            jobs = [Job({"json": schema}, text) for text in texts]
            own.append(replay(core, jobs, random.Random(0), max_tokens=10**6).per_row)
    return [statistics.median(own[1:]) * 1e6 for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1, help="in each step")
    parser.add_argument("--drafts", type=int, default=0)
    arguments = parser.parse_args()

    rng = random.Random(0)
    rows = []
    with workloads.large_vocabulary() as model, Core(model, drafts=arguments.drafts) as core:
        for name, (item, make_items) in KINDS.items():
            texts = [json.dumps(make_items(rng)) for _ in range(arguments.requests)]
            a_list = {"type": "array", "items": item}
            listed, unique = microseconds_a_row(
                core, [a_list, {**a_list, "uniqueItems": True}], texts
            )
            rows.append([name, listed, unique, unique / listed])
    print_table(["items", "µs a row: a list", "a set", "times as long"], rows)


if __name__ == "__main__":
    main()
