"""A step's masks on their whole way on the host, beside vLLM's own backends.

That is the fill, vLLM's message queue to a worker process, and the worker's copy into staging
memory. Accepting the step's tokens is counted too. `make bench` runs this with the rest.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from contextlib import contextmanager

import numpy as np
from tqdm import tqdm

from benchmarks import workloads
from benchmarks.processes import isolated
from benchmarks.replay import replay
from benchmarks.tables import print_table

WAYS = {
    "structured_plugin": {},
    "structured_plugin, whole rows": {"options": {"send_masks_as": "rows"}},
    "xgrammar": {"backend": "xgrammar"},
    "guidance": {"backend": "guidance"},
}
BATCHES = (1, 16, 256, 1024)
DRAFTS = (4, 8)
WAVES = 2  # after one that warms up


def _work(queue_handle, sizes, engine):
    """A worker with no device. It tells the engine when it has staged each step."""
    import torch
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    from vllm_structured_plugin.device.step import MaskStep
    from vllm_structured_plugin.device.table import DeviceTable

    table = DeviceTable(sizes, torch.device("cpu"))
    staged_rows = np.ones((sizes.rows, sizes.row_words), np.int32)
    queue = MessageQueue.create_from_handle(queue_handle, 0)
    queue.wait_until_ready()
    while (output := queue.dequeue(indefinite=True)) is not None:
        request_ids = output.structured_output_request_ids
        masks = output.grammar_bitmask
        places = {request_id: index for index, request_id in enumerate(request_ids)}
        batch_indices = [places[request_id] for request_id in request_ids]
        if isinstance(masks, MaskStep):
            table.install(masks)
            table.stage(masks.ids, batch_indices)
        else:
            staged_rows[: len(masks)] = masks
        engine.send(time.perf_counter())  # on Linux all processes share this clock


@contextmanager
def _worker(sizes):
    """Gives a function that sends it a step, and returns when that was staged."""
    from vllm import envs
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.v1.core.sched.output import GrammarOutput

    queue = MessageQueue(1, 1, max_chunk_bytes=envs.VLLM_MQ_MAX_CHUNK_BYTES_MB * 2**20)
    context = multiprocessing.get_context("spawn")
    times, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(queue.export_handle(), sizes, sender))
    process.start()
    sender.close()

    def deliver(request_ids, masks):
        queue.enqueue(GrammarOutput(request_ids, masks))
        return times.recv()

    try:
        queue.wait_until_ready()
        yield deliver
    finally:
        queue.enqueue(None)
        process.join()


def _measure_way(way, model, batches, widths):
    from harness.core import Core
    from vllm_structured_plugin.common.options import Options
    from vllm_structured_plugin.device.table import Sizes

    rows = []
    for width in tqdm(widths, desc=f"{way:30}", unit="width"):
        with Core(model, drafts=width, batch=max(batches), **WAYS[way]) as core:
            tokens = core.config.model_config.get_vocab_size()
            sizes = Sizes(Options().device_table_bytes, tokens, max(batches), width + 1)
            with _worker(sizes) as deliver:
                for batch in batches:
                    rng = random.Random(f"{batch} {width}")
                    waves = [
                        replay(core, workloads.shared(batch, rng), rng, deliver=deliver)
                        for _ in range(1 + WAVES)
                    ]
                    steps = [step for wave in waves[1:] for step in wave.full_steps]
                    ms_per_step = 1e3 * statistics.median(steps)
                    case = {"backend": way, "batch": batch, "drafts": width}
                    rows.append({**case, "ms_per_step": ms_per_step})
    return rows


def measure(model, batches=BATCHES, widths=DRAFTS):
    """A row for each way, batch size and number of drafts."""
    return [row for way in WAYS for row in isolated(_measure_way, way, model, batches, widths)]


def report(rows):
    by_case = {}
    for row in rows:
        times = by_case.setdefault((row["drafts"], row["batch"]), {})
        times[row["backend"]] = row["ms_per_step"]
    lines = []
    for case, times in by_case.items():
        ratio = min(times["xgrammar"], times["guidance"]) / times["structured_plugin"]
        lines.append([*case, *times.values(), ratio])
    print("\nms a step, from the fill to a worker's staging:")
    print_table(["drafts", "requests", *WAYS, "times faster"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="whose tokenizer to use; Tekken's 131,072 tokens if none")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--drafts", type=int, nargs="+", default=DRAFTS)
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with workloads.large_vocabulary() as tekken:
        report(measure(arguments.model or tekken, arguments.batches, arguments.drafts))


if __name__ == "__main__":
    main()
