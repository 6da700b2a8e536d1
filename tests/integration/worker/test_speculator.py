"""The speculator's work on the host. The engine's tests run it behind vLLM's look-up kernel."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.reasoning import ReasoningParserManager

from harness.text import record
from tests.support import thinking
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.worker.speculator import GrammarSpeculator

SCHEMA = {"json": record(favourite_colour={"type": "string"})}
LOOKED_UP = [7, 8, 9]


@pytest.fixture
def propose(thinker):
    """Gives the drafts that follow each output, for requests that begin in reasoning or not."""

    def run(*requests):
        tokens = torch.zeros((len(requests), 32), dtype=torch.int32)
        lengths = torch.zeros(len(requests), dtype=torch.int32)
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=tokens),
            total_len=SimpleNamespace(gpu=lengths),
            prompt_len=SimpleNamespace(np=np.ones(len(requests), np.int32)),
        )
        speculator = GrammarSpeculator(thinker.config, torch.device("cpu"), states)
        for slot, (is_reasoning, output) in enumerate(requests):
            request = thinker.start(SCHEMA)
            cursor = request.structured_output_request.grammar.cursor
            params = request.sampling_params
            drafting = messages.Drafting(cursor.program, cursor.ends, is_reasoning, None)
            messages.attach_drafting(params, drafting)
            sequence = thinker.encode(thinking.START + output)
            tokens[slot, : len(sequence)] = torch.tensor(sequence)
            lengths[slot] = len(sequence)
            added = SimpleNamespace(
                req_id=str(slot), sampling_params=params, prompt_token_ids=sequence[:1]
            )
            speculator.add_request(slot, added)
        batch = SimpleNamespace(
            req_ids=[str(slot) for slot in range(len(requests))],
            idx_mapping=torch.arange(len(requests)),
        )
        drafts = torch.tensor([LOOKED_UP] * len(requests))
        speculator._improve(drafts, batch)
        return drafts.tolist()

    return run


def test_the_grammar_drafts_only_once_reasoning_has_ended(thinker, propose):
    reasoning, answering = propose((True, 'hm {"'), (True, f'hm{thinking.END}{{"'))
    assert reasoning == LOOKED_UP
    assert answering == thinker.encode("favourite_colour")[:3]


@pytest.mark.parametrize("method", ["__init__", "find_reasoning_end"])
def test_a_parser_that_raises_costs_only_its_requests_drafts(thinker, propose, monkeypatch, method):
    class Broken(thinking.BorrowedTokens):
        pass

    setattr(Broken, method, lambda *args, **kwargs: 1 / 0)
    monkeypatch.setattr(ReasoningParserManager, "get_reasoning_parser", lambda name: Broken)
    broken, other = propose((True, f'hm{thinking.END}{{"'), (False, '{"'))
    assert broken == LOOKED_UP
    assert other == thinker.encode("favourite_colour")[:3]
