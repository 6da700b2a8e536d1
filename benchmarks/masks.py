"""Scheduler-thread time for masks, beside vLLM's own backends. `make bench` runs this."""

import argparse
import json
import os
import platform
import random
import statistics
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import psutil
from tqdm import tqdm

from benchmarks import growth, handover, plots, workloads
from benchmarks.processes import isolated
from benchmarks.replay import replay
from benchmarks.tables import print_table

BACKENDS = ("structured_plugin", "xgrammar", "guidance")
GENERATED = {
    "shared": workloads.shared,
    "tools": workloads.tools,
    "regex": workloads.regexes,
    "distinct": workloads.distinct,
}
OWN_DATA = "yours"  # the name of the workload that --data gives
WAVES = 3  # after one that warms up
USUAL_BATCH = 256
DISTINCT_BATCH = 48  # smaller, since each of its requests is compiled


class Case(NamedTuple):
    workload: str
    batch: int


class Measurement(NamedTuple):
    """Of one backend."""

    rows: list[dict]  # one for each case and number of drafts
    memory_mib: float


def cases(workload_names, batches):
    """The first workload is run at every batch size, and each other at one."""
    first, *others = workload_names
    planned = [Case(first, batch) for batch in batches]
    for name in others:
        usual = DISTINCT_BATCH if name == "distinct" else USUAL_BATCH
        planned.append(Case(name, min(usual, max(batches))))
    return planned


def usable(model, path):
    """The user's jobs that every backend takes."""
    from harness.core import Core

    everything = workloads.from_file(path)
    jobs = everything
    for backend in BACKENDS:
        with Core(model, backend=backend) as core:
            jobs = [job for job in jobs if _takes(core, job)]
    print(f"{len(jobs)} of {len(everything)} lines are taken by all of {', '.join(BACKENDS)}.")
    return jobs


def _takes(core, job):
    try:
        return core.takes(job.constraint, job.text, max_tokens=10**6)
    except Exception:  # each backend refuses in its own way
        return False


def measure(backend, model, planned, widths, own_jobs):
    """Runs in a process of its own, so that its memory can be told apart."""
    from harness.core import Core, engine_config

    engine_config(model)  # loads what every backend needs, which is not counted
    memory_before = psutil.Process().memory_info().rss
    largest_batch = max(case.batch for case in planned)
    if backend == "guidance":  # it refuses that workload's tag
        planned = [case for case in planned if case.workload != "tools"]
    rows = []
    with tqdm(total=len(planned) * len(widths), desc=f"{backend:18}", unit="case") as progress:
        for width in widths:
            with Core(model, drafts=width, backend=backend, batch=largest_batch) as core:
                for case in planned:
                    rng = random.Random(f"{case.workload}{case.batch}{width}")
                    waves = [
                        replay(core, _jobs(case, own_jobs, rng), rng) for _ in range(1 + WAVES)
                    ]
                    rows.append(_summary(backend, case, width, waves))
                    progress.update()
                memory = _memory() - memory_before
            del core  # or its tables would still be there beside the next one's
    return Measurement(rows, memory / 2**20)


def _jobs(case, own_jobs, rng):
    if case.workload == OWN_DATA:
        return rng.choices(own_jobs, k=case.batch)
    return GENERATED[case.workload](case.batch, rng)


def _memory():
    process = psutil.Process()
    return sum(each.memory_info().rss for each in (process, *process.children()))


def _summary(backend, case, width, all_waves):
    cold, *waves = all_waves
    steps = sorted(step for wave in waves for step in wave.steps)
    return {
        "backend": backend,
        "workload": case.workload,
        "batch": case.batch,
        "drafts": width,
        "us_per_row": 1e6 * statistics.median(wave.per_row for wave in waves),
        "ms_per_step": 1e3 * statistics.fmean(step for wave in waves for step in wave.full_steps),
        "ms_p99_step": 1e3 * steps[int(0.99 * len(steps))],
        "ms_worst_step": 1e3 * steps[-1],
        "ms_worst_cold_step": 1e3 * max(cold.steps),
        "ms_to_admit": 1e3 * statistics.median(wave.admission for wave in waves),
    }


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--data", type=Path, help='your own JSONL of {"schema": ..., "output": ...}'
    )
    source.add_argument(
        "--only",
        nargs="+",
        choices=GENERATED,
        help="only these, on the scheduler thread",
    )
    parser.add_argument("--model", help="whose tokenizer to use; Tekken's 131,072 tokens if none")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256, 1024])
    parser.add_argument("--drafts", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    return parser.parse_args()


def _report(rows, memory, growth_figures, handover_rows, folder):
    in_order = sorted(rows, key=itemgetter("workload", "drafts", "batch"))
    print_table(list(rows[0]), [row.values() for row in in_order])
    sizes = ", ".join(f"{backend} {mib:.0f}" for backend, mib in memory.items())
    print(f"\nMiB of memory added: {sizes}")
    for name, value in growth_figures.items():
        print(f"{name}: {value:.2f}")

    folder.mkdir(parents=True, exist_ok=True)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    everything = {
        "machine": machine,
        "steps": rows,
        "memory_mib": memory,
        "plugin": growth_figures,
        "handover": handover_rows,
    }
    (folder / "masks.json").write_text(json.dumps(everything, indent=1))
    plots.draw(rows, memory, folder)
    if handover_rows:
        handover.report(handover_rows)
        plots.draw_handover(handover_rows, folder)
    print(f"\nThis is time on the host, not throughput. Plots are in {folder}.")


def main():
    arguments = _parse_arguments()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if arguments.data:
        workloads.from_file(arguments.data)  # a bad file is reported before anything slow
        planned = cases([OWN_DATA], arguments.batches)
    else:
        planned = cases(arguments.only or GENERATED, arguments.batches)

    with workloads.large_vocabulary() as tekken:
        model = arguments.model or tekken
        own_jobs = []
        if arguments.data:
            own_jobs = isolated(usable, model, arguments.data)
            if not own_jobs:
                raise SystemExit("Nothing is left to compare.")
        measured = {
            backend: isolated(measure, backend, model, planned, arguments.drafts, own_jobs)
            for backend in BACKENDS
        }
        growth_figures = {}
        handover_rows = []
        if not (arguments.data or arguments.only):
            growth_figures = isolated(growth.measure, model)
            handover_rows = handover.measure(model)
    rows = [row for measurement in measured.values() for row in measurement.rows]
    memory = {backend: measurement.memory_mib for backend, measurement in measured.items()}
    _report(rows, memory, growth_figures, handover_rows, arguments.out)


if __name__ == "__main__":
    main()
