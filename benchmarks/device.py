"""A worker's share of a step on a GPU: ids beside whole rows. It needs no vLLM.

    python -m benchmarks.device

Both ways use the same kernel, which for a whole row does what vLLM's does. vLLM may hide its copy
of whole rows behind the forward pass, and there is none here. The masks are made up.
Without a GPU it runs in Triton's interpreter, whose times mean nothing.
"""

import argparse
import os
import statistics
import time

import numpy as np
import torch

from benchmarks.tables import print_table

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from vllm_structured_plugin.device import check, plain, records
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, Sizes

# Of the masks that each step adds: some at keys and punctuation, and some within strings.
PATCH_COUNTS = (2, 5, 20, 40, 150, 400)
WARM_UP_STEPS = 2
COLUMNS = ["requests", "drafts", "way", "KiB a step", "µs: host", "until the logits are masked"]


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


def measure(table, steps):
    """The medians for a row of the table, and the last step's logits."""
    sizes = table.sizes
    device = table.device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    logits = torch.empty(sizes.rows, sizes.tokens, dtype=dtype, device=device)
    starts = torch.arange(0, sizes.rows + 1, sizes.rows_per_request, device=device).int()
    batch_indices = list(range(sizes.requests))
    wait = torch.get_device_module(device).synchronize
    samples = []
    for step in steps:
        logits.zero_()
        wait()
        started = time.perf_counter()
        table.install(step)
        table.apply(logits, step.ids, batch_indices, starts)
        queued = time.perf_counter()
        wait()
        done = time.perf_counter()
        samples.append((step.nbytes / 1024, 1e6 * (queued - started), 1e6 * (done - started)))
    medians = map(statistics.median, zip(*samples[WARM_UP_STEPS:], strict=True))
    return list(medians), logits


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
    lines = []
    for requests in arguments.requests:
        for drafts in arguments.drafts:
            sizes = Sizes(32 * 2**20, arguments.tokens, requests, drafts + 1)
            table = DeviceTable(sizes, device)
            with_ids, logits = measure(table, steps_with_ids(sizes, count))
            with_rows, same_logits = measure(table, steps_with_rows(sizes, count))
            assert torch.equal(logits, same_logits), "the two ways disagree"
            lines.append([requests, drafts, "ids", *with_ids])
            lines.append([requests, drafts, "whole rows", *with_rows])
    print_table(COLUMNS, lines)


if __name__ == "__main__":
    main()
