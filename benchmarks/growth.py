"""What only this plugin is measured on: long outputs, budgets, busy compilers, size, drafting."""

import json
import random
import statistics
import threading
import time

from tqdm import tqdm

from benchmarks import workloads
from benchmarks.replay import replay
from benchmarks.workloads import Job
from harness.text import record
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.drafts.drafter import Drafter
from vllm_structured_plugin.table.table import Table

BATCH = 256


def measure(model):
    from harness.core import Core

    figures = {}
    parts = [(4, _long_outputs), (4, _budget), (4, _while_compiling), (0, _sizes), (8, _drafting)]
    for width, part in tqdm(parts, desc=f"{'growth':18}", unit="case"):
        with Core(model, drafts=width, batch=BATCH) as core:
            figures |= dict(part(core, random.Random(0)))
    return figures


def _warm(core, make, rng, **sampling):
    return [replay(core, make(), rng, **sampling) for _ in range(4)][1:]


def _per_row(waves):
    return 1e6 * statistics.median(wave.per_row for wave in waves)


def _long_outputs(core, rng):
    shape = {"type": "array", "items": workloads.schema(rng, 5)}
    each = len(core.encode(workloads.job(shape["items"], rng).text))
    for tokens in (100, 3000, 30_000):
        items_each = max(tokens // each, 1)

        def make(count=items_each):
            lists = (
                [workloads.instance(shape["items"], rng) for _ in range(count)] for _ in range(16)
            )
            return [Job({"json": shape}, json.dumps(items)) for items in lists]

        yield f"us a row, 16 outputs of {tokens:,} tokens", _per_row(_warm(core, make, rng))


def _budget(core, rng):
    for steered in (False, True):
        extra = {"finish_within_budget": steered}
        waves = _warm(core, lambda: workloads.shared(BATCH, rng), rng, extra_args=extra)
        yield f"us a row, finish_within_budget {steered}", _per_row(waves)


def _while_compiling(core, rng):
    compiler, done = core.manager.service.compiler, threading.Event()

    def compile_new_schemas():
        own = random.Random(1)
        while not done.is_set():
            compiler.submit(Constraint("json", json.dumps(workloads.schema(own, 100)))).result()

    thread = threading.Thread(target=compile_new_schemas)
    thread.start()
    try:
        waves = _warm(core, lambda: workloads.shared(BATCH, rng), rng)
    finally:
        done.set()
        thread.join()
    yield "us a row, while new schemas compile", _per_row(waves)
    yield "ms worst step, while new schemas compile", 1e3 * max(max(wave.steps) for wave in waves)


def _sizes(core, rng):
    def names(count):
        return [f"{workloads.words(rng, 2)} {number}" for number in range(count)]

    def chain(count):
        links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(count)}
        return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{count}": {"enum": names(1)}}}

    def nested(count):
        return record(**{names(1)[0]: nested(count - 1)}) if count else {"type": "null"}

    makers = {
        "properties": (20, "json", lambda n: record(**{k: {"type": "string"} for k in names(n)})),
        "choices": (1000, "choice", names),
        "references in a chain": (20, "json", chain),
        "levels of nesting": (5, "json", nested),
    }
    compiler = core.manager.service.compiler
    for what, (usual, kind, make) in makers.items():
        for count in (usual, 10 * usual):
            seconds = []
            for _ in range(7):
                constraint, started = Constraint(kind, json.dumps(make(count))), time.perf_counter()
                program = compiler.submit(constraint).result().target
                seconds.append(time.perf_counter() - started)
            yield f"ms to compile {count:,} {what}", 1e3 * statistics.median(seconds)
            yield f"KiB compiled for {count:,} {what}", len(program.code) / 1024


def _drafting(core, rng):
    """The same steps for both: the drafter's own drafts are the ones that get masks."""
    manager = core.manager
    drafter = Drafter(Table(manager.service.vocabulary, 2**27, 10), core.encode, 8)
    ratios = []
    for _ in range(4):
        jobs = workloads.shared(BATCH, rng)
        requests = {r.request_id: r for r in (core.start(job.constraint) for job in jobs)}
        left = {
            key: [*core.encode(job.text), core.eos] for key, job in zip(requests, jobs, strict=True)
        }
        cursors = {key: r.structured_output_request.grammar.cursor for key, r in requests.items()}
        outputs = {
            key: drafter.follow(cursor.program, cursor.ends) for key, cursor in cursors.items()
        }
        produced, drafting, filling = {key: [] for key in requests}, 0.0, 0.0
        while left:
            looked_up = {key: rng.choices(tokens, k=8) for key, tokens in left.items()}
            started = time.perf_counter()
            drafts = {
                key: drafter.draft(outputs[key], produced[key], looked_up[key]) for key in left
            }
            drafted = time.perf_counter()
            manager.grammar_bitmask(requests, list(left), drafts)
            drafting, filling = (
                drafting + drafted - started,
                filling + time.perf_counter() - drafted,
            )
            for key, tokens in left.items():
                pairs = enumerate(zip([*drafts[key], -1], tokens, strict=False))
                count = next((n + 1 for n, (draft, token) in pairs if draft != token), len(tokens))
                produced[key], left[key] = tokens[:count], tokens[count:]
                assert manager.accept_tokens(requests[key], produced[key])
            left = {key: tokens for key, tokens in left.items() if tokens}
        ratios.append(drafting / filling)
    yield "drafting time over fill time, 256 requests, first wave", ratios[0]
    yield "drafting time over fill time, 256 requests", statistics.median(ratios[1:])
