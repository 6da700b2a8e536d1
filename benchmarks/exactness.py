"""For how many real schemas every valid instance can be generated, and no invalid one.

The data is MaskBench, from guidance-ai/jsonschemabench, with the labels that its authors gave it:

    git clone --depth 1 https://github.com/guidance-ai/jsonschemabench
    python -m benchmarks.exactness jsonschemabench/maskbench/data

Each instance is written by `json.dumps` and fed to the mask table byte by byte, so neither vLLM nor
a model is loaded. The exit status is 1 if an invalid instance gets through.
"""

import argparse
import json
import random
import sys
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from vllm_structured_plugin.compile.compiler import Compiler
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint, JsonStyle
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.errors import RefusalError
from vllm_structured_plugin.stats import Stats
from vllm_structured_plugin.table.table import Table
from vllm_structured_plugin.vocabulary import Vocabulary

LONGEST_DETAIL = 160


class Instance(NamedTuple):
    text: str
    is_valid: bool


class Case(NamedTuple):
    name: str
    schema: str
    instances: list[Instance]


class Grade(NamedTuple):
    """A schema is graded as one of these:

    exact     every valid instance can be generated, and no invalid one
    narrower  a valid instance cannot be generated
    unsound   an invalid instance can be generated
    refused   the schema does not compile
    """

    name: str
    detail: str = ""  # the instance that decided it, or the refusal


class Grader:
    """Compiles and runs schemas as a server with the default options does."""

    def __init__(self, *, intended):
        options = Options()
        self._style = JsonStyle(intended=intended)
        self._vocabulary = Vocabulary.of_bytes()
        self._table = Table(self._vocabulary, options.table_bytes, options.mask_budget_ms)
        self._compiler = Compiler(self._vocabulary, options, Stats())

    def grade(self, case):
        constraint = Constraint("json", case.schema, self._style)
        try:
            program = self._compiler.submit(constraint).result().target
        except RefusalError as error:
            return Grade("refused", str(error))
        grade = Grade("exact")
        for instance in case.instances:
            can_generate = self._can_generate(program, instance.text)
            if can_generate and not instance.is_valid:
                return Grade("unsound", instance.text)
            if instance.is_valid and not can_generate:
                grade = Grade("narrower", instance.text)
        return grade

    def close(self):
        self._compiler.close()

    def _can_generate(self, program, text):
        end = self._vocabulary.eos
        cursor = TableCursor(self._table, program, frozenset({end}))
        return cursor.accept([*text.encode(errors="surrogatepass"), end])


def read_case(path):
    try:
        entry = json.loads(path.read_bytes())
        instances = [
            Instance(json.dumps(test["data"], ensure_ascii=False), test["valid"])
            for test in entry.get("tests", [])
        ]
        return Case(path.stem, json.dumps(entry["schema"], ensure_ascii=False), instances)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f'{path} is not a MaskBench file, with a "schema" and "tests": {error!r}')


def can_be_graded(case, *, intended):
    # The intended reading lets OpenAPI's "nullable" allow null, which the labels call invalid.
    if intended and '"nullable"' in case.schema:
        return False
    return bool(case.instances)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="maskbench/data in a checkout of the data")
    parser.add_argument(
        "--intended",
        action="store_true",
        help="use the default reading, not the literal one; it is narrower on purpose",
    )
    parser.add_argument("--limit", type=int, help="grade a random sample of this many schemas")
    parser.add_argument("--seed", type=int, default=0, help="of that sample")
    parser.add_argument("--verbose", action="store_true", help="list every schema that is inexact")
    arguments = parser.parse_args(argv)
    if arguments.limit is not None and arguments.limit < 1:
        parser.error("--limit must be at least 1")
    return arguments


def choose_cases(arguments):
    paths = sorted(arguments.folder.glob("*.json"))
    if arguments.limit is not None:
        random.Random(arguments.seed).shuffle(paths)
    cases = map(read_case, paths)
    gradable = (case for case in cases if can_be_graded(case, intended=arguments.intended))
    return list(islice(gradable, arguments.limit))


def main(argv=None):
    arguments = parse_arguments(argv)
    cases = choose_cases(arguments)
    if not cases:
        sys.exit(f"{arguments.folder} holds no .json file with tests. Give maskbench/data.")
    counts = Counter()
    with closing(Grader(intended=arguments.intended)) as grader:
        for case in tqdm(cases, disable=None, leave=False):
            grade = grader.grade(case)
            counts[grade.name] += 1
            if grade.name == "unsound" or (arguments.verbose and grade.name != "exact"):
                tqdm.write(f"{grade.name:9}{case.name}: {grade.detail[:LONGEST_DETAIL]!a}")
    reading = "intended" if arguments.intended else "literal"
    print(f"{len(cases):,} schemas, in the {reading} reading:")
    for name in ("exact", "narrower", "unsound", "refused"):
        print(f"{name:9}{counts[name]:7,}{counts[name] / len(cases):8.1%}")
    return 1 if counts["unsound"] else 0


if __name__ == "__main__":
    sys.exit(main())
