"""Masks on their way to real workers: pipeline stages, Ray, the batch sharder, a failed check."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch

from tests.support.with_vllm.handover_engine import ASKS_FOR_OWN_LOGPROBS, PATTERNS, SCHEMA

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.ranks]

ROW_BYTES = 49_152 // 8


def run(case, folder):
    command = [
        sys.executable,
        "-m",
        "tests.support.with_vllm.handover_engine",
        folder / "found",
        case,
    ]
    log = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=600)
    found = json.loads((folder / "found").read_text())
    in_json, _, *by_patterns = found["texts"]
    jsonschema.validate(json.loads(in_json), SCHEMA)
    assert all(map(re.fullmatch, PATTERNS, by_patterns))
    assert [error < 0.05 for error in found["logprob errors"]] == ASKS_FOR_OWN_LOGPROBS
    found["bytes a row"] = found["report"]["mask_bytes_sent"] / found["report"]["mask_rows"]
    (found["line"],) = re.findall("Masks go .*", log)
    return found


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or the CPU engine")
@pytest.mark.parametrize("case", ["pipeline", "ray"])
def test_ids_give_two_workers_the_texts_that_whole_rows_do(case, tmp_path):
    found = run(case, tmp_path)
    assert "as ids" in found["line"]
    assert found["bytes a row"] < 0.7 * ROW_BYTES  # with a new table, and a request in Lark
    assert found["texts"] == found["after a clear"] == found["with whole rows"]
    assert found["bytes once known"] < found["bytes after a clear"]
    if case == "pipeline":  # with drafts, the bytes also depend on the clock and on what is learnt
        assert found["bytes after a clear"] == found["report"]["mask_bytes_sent"]
    else:
        assert found["lost step"] not in (None, "TimeoutError")


def test_after_a_failed_check_whole_rows_go(tmp_path):
    found = run("broken kernel", tmp_path)
    assert "whole rows, since the kernel failed its check" in found["line"]
    assert found["bytes a row"] == ROW_BYTES
