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
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.drafts.drafter import Drafter
from vllm_structured_plugin.table.table import Table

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
    table = Table(core.manager.service.vocabulary, 2**27, 10)
    drafter = Drafter(table, core.encode, DRAFTER_WIDTH)
    first, *later = (_drafting_over_filling(core, drafter, rng) for _ in range(1 + WAVES))
    yield f"drafting time over fill time, {BATCH} requests, first wave", first
    yield f"drafting time over fill time, {BATCH} requests", statistics.median(later)


def _drafting_over_filling(core, drafter, rng):
    """For one wave. The steps are the same for both: the drafter's own drafts get the masks."""
    # These are by request id.
    requests = {}
    followed = {}
    latest = {}  # the tokens of the last step
    to_come = {}
    for job in workloads.shared(BATCH, rng):
        request = core.start(job.constraint)
        cursor = request.structured_output_request.grammar.cursor
        key = request.request_id
        requests[key] = request
        followed[key] = drafter.follow(cursor.program, cursor.ends)
        latest[key] = []
        to_come[key] = [*core.encode(job.text), core.eos]

    drafting_seconds = 0.0
    filling_seconds = 0.0
    while to_come:
        looked_up = {key: rng.choices(tokens, k=DRAFTER_WIDTH) for key, tokens in to_come.items()}
        started = time.perf_counter()
        drafts = {key: drafter.draft(followed[key], latest[key], looked_up[key]) for key in to_come}
        drafted = time.perf_counter()
        core.manager.grammar_bitmask(requests, list(to_come), drafts)
        filled = time.perf_counter()
        drafting_seconds += drafted - started
        filling_seconds += filled - drafted

        for key, tokens in to_come.items():
            count = _right_drafts(drafts[key], tokens) + 1
            latest[key] = tokens[:count]
            del tokens[:count]
            assert core.manager.accept_tokens(requests[key], latest[key])
        to_come = {key: tokens for key, tokens in to_come.items() if tokens}
    return drafting_seconds / filling_seconds


def _right_drafts(drafts, tokens):
    """How many come before the first wrong one."""
    count = 0
    for draft, token in zip(drafts, tokens, strict=False):
        if draft != token:
            break
        count += 1
    return count
