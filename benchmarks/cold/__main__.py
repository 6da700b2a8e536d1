"""MaskBench's cold measure: each schema is met once, beside vLLM's backends and other libraries.

    git clone --depth 1 https://github.com/guidance-ai/jsonschemabench
    python -m benchmarks.cold jsonschemabench/maskbench/data --limit 500

A request is admitted with a schema that the contender has never seen, and writes that schema's
first valid instance. vLLM's backends run through its manager, and the rest through their own APIs.
The figures are over the schemas that all contenders serve.
"""

import argparse
import json
import os
from pathlib import Path

from benchmarks import maskbench, workloads
from benchmarks.cold import contenders
from benchmarks.cold.isolation import measure
from benchmarks.cold.summary import COLUMNS, summary
from benchmarks.tables import print_table


def _valid_texts(case):
    return [instance.text for instance in case.instances if instance.is_valid]


def _parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cold",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    maskbench.add_arguments(parser)
    parser.add_argument("--backends", nargs="+", choices=contenders.NAMES, default=contenders.NAMES)
    parser.add_argument(
        "--llguidance", metavar="FOLDER", help="holds another version, for the row of its own API"
    )
    parser.add_argument("--model", help="whose tokenizer to use; Tekken's 131,072 tokens if none")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one schema")
    parser.add_argument("--out", type=Path, help="write each schema's timings to this JSON file")
    return parser.parse_args()


def main():
    arguments = _parse_arguments()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    chosen = maskbench.choose_cases(arguments, _valid_texts)
    cases = {case.schema: case for case in chosen}.values()  # a second copy would not be cold
    jobs = [workloads.Job({"json": case.schema}, _valid_texts(case)[0]) for case in cases]
    reading = "intended" if arguments.intended else "literal"
    measured = {}
    with workloads.large_vocabulary() as tekken:
        settings = contenders.Settings(arguments.model or tekken, reading, arguments.llguidance)
        for name in arguments.backends:
            try:
                label = contenders.label(name, settings)
            except LookupError as advice:
                print(advice)
                continue
            measured[label] = measure(name, settings, jobs, arguments.timeout)

    if arguments.out:
        names = [case.name for case in cases]
        by_name = {key: dict(zip(names, each, strict=True)) for key, each in measured.items()}
        arguments.out.write_text(json.dumps(by_name))
    compared = sum(map(all, zip(*measured.values(), strict=True)))
    if not compared:
        raise SystemExit("No schema is served by all contenders.")
    print(f"{len(jobs):,} schemas. The times are over the {compared:,} that all contenders serve.")
    print_table(COLUMNS, summary(measured))


if __name__ == "__main__":
    main()
