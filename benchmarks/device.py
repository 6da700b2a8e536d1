"""Checks every Triton kernel against its plain twin on a GPU, and times it. It needs no vLLM.

    python -m benchmarks.device

Masks by id are timed beside whole rows. Both use the same kernel, which for a whole row does what
vLLM's does. vLLM may hide its copy of whole rows behind the forward pass, and there is none here.
The masks and the draft automaton are made up. It exits with 1 if a kernel is wrong.
Without a GPU it runs in Triton's interpreter, whose times mean nothing.
"""

import argparse
import os
import statistics
import time
from functools import partial

import numpy as np
import torch

from benchmarks.tables import print_table

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from vllm_structured_plugin.device import check, plain, records
from vllm_structured_plugin.device.drafting.check import Trial
from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.device.drafting.walker import Walker
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, Sizes

# Of the masks that each step adds: some at keys and punctuation, and some within strings.
PATCH_COUNTS = (2, 5, 20, 40, 150, 400)
WARM_UP_STEPS = 2
COLUMNS = ["requests", "drafts", "way", "KiB a step", "µs: host", "until it is done"]


def steps_with_ids(sizes, count):
    rng = np.random.default_rng(0)
    no_rows = np.zeros((0, sizes.row_words), np.int32)
    start = records.FIRST_ADDRESS
    known = []
    for number in range(count):
        new_words, new_ids = check.random_masks(sizes.row_words, PATCH_COUNTS, start, rng)
        known += new_ids
        ids = rng.choice(known, sizes.rows).astype(np.int32)
        step = MaskStep(number, start, new_words, no_rows, ids)
        start = step.end
        yield step


def steps_with_rows(sizes, count):
    """The same masks."""
    host_table = np.zeros(sizes.table_bytes // 4, np.int32)
    ids = ~np.arange(sizes.rows, dtype=np.int32)
    for step in steps_with_ids(sizes, count):
        rows = plain.rows_of(step, host_table)
        yield MaskStep(step.number, records.FIRST_ADDRESS, step.new_words[:0], rows, ids)


def logit_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def timed(launch, device):
    """The µs until it is queued, and until it is done."""
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    launch()
    queued = time.perf_counter()
    wait()
    return 1e6 * (queued - started), 1e6 * (time.perf_counter() - started)


def medians(samples):
    return list(map(statistics.median, zip(*samples[WARM_UP_STEPS:], strict=True)))


def measure(table, steps):
    """The medians for a row of the table, and the last step's logits."""
    sizes = table.sizes
    device = table.device
    logits = torch.empty(sizes.rows, sizes.tokens, dtype=logit_dtype(device), device=device)
    starts = torch.arange(0, sizes.rows + 1, sizes.rows_per_request, device=device).int()
    batch_indices = list(range(sizes.requests))

    def mask(step):
        table.install(step)
        table.apply(logits, step.ids, batch_indices, starts)

    samples = []
    for step in steps:
        logits.zero_()
        samples.append((step.nbytes / 1024, *timed(partial(mask, step), device)))
    return medians(samples), logits


def faults(table, walker, spellings):
    """Run the checks of a worker's start-up, for each type that logits may have."""
    device = table.device
    dtypes = [torch.float32] + [torch.bfloat16, torch.float16] * (device.type == "cuda")
    found = {f"masks, {dtype}": check.fault(table, dtype) for dtype in dtypes}
    if walker:
        trial = Trial(walker, spellings)
        found["locate, improve"] = check.fault_of(trial.improves, walker.forget, device)
        for dtype in dtypes:
            guides = partial(trial.guides, table, dtype)
            found[f"advance, guide, {dtype}"] = check.fault_of(guides, walker.forget, device)
            table.forget()
    return [f"{kernels}: {fault}" for kernels, fault in found.items() if fault]


def measure_drafts(table, walker, spellings, count):
    """The medians for a step of the method `grammar`, and for one draft of a guided model."""
    sizes = table.sizes
    device = table.device
    rng = np.random.default_rng(0)
    (step,) = steps_with_ids(sizes, 1)
    table.install(step)
    words, addresses = Trial(walker, spellings).random_automaton(np.unique(step.ids))
    nodes = rng.choice(addresses, sizes.requests).astype(np.int32)
    update = DraftUpdate(0, 0, words, np.zeros((2, 0), np.int32), nodes)

    drafts = torch.randint(sizes.tokens, (sizes.requests, walker.draft_count), device=device)
    ones = torch.ones(sizes.requests, dtype=torch.int64, device=device)
    logits = torch.zeros(sizes.requests, sizes.tokens, dtype=logit_dtype(device), device=device)

    def draft():
        walker.locate(update, list(range(sizes.requests)), drafts, ones)
        walker.improve(drafts, ones[:, None])

    guide = partial(walker.guide, logits, table, ones, ones[0], drafts)
    return [
        medians([(kibibytes, *timed(launch, device)) for _ in range(count)])
        for launch, kibibytes in ((draft, update.nbytes / 1024), (guide, 0))
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, nargs="+", default=[16, 256, 1024])
    parser.add_argument("--drafts", type=int, nargs="+", default=[0, 4, 8])
    parser.add_argument("--tokens", type=int, default=151_936, help="in the vocabulary")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    print(torch.cuda.get_device_name() if has_gpu else "No GPU: these times mean nothing.")
    count = WARM_UP_STEPS + arguments.steps
    rng = np.random.default_rng(0)
    spellings = [rng.bytes(length) for length in rng.integers(1, 8, arguments.tokens)]
    lines = []
    for requests in arguments.requests:
        for drafts in arguments.drafts:
            sizes = Sizes(32 * 2**20, arguments.tokens, requests, drafts + 1)
            table = DeviceTable(sizes, device)
            walker = Walker(sizes, spellings, device) if drafts else None
            if found := faults(table, walker, spellings):
                raise SystemExit("\n".join(found))
            with_ids, logits = measure(table, steps_with_ids(sizes, count))
            with_rows, same_logits = measure(table, steps_with_rows(sizes, count))
            assert torch.equal(logits, same_logits), "the two ways disagree"
            lines.append([requests, drafts, "ids", *with_ids])
            lines.append([requests, drafts, "whole rows", *with_rows])
            if walker:
                drafting, guiding = measure_drafts(table, walker, spellings, count)
                lines.append([requests, drafts, "drafts from the grammar", *drafting])
                lines.append([requests, drafts, "guiding one draft", *guiding])
    print("Every kernel agrees with its plain twin.")
    print_table(COLUMNS, lines)


if __name__ == "__main__":
    main()
