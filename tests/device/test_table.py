"""A table leaves just the logits that the reference does, and refuses what it cannot know."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from vllm_structured_plugin.device import check, kernel, plain, records
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, MissingMaskError, Sizes

ROOT = Path(__file__).parents[2]
SMALL = Sizes(table_bytes=2**20, tokens=100, requests=2, rows_per_request=1)


def words(*values):
    return np.array(values, np.int64).astype(np.int32)


def step_of(number, start, new_words, ids, own_rows=()):
    own = words(*own_rows).reshape(-1, SMALL.row_words)
    return MaskStep(number, start, words(*new_words), own, words(*ids))


def tokens_left(table, step):
    """Give one value for each of its requests, which have one row each."""
    count = len(step.ids)
    logits = torch.zeros(count, SMALL.tokens, device=table.device)
    starts = torch.arange(count + 1, dtype=torch.int32, device=table.device)
    table.install(step)
    table.apply(logits, step.ids, list(range(count)), starts)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


# A row that allows 0, 33 and 99, at 1. A record at 5 takes it as it is, and one at 7 patches it.
ROW_AND_RECORDS = [1, 2, 0, 8, 1, 0, 1, 2, 1, 0, 2, 2**31]


def test_masks_worked_out_by_hand(device):
    table = DeviceTable(SMALL, device)
    first = step_of(0, 1, ROW_AND_RECORDS, ids=[5, 7])
    assert tokens_left(table, first) == [[0, 33, 99], [0, 95, 99]]
    second = step_of(1, first.end, [], ids=[~1, records.UNMASKED], own_rows=[0] * 4 + [6, 0, 0, 0])
    assert tokens_left(table, second) == [[1, 2], list(range(100))]
    assert tokens_left(table, step_of(2, first.end, [], ids=[7])) == [[0, 95, 99]]


def random_step(number, start, known, sizes, rng):
    """`known` are the ids that the table has. This step's are added."""
    patch_counts = rng.choice([0, 1, 15, 16, 17, 200, records.MAX_PATCHES], 3)
    new_words, new_ids = check.random_masks(sizes.row_words, patch_counts, start, rng)
    known += new_ids
    own_rows = check.random_words(2 * sizes.row_words, rng).reshape(2, -1)
    count = rng.integers(1, sizes.requests + 1) * sizes.rows_per_request
    ids = rng.choice([*known, ~0, ~1, records.UNMASKED], count).astype(np.int32)
    return MaskStep(number, start, new_words, own_rows, ids)


