"""What only this plugin is measured on: long outputs, budgets, busy compilers, size, drafting."""

import json
import random
import statistics
import threading
import time
from functools import partial

from tqdm import tqdm

from benchmarks import workloads
from benchmarks.replay import replay
from benchmarks.workloads import Job
from harness.text import record
from vllm_structured_plugin.common.constraint import Constraint

BATCH = 256
WAVES = 3  # after one that warms up
DRAFTER_WIDTH = 8


def measure(model):
    """Each figure, by what it measures."""
    from harness.core import Core

    drafts_for = {
        _long_outputs: 4,
        _endings: 4,
        _while_compiling: 4,
        _sizes: 0,
        _drafting: DRAFTER_WIDTH,
    }
    figures = {}
    for part, width in tqdm(drafts_for.items(), desc=f"{'growth':18}", unit="case"):
        with Core(model, drafts=width, batch=BATCH) as core:
            figures.update(part(core, random.Random(0)))
    return figures


def _warm_waves(core, make_jobs, rng, **sampling):
    waves = [replay(core, make_jobs(), rng, **sampling) for _ in range(1 + WAVES)]
    return waves[1:]


def _us_per_row(waves):
    return 1e6 * statistics.median(wave.per_row for wave in waves)


def _long_outputs(core, rng):
    item = workloads.schema(rng, 5)
    constraint = {"json": {"type": "array", "items": item}}
    tokens_an_item = len(core.encode(workloads.job(item, rng).text))

    def make_jobs(length):
        outputs = ([workloads.instance(item, rng) for _ in range(length)] for _ in range(16))
        return [Job(constraint, json.dumps(output)) for output in outputs]

    for tokens in (100, 3000, 30_000):
        length = max(tokens // tokens_an_item, 1)
        waves = _warm_waves(core, partial(make_jobs, length), rng)
        yield f"us a row, 16 outputs of {tokens:,} tokens", _us_per_row(waves)
        waves = _warm_waves(core, partial(make_jobs, length), rng, extra_args={"end_loops": True})
        yield f"us a row, 16 outputs of {tokens:,} tokens, with end_loops", _us_per_row(waves)


def _endings(core, rng):
    for option in (None, "finish_within_budget", "end_loops"):
        options = {option: True} if option else {}
        waves = _warm_waves(core, partial(workloads.shared, BATCH, rng), rng, extra_args=options)
        yield f"us a row, with {option or 'no option'}", _us_per_row(waves)


def _while_compiling(core, rng):
    compiler = core.manager.service.compiler
    done = threading.Event()

    def compile_new_schemas():
        own_rng = random.Random(1)
        while not done.is_set():
            text = json.dumps(workloads.schema(own_rng, 100))
            compiler.submit(Constraint("json", text)).result()

    thread = threading.Thread(target=compile_new_schemas)
    thread.start()
    try:
        waves = _warm_waves(core, partial(workloads.shared, BATCH, rng), rng)
    finally:
        done.set()
        thread.join()
    yield "us a row, while new schemas compile", _us_per_row(waves)
    yield "ms worst step, while new schemas compile", 1e3 * max(max(wave.steps) for wave in waves)


def _sizes(core, rng):
    """One compile, in one process. Random names keep each constraint out of the cache."""

    def names(count):
        return [f"{workloads.words(rng, 2)} {number}" for number in range(count)]

    def properties(count):
        return record(**{name: {"type": "string"} for name in names(count)})

    def chain(count):
        return workloads.reference_chain(count, {"enum": names(1)})

    def nested(count):
        if count == 0:
            return {"type": "null"}
        (name,) = names(1)
        return record(**{name: nested(count - 1)})

    def figures(what, kind, make, usual_count):
        for count in (usual_count, 10 * usual_count):
            seconds = []
            for _ in range(7):
                constraint = Constraint(kind, json.dumps(make(count)))
                started = time.perf_counter()
                program = core.manager.service.compiler.submit(constraint).result().target
                seconds.append(time.perf_counter() - started)
            yield f"ms to compile {count:,} {what}", 1e3 * statistics.median(seconds)
            yield f"KiB compiled for {count:,} {what}", program.size_bytes / 1024

    yield from figures("properties", "json", properties, 20)
    yield from figures("choices", "choice", names, 1000)
    yield from figures("references in a chain", "json", chain, 20)
    yield from figures("levels of nesting", "json", nested, 5)


def _drafting(core, rng):
    """Measure what the draft automaton adds on the scheduler's thread, with scripted drafts."""
    batches = {
        f"{BATCH} requests over 32 schemas": partial(workloads.shared, BATCH, rng),
        "48 requests, every schema new": partial(workloads.distinct, 48, rng),
    }
    for name in ("no automaton", "the automaton", "the automaton with masks"):
        if name != "no automaton":
            core.manager.send_draft_automaton(with_masks=name.endswith("masks"))
        for batch, make_jobs in batches.items():
            core.manager.service.runtime.table.clear()
            first, *later = (replay(core, make_jobs(), rng) for _ in range(1 + WAVES))
            for when, wave in (("first wave", first), ("last wave", later[-1])):
                median_ms = 1e3 * statistics.median(wave.full_steps)
                yield f"ms a step, {batch}, {name}, {when}", median_ms
            yield f"ms worst step, {batch}, {name}", 1e3 * max(first.steps)
