"""Scheduler-thread time for masks, beside vLLM's own backends. `make bench` runs this."""

import argparse
import json
import multiprocessing
import os
import platform
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from tqdm import tqdm

from benchmarks import growth, plots, workloads
from benchmarks.replay import replay

OURS = "structured_plugin"
BACKENDS = (OURS, "xgrammar", "guidance")
GENERATED = {
    "shared": workloads.shared,
    "tools": workloads.tools,
    "regex": workloads.regexes,
    "distinct": workloads.distinct,
}
WAVES = 3  # after one that warms up


def cases(arguments):
    """(workload, batch). The first workload is run at every batch size."""
    first, *others = ["yours"] if arguments.data else GENERATED
    usual = min(256, max(arguments.batches))
    return [(first, batch) for batch in arguments.batches] + [
        (name, min(48, usual) if name == "distinct" else usual) for name in others
    ]


def usable(model, path):
    """The user's jobs that every backend takes."""
    from harness.core import Core

    jobs = everything = workloads.from_file(path)
    for backend in BACKENDS:
        with Core(model, backend=backend) as core:
            jobs = [job for job in jobs if _takes(core, job)]
    print(f"{len(jobs)} of {len(everything)} lines are taken by all of {', '.join(BACKENDS)}.")
    return jobs


def _takes(core, job):
    try:
        return core.takes(*job, max_tokens=10**6)
    except Exception:  # each backend refuses in its own way
        return False


def measure(backend, model, arguments, own_jobs):
    """Runs in a process of its own, so that its memory can be told apart."""
    from harness.core import Core, engine_config

    engine_config(model)
    before, results = psutil.Process().memory_info().rss, []
    plan = [case for case in cases(arguments) if (backend, case[0]) != ("guidance", "tools")]
    progress = tqdm(total=len(plan) * len(arguments.drafts), desc=f"{backend:18}", unit="case")
    for width in arguments.drafts:
        with Core(model, drafts=width, backend=backend, batch=max(arguments.batches)) as core:
            for name, batch in plan:
                rng = random.Random(f"{name}{batch}{width}")
                make = GENERATED.get(name) or (lambda count, rng: rng.choices(own_jobs, k=count))
                waves = [replay(core, make(batch, rng), rng) for _ in range(1 + WAVES)]
                results.append(_summary(backend, name, batch, width, waves))
                progress.update()
            memory = _memory() - before
        del core
    progress.close()
    return results, memory / 2**20


def _memory():
    process = psutil.Process()
    return sum(each.memory_info().rss for each in (process, *process.children()))


def _summary(backend, name, batch, width, all_waves):
    cold, *waves = all_waves
    steps = sorted(step for wave in waves for step in wave.steps)
    return {
        "backend": backend,
        "workload": name,
        "batch": batch,
        "drafts": width,
        "us_per_row": 1e6 * statistics.median(wave.per_row for wave in waves),
        "ms_per_step": 1e3 * statistics.fmean(step for wave in waves for step in wave.full_steps),
        "ms_p99_step": 1e3 * steps[int(0.99 * len(steps))],
        "ms_worst_step": 1e3 * steps[-1],
        "ms_worst_cold_step": 1e3 * max(cold.steps),
        "ms_to_admit": 1e3 * statistics.median(wave.admission for wave in waves),
    }


def report(results):
    columns = list(results[0])
    print("\n| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    for row in sorted(results, key=lambda row: (row["workload"], row["drafts"], row["batch"])):
        print(
            "| "
            + " | ".join(f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values())
            + " |"
        )


def _isolated(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help='your own JSONL of {"schema": ..., "output": ...}'
    )
    parser.add_argument("--model", help="whose tokenizer to use; Tekken's 131,072 tokens if none")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256, 1024])
    parser.add_argument("--drafts", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if arguments.data:
        workloads.from_file(arguments.data)  # a bad file is reported before anything slow

    with workloads.large_vocabulary() as tekken:
        model = arguments.model or tekken
        own_jobs = _isolated(usable, model, arguments.data) if arguments.data else None
        if own_jobs == []:
            raise SystemExit("Nothing is left to compare.")
        measured = {name: _isolated(measure, name, model, arguments, own_jobs) for name in BACKENDS}
        alone = {} if arguments.data else _isolated(growth.measure, model)
    results = [row for rows, _ in measured.values() for row in rows]
    memory = {name: megabytes for name, (_, megabytes) in measured.items()}
    report(results)
    print(
        "\nMiB of memory added:", ", ".join(f"{name} {size:.0f}" for name, size in memory.items())
    )
    for name, value in alone.items():
        print(f"{name}: {value:.2f}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    everything = {"machine": machine, "steps": results, "memory_mib": memory, "plugin": alone}
    (arguments.out / "masks.json").write_text(json.dumps(everything, indent=1))
    plots.draw(results, memory, arguments.out)
    print(f"\nThis is time on the scheduler thread, not throughput. Plots are in {arguments.out}.")


if __name__ == "__main__":
    main()
