"""Drafts leave no trace, on every engine."""

import json

import numpy as np
import pytest
import torch
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from harness.core import Core
from harness.text import allowed, record
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded

TEXT = {"type": "string"}
UNION = {"anyOf": [record(a=TEXT), record(b=TEXT, c=TEXT)]}
OUTPUT, DETOUR = '{"b":"x y","c":"z"}', '{"a":"x"}'
WORDS = '"{\\"a\\":\\"" [a-z ]* "\\"}" | "{\\"b\\":\\"" [a-z ]* "\\",\\"c\\":\\"z\\"}"'
CONSTRAINTS = {
    "automaton": {"json": UNION},
    "llguidance": {"grammar": for_llguidance(f"start: %json {json.dumps(UNION)}")},
    "xgrammar": {"grammar": f'root ::= {WORDS} | "?" a\na[max_tokens=5] ::= "a"'},
    "named tokens": {"grammar": f"root ::= ({WORDS}) Token(17)? | ExcludeToken(17) Token(17)"},
}
each_engine = pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)


@pytest.fixture(scope="module", params=["smollm2", "gpt2"])
def any_core(request, core):
    if request.param == "smollm2":
        yield core
    else:
        with Core("openai-community/gpt2", drafts=3) as gpt2:
            yield gpt2


@each_engine
def test_each_row_is_that_of_a_request_that_saw_no_draft(any_core, constraint):
    core, rng = any_core, seeded()
    output, detour = [*core.encode(OUTPUT), core.eos], core.encode(DETOUR)
    request = core.start(constraint)
    for done, token in enumerate(output):
        noise = rng.choices([*output, -1, 10**6], k=3)
        for drafts in (detour[done:][:3], (output * 2)[done:][:3], noise, [token], []):
            rows, twin = core.rows(request, drafts).copy(), core.start(constraint)
            assert twin.structured_output_request.grammar.accept_tokens("", output[:done])
            for position, draft in enumerate([*drafts, -1]):
                assert np.array_equal(rows[position], core.rows(twin)[0])
                if draft not in allowed(rows[position]):
                    assert (rows[position + 1 :] == -1).all()
                    break
                assert twin.structured_output_request.grammar.accept_tokens("", [draft])
        assert core.commit(request, [token])


@each_engine
def test_the_stop_token_is_one_step_and_later_tokens_are_none(any_core, constraint):
    core = any_core
    request = core.start(constraint, OUTPUT)
    grammar, before = request.structured_output_request.grammar, core.allowed(request)
    assert grammar.validate_tokens([core.eos, core.eos]) == [core.eos]
    assert grammar.accept_tokens("", [core.eos, 5, 6])
    assert grammar.accept_tokens("", [7])
    grammar.rollback(0)
    grammar.rollback(-1)
    assert grammar.is_terminated()
    grammar.rollback(1)
    assert not grammar.is_terminated()
    assert core.allowed(request) == before
    grammar.reset()
    assert core.allowed(request) == core.allowed(core.start(constraint))


@each_engine
@pytest.mark.parametrize("bad", [-1, 10**6, 2**70, "end"])
def test_a_rejected_batch_changes_nothing(core, constraint, bad):
    request = core.start(constraint)
    grammar, before = request.structured_output_request.grammar, core.allowed(request)
    tokens = [*core.encode('{"'), core.eos if bad == "end" else bad]
    assert not grammar.accept_tokens("", tokens)
    assert grammar.validate_tokens(tokens) == tokens[:-1]
    assert core.allowed(request) == before


def test_trimming_keeps_the_valid_drafts_and_one_more(core):
    request, valid = core.start({"json": UNION}), core.encode('{"a')
    assert core.manager.trim_spec_tokens(request, [*valid, 0, 0, -1]) == [*valid, 0]


def test_a_batch_has_each_requests_rows_at_a_fixed_stride(core):
    requests = [core.start(constraint, '{"') for constraint in CONSTRAINTS.values()]
    drafts = {requests[0].request_id: core.encode('a":'), requests[2].request_id: core.encode("b")}
    by_id = {request.request_id: request for request in requests}
    rows = core.batch_rows(by_id, drafts)
    alone = [core.rows(request, drafts.get(key, ())) for key, request in by_id.items()]
    assert rows.dtype == np.int32
    assert np.array_equal(rows, np.concatenate(alone))


def test_the_backend_works_through_vllms_own_interface(core):
    backend = core.manager.backends["structured_plugin"]
    grammar = backend.compile_grammar(StructuredOutputOptions.CHOICE, '["7"]')
    bitmask = torch.zeros((2, backend.vocab_size // 32), dtype=torch.int32)
    grammar.fill_bitmask(bitmask, 1)
    assert allowed(bitmask[1].numpy()) == core.encode("7")