@pytest.mark.parametrize(
    ("tokens", "rows_per_request", "dtype"),
    [
        (33, 1, torch.float32),
        (8192, 2, torch.float16),
        (8193, 3, torch.float32),
        (50_257, 1, torch.float32),
        pytest.param(151_936, 9, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_random_steps_give_the_reference_result(device, tokens, rows_per_request, dtype):
    if dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("needs CUDA")
    sizes = Sizes(2**20, tokens, 3, rows_per_request)
    table = DeviceTable(sizes, device)
    host_table = np.zeros(sizes.table_bytes // 4, np.int32)
    rng = np.random.default_rng(tokens)
    results = []
    for number in range(12):
        if number % 5 == 0:
            start, known = records.FIRST_ADDRESS, []
        step = random_step(number, start, known, sizes, rng)
        start = step.end
        # Some requests have no constraint, and some fewer rows of logits than masks.
        batch_indices = rng.permutation(5)[: len(step.ids) // rows_per_request].tolist()
        starts = [0, *rng.integers(1, rows_per_request + 1, 5).cumsum().tolist()]
        padded = torch.rand(starts[-1], tokens + 7, device=device).to(dtype)
        expected = padded.to("cpu", copy=True)
        rows = plain.rows_of(step, host_table)
        expected[:, :tokens] = plain.masked(expected[:, :tokens], rows, batch_indices, starts)

        table.install(step)
        starts_on_device = torch.tensor(starts, dtype=torch.int32, device=device)
        table.apply(padded[:, :tokens], step.ids, batch_indices, starts_on_device)
        results.append((padded, expected))
    assert all(torch.equal(actual.cpu(), expected) for actual, expected in results)
    assert sum(expected.isinf().any() for _, expected in results) >= 9


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (step_of(2, 13, [], ids=[5]), "never arrived"),
        (step_of(1, 20, [], ids=[5]), "never arrived"),
        (step_of(1, 13, [0] * 2**18, ids=[5]), "larger table"),
        (step_of(1, 13, [], ids=[13]), "never sent"),
        (step_of(1, 13, [], ids=[~0]), "never sent"),
        (step_of(1, records.FIRST_ADDRESS, [], ids=[5]), "never sent"),
    ],
    ids=["a step lost", "words lost", "too large", "unknown id", "no such own row", "cleared"],
)
def test_a_mask_that_the_table_lacks_is_an_error(device, step, message):
    table = DeviceTable(SMALL, device)
    table.install(step_of(0, 1, ROW_AND_RECORDS, ids=[5]))
    with pytest.raises(MissingMaskError, match=message):
        tokens_left(table, step)


def test_a_clear_makes_up_for_lost_steps(device):
    table = DeviceTable(SMALL, device)
    assert tokens_left(table, step_of(9, 1, ROW_AND_RECORDS, ids=[5])) == [[0, 33, 99]]


@pytest.mark.parametrize("rows_per_request", [1, 9])
def test_the_start_up_check_passes_and_leaves_no_masks(device, rows_per_request):
    table = DeviceTable(Sizes(2**20, 20_000, 1, rows_per_request), device)
    assert check.fault(table, torch.float32) is None
    with pytest.raises(MissingMaskError):
        table.install(step_of(5, 13, [], ids=[5]))


@pytest.mark.parametrize("row", range(5))
def test_the_check_finds_a_fault_at_any_position(device, row):
    class Forgetful(DeviceTable):
        def stage(self, ids, batch_indices):
            ids = ids.copy()
            ids[row] = records.UNMASKED
            super().stage(ids, batch_indices)

    assert "differ" in check.fault(Forgetful(Sizes(2**20, 100, 2, 3), device), torch.float32)


def test_the_check_finds_a_kernel_that_is_wrong_or_does_not_run(device, monkeypatch):
    table = DeviceTable(Sizes(2**20, 20_000, 1, 1), device)
    monkeypatch.setattr(records, "PATCH_WORD", records.PATCH_INDEX)  # on the host only
    monkeypatch.setattr(records, "PATCH_INDEX", 1)
    assert "differ" in check.fault(table, torch.float32)
    monkeypatch.undo()
    monkeypatch.setattr(kernel, "BLOCK_WORDS", 3)
    assert "power of 2" in check.fault(table, torch.float32)


def test_a_device_that_a_kernel_has_left_unusable_stops_start_up(device, monkeypatch):
    def synchronize(device):
        raise RuntimeError("an illegal memory access was encountered")

    table = DeviceTable(Sizes(2**20, 100, 1, 1), device)
    monkeypatch.setattr(torch.get_device_module(device), "synchronize", synchronize)
    with pytest.raises(check.DeviceLostError, match=r"illegal memory access.*send_masks_as"):
        check.fault(table, torch.float32)


@pytest.fixture
def cuda_table(device):
    """Checked, so its kernel is compiled."""
    if device.type == "cpu":
        pytest.skip("needs CUDA")
    table = DeviceTable(SMALL, device)
    assert check.fault(table, torch.float32) is None
    return table


@pytest.mark.gpu
def test_a_step_neither_waits_for_the_device_nor_keeps_its_memory(device, cuda_table):
    logits = torch.zeros(2, SMALL.tokens, device=device)
    starts = torch.arange(3, dtype=torch.int32, device=device)
    allocated = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = step_of(0, 1, ROW_AND_RECORDS, ids=[7, ~0], own_rows=[1, 0, 0, 0])
        cuda_table.install(step)
        cuda_table.apply(logits, step.ids, [0, 1], starts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() == allocated


@pytest.mark.gpu
def test_steps_that_queue_up_behind_a_busy_device_keep_their_masks(device, cuda_table):
    count = 6
    logits = torch.zeros(count, 1, SMALL.tokens, device=device)
    starts = torch.arange(2, dtype=torch.int32, device=device)
    torch.cuda._sleep(10**9)
    for number in range(count):
        step = step_of(number, 1, [], ids=[~0], own_rows=[1 << number, 0, 0, 0])
        cuda_table.install(step)
        cuda_table.apply(logits[number], step.ids, [0], starts)
    assert logits.isfinite().nonzero()[:, -1].tolist() == list(range(count))


def test_the_benchmark_runs_without_vllm():
    absent = "sys.modules.update(dict.fromkeys(['vllm', 'numba', 'pydantic', 'transformers']))"
    program = f"import sys; {absent}; from benchmarks.device import main; main()"
    tiny = ["--requests", "2", "--drafts", "1", "--tokens", "1000", "--steps", "2"]
    command = [sys.executable, "-c", program, *tiny]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "| ids |" in output
    assert "| whole rows |" in output


def test_the_kernels_compile_for_real_gpus():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.device.compile_for_gpus"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output.split() == [
        f"{name}/sm_{architecture}/{dtype}"
        for architecture in (80, 90, 100)
        for name in ("apply_masks", "guide", "locate", "improve", "advance")
        for dtype in ("bf16", "fp32")
    ]
