"""Tokens a second of a simulated server: vLLM's real scheduler and engine core, and no GPU.

    python -m benchmarks.serving

A stand-in worker plays known outputs at the pace of a modelled H100: see `gpu.py`. The host's time
is real, so run nothing beside it.
"""

import argparse
import json
import multiprocessing
import os
import sys
from pathlib import Path

from benchmarks import workloads
from benchmarks.processes import isolated
from benchmarks.serving import gpu
from benchmarks.serving.traffic import WORKLOADS
from benchmarks.tables import print_table
from vllm_structured_plugin.integration.cpu_engine.environment import prepare

# The backend, the most drafts, and whether requests keep their constraints.
SETUPS = {
    "unconstrained": ("xgrammar", 0, False),
    "xgrammar": ("xgrammar", 0, True),
    "guidance": ("guidance", 0, True),
    "plugin": ("structured_plugin", 0, True),
    "drafts": ("structured_plugin", 8, True),
}
_MAX_IDLE_SHARE = 0.02  # of a run that the GPU alone limits


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--models", nargs="+", choices=gpu.MODELS, default=list(gpu.MODELS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 256, 512])
    parser.add_argument("--prompt-tokens", type=int, default=64, help="that are not in the cache")
    parser.add_argument(
        "--executor", choices=["uni", "mp"], help="by default, mp for a model on several GPUs"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a file for every result, as JSON")
    arguments = parser.parse_args()
    if min(*arguments.requests, arguments.prompt_tokens) < 1:
        parser.error("--requests and --prompt-tokens must be at least 1")
    return arguments


def run_all(arguments):
    """Return each setup's result, by model, workload and concurrency."""
    from benchmarks.serving import load  # vLLM reads the environment when it is imported

    multiprocessing.set_forkserver_preload([load.__name__])  # so that vLLM is imported once
    points = {}
    with workloads.large_vocabulary() as folder:
        for model in arguments.models:
            for name in arguments.setups:
                print(f"Simulating {name} on {model}", file=sys.stderr, flush=True)
                sweep = folder, load.Setup(*SETUPS[name]), model, arguments
                results = isolated(load.sweep, *sweep, start_method="forkserver")
                for point, result in results.items():
                    points.setdefault((model, *point), {})[name] = result
    return points


def write_points(points, path):
    lines = [
        {"model": model, "workload": workload, "requests": requests, "setup": name}
        | found._asdict()
        for (model, workload, requests), results in points.items()
        for name, found in results.items()
    ]
    path.write_text(json.dumps(lines, indent=1))


def print_points(points, setups):
    print("\nSimulated tokens a second, and in brackets the GPU's idle share.")
    rows = []
    for point, results in points.items():
        cells = [results.get(name) for name in setups]
        row = [
            f"{cell.tokens_per_second:,.0f} ({cell.idle_share:.0%})" if cell else "refuses"
            for cell in cells
        ]
        if "drafts" in setups:
            row.append(results["drafts"].tokens_per_step)
        rows.append([*point, *row])
    extra = ["tokens a step with drafts"] if "drafts" in setups else []
    print_table(["model", "workload", "requests", *setups, *extra], rows)


def print_ratios(points, name, other, requests):
    ratios = {
        point: results[name].tokens_per_second / results[other].tokens_per_second
        for point, results in points.items()
        if name in results and other in results
    }
    if not ratios:
        return
    worst = min(ratios, key=ratios.get)
    where = "{}, {}, {} requests".format(*worst)
    print(f"\nSimulated: {name} against {other}. The worst is {ratios[worst]:.2f}, at {where}.")
    lines = dict.fromkeys(point[:2] for point in ratios)
    rows = [[*line, *(ratios[*line, count] for count in requests)] for line in lines]
    print_table(["model", "workload", *requests], rows)


def print_check(points):
    """Where the GPU never waits, the stand-in's clock must add up to the roofline's formula."""
    free = [results["unconstrained"] for results in points.values() if "unconstrained" in results]
    ratios = [
        result.tokens_per_second / result.by_arithmetic
        for result in free
        if result.idle_share < _MAX_IDLE_SHARE
    ]
    if ratios:
        print(
            f"\nOn the {len(ratios)} unconstrained runs in which the GPU did not wait, the "
            f"stand-in gave {min(ratios):.2f} to {max(ratios):.2f} of the formula's speed."
        )


def main():
    arguments = parse_arguments()
    prepare()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # no position is ever computed
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    points = run_all(arguments)
    if arguments.out:
        write_points(points, arguments.out)

    print(gpu.ASSUMPTIONS.format(prompt_tokens=arguments.prompt_tokens))
    print_points(points, arguments.setups)
    print_ratios(points, "plugin", "xgrammar", arguments.requests)
    print_ratios(points, "plugin", "unconstrained", arguments.requests)
    print_ratios(points, "drafts", "unconstrained", arguments.requests)
    print_ratios(points, "drafts", "plugin", arguments.requests)
    print_check(points)


if __name__ == "__main__":
    main()
