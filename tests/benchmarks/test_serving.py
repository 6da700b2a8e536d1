"""The simulated server's stand-in, against the plain twins and on a real engine core."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.serving import sampler
from tests.support.drafting import look_up
from vllm_structured_plugin.device import check, plain
from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.drafting.plain import PlainWalker
from vllm_structured_plugin.device.drafting.walker import packed
from vllm_structured_plugin.device.records import FIRST_ADDRESS, UNMASKED
from vllm_structured_plugin.device.step import MaskStep

WIDTH = 4


def random_automaton(rng, tokens):
    """Over the symbols 0 to 2, of which each node forbids some."""
    size = records.EDGES + 3 * records.EDGE_SIZE
    nodes = [len(records.NOWHERE_RECORD) + size * number for number in range(6)]
    words = list(records.NOWHERE_RECORD)
    for _ in nodes:
        words += [rng.integers(-1, tokens), rng.choice(nodes), rng.integers(3), UNMASKED, 3]
        for symbol in range(3):
            words += [records.symbols(symbol, symbol), rng.choice([records.FORBIDDEN, *nodes])]
    return np.array(words, np.int32), nodes


def test_it_drafts_as_the_plain_walker_does():
    rng = np.random.default_rng(0)
    spellings = [[0], [1], [2], [0, 1], [2, 2]]
    walker = PlainWalker(spellings)
    for _ in range(300):
        words, nodes = random_automaton(rng, len(spellings))
        walker.words = words.tolist()
        script = rng.integers(len(spellings), size=(1, 9), dtype=np.int32)
        start = np.array([rng.choice(nodes)], np.int32)
        drafts = np.zeros((1, WIDTH), np.int32)
        position, slot = np.array([9]), np.array([0])
        table = packed(spellings).numpy()
        sampler.propose(script, position - 2, position, slot, start, words, table, drafts)

        tokens = script[0].tolist()
        node = walker.after(int(start[0]), tokens[-2:])
        assert drafts[0].tolist() == walker.improved(node, *look_up(tokens, WIDTH))


def test_it_counts_the_tokens_that_their_masks_forbid():
    rng = np.random.default_rng(0)
    words, ids = check.random_masks(4, [0, 2, 4], FIRST_ADDRESS, rng)
    ids = np.array([*ids, UNMASKED, ~0] * 20, np.int32)
    step = MaskStep(0, FIRST_ADDRESS, words, check.random_words(4, rng)[None], ids)
    table = np.zeros(step.end, np.int32)
    bits = np.unpackbits(plain.rows_of(step, table).view(np.uint8), axis=1, bitorder="little")
    script = rng.integers(128, size=(1, len(ids)), dtype=np.int32)
    zero, end = np.array([0]), np.array([len(ids)])
    found = sampler.count_forbidden(script, zero, end, zero, zero, ids, table, step.own_rows)
    assert found == np.sum(bits[np.arange(len(ids)), script[0]] == 0) > 0


@pytest.mark.engine
@pytest.mark.slow
def test_the_real_scheduler_gives_few_requests_all_drafts_and_many_only_the_sure_ones(tmp_path):
    """The stand-in also checks every token against its mask, and that no request fails."""
    out = tmp_path / "points.json"
    sweep = "--setups drafts --models 70B --workloads half --requests 4 256".split()
    command = [sys.executable, "-m", "benchmarks.serving", *sweep, "--out", out]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=900)
    few, many = json.loads(out.read_text())
    assert few["drafts_per_step"] > 2
    assert 0 < many["drafts_per_step"] < 2
    assert many["tokens_per_step"] > 1
