"""Each way to draft, on the real engine with random weights, beside no speculation at all."""

import json
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import jsonschema
import pytest

from tests.support.with_vllm.drafting_engines import CASES, SAMPLED, SAMPLES, SCHEMA, WITH_SAMPLES

pytestmark = [pytest.mark.engine, pytest.mark.slow]

SPECULATING = [name for name, case in CASES.items() if case.speculation]
CHANGING = "grammar, changing counts"
ACCEPTED = "spec_decode_num_accepted_tokens"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    command = [sys.executable, "-m", "tests.support.with_vllm.drafting_engines", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=1200)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("case", SPECULATING)
def test_greedy_text_is_that_without_speculation(found, case):
    """In a mixed batch with a tool call, reasoning and a budget, and through preemption."""
    baseline = found[CASES[case].baseline]
    assert found[case]["tokens"] == baseline["tokens"]
    assert found[case]["marks"] == baseline["marks"]
    assert found[case]["marks"]["reasoning"] == "finish_within_budget"
    assert found[case]["num_preemptions"] > 0
    jsonschema.validate(json.loads(found[case]["texts"]["json"]), SCHEMA)


def test_a_step_verifies_a_number_of_drafts_for_each_request_or_none(found):
    steps = found[CHANGING]["draft counts"]
    assert any(len(counts) > 1 for counts in steps)
    assert any(before and not during for before, during in pairwise(steps[:-2]))
    assert found[CHANGING][ACCEPTED] > 2 * found["eagle unguided"][ACCEPTED]


@pytest.mark.parametrize(
    "case", [case for case in SPECULATING if case not in ("eagle unguided", CHANGING)]
)
def test_the_grammar_gets_drafts_accepted_that_a_random_drafter_would_miss(found, case):
    tokens = sum(map(len, found[case]["tokens"].values()))
    assert found[case][ACCEPTED] > tokens / 3 > 2 * found["eagle unguided"][ACCEPTED]


def test_both_of_vllms_ways_to_run_mtp_are_among_the_cases(found):
    assert found["mtp"]["speculator"] == "MTPSpeculator"
    assert found["mtp, a module a draft"]["speculator"] == "MultiModuleMTPSpeculator"


@pytest.mark.parametrize("case", WITH_SAMPLES)
def test_sampling_keeps_its_distribution(found, case):
    """Such weights like all tokens the same. A draft that was simply taken would always win."""
    counts = Counter(found[case]["samples"])
    assert counts.keys() == {SAMPLED[:2], SAMPLED[:3], SAMPLED}
    expected = SAMPLES / 3
    chi_squared = sum((count - expected) ** 2 / expected for count in counts.values())
    assert chi_squared < 13.8  # which chance passes once in 1,000 times
