"""Reads MaskBench: real schemas, each with instances that its authors labelled valid or not.

    git clone --depth 1 https://github.com/guidance-ai/jsonschemabench

The data is that checkout's folder `maskbench/data`. It may also be one file, gzipped or not, with
such a file's JSON and an "id" on each line.
"""

import gzip
import json
import random
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple


class Instance(NamedTuple):
    text: str
    is_valid: bool


class Case(NamedTuple):
    name: str
    schema: str
    instances: list[Instance]


def add_arguments(parser):
    parser.add_argument(
        "data", type=Path, help="maskbench/data in a checkout, or a .jsonl or .jsonl.gz of it"
    )
    parser.add_argument("--limit", type=int, help="take a random sample of this many schemas")
    parser.add_argument("--seed", type=int, default=0, help="of that sample")
    parser.add_argument(
        "--intended",
        action="store_true",
        help="use the default reading, not the literal one; it is narrower on purpose",
    )


def choose_cases(arguments, is_usable):
    """Exits if there are none."""
    if arguments.limit is not None and arguments.limit < 1:
        sys.exit("--limit must be at least 1")
    if arguments.data.is_file():
        entries = _lines(arguments.data)
    else:
        entries = [(path, None) for path in sorted(arguments.data.glob("*.json"))]
    if arguments.limit is not None:
        random.Random(arguments.seed).shuffle(entries)
    cases = (_read_case(path, line) for path, line in entries)
    chosen = list(islice(filter(is_usable, cases), arguments.limit))
    if not chosen:
        sys.exit(f"{arguments.data} holds no .json file with tests. Give maskbench/data.")
    return chosen


def _lines(path):
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rb") as file:
        return [(path, line) for line in file if line.strip()]


def _read_case(path, line):
    """From a line of the file, or with None from all of it."""
    try:
        entry = json.loads(line or path.read_bytes())
        instances = [
            Instance(json.dumps(test["data"], ensure_ascii=False), test["valid"])
            for test in entry.get("tests", [])
        ]
        name = entry.get("id", path.stem)
        return Case(name, json.dumps(entry["schema"], ensure_ascii=False), instances)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f'{path} is not a MaskBench file, with a "schema" and "tests": {error!r}')
