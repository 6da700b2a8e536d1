"""For how many real schemas every valid instance can be generated, and no invalid one.

The data is MaskBench, from guidance-ai/jsonschemabench, with the labels that its authors gave it:

    git clone --depth 1 https://github.com/guidance-ai/jsonschemabench
    python -m benchmarks.exactness jsonschemabench/maskbench/data

Each instance is written by `json.dumps` and fed to the mask table byte by byte, so neither vLLM nor
a model is loaded. The exit status is 1 if an invalid instance gets through.
"""

import argparse
import sys
from collections import Counter
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from benchmarks import maskbench
from vllm_structured_plugin.common.constraint import Constraint, JsonStyle, KeyOrder
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table
from vllm_structured_plugin.serving.compiler import SharedCompiler

MAX_DETAIL_LENGTH = 160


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
    """Compiles and runs schemas as a server does. The literal reading takes keys in any order."""

    def __init__(self, *, intended):
        options = Options()
        key_order = KeyOrder.OPTIONAL_LATE if intended else KeyOrder.ANY
        self._style = JsonStyle(intended=intended, key_order=key_order)
        self._vocabulary = Vocabulary.of_bytes()
        self._table = Table(self._vocabulary, options.table_bytes, options.mask_budget_ms)
        self._compiler = SharedCompiler(self._vocabulary, options, Stats())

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
        matcher = Runtime(self._table).matcher(program, frozenset({end}))
        return matcher.accept([*text.encode(errors="surrogatepass"), end])


def can_be_graded(case, *, intended):
    # The intended reading lets OpenAPI's "nullable" allow null, which the labels call invalid.
    if intended and '"nullable"' in case.schema:
        return False
    return bool(case.instances)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    maskbench.add_arguments(parser)
    parser.add_argument("--verbose", action="store_true", help="list every schema that is inexact")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    cases = maskbench.choose_cases(arguments, partial(can_be_graded, intended=arguments.intended))
    counts = Counter()
    with closing(Grader(intended=arguments.intended)) as grader:
        for case in tqdm(cases, disable=None, leave=False):
            grade = grader.grade(case)
            counts[grade.name] += 1
            if grade.name == "unsound" or (arguments.verbose and grade.name != "exact"):
                tqdm.write(f"{grade.name:9}{case.name}: {grade.detail[:MAX_DETAIL_LENGTH]!a}")
    reading = "intended" if arguments.intended else "literal"
    print(f"{len(cases):,} schemas, in the {reading} reading:")
    for name in ("exact", "narrower", "unsound", "refused"):
        print(f"{name:9}{counts[name]:7,}{counts[name] / len(cases):8.1%}")
    return 1 if counts["unsound"] else 0


if __name__ == "__main__":
    sys.exit(main())
