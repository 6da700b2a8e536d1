"""Where an output may end, as the scheduler decides it."""

import hashlib
import json
import pickle
from contextlib import ExitStack

import jsonschema
import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from harness.core import Core
from harness.text import allowed, record, tag
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from tests.support.with_vllm import thinking
from tests.support.with_vllm.logs import plugin_log
from tests.support.with_vllm.scripted import Engine
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.integration.shared import messages

TEXT = {"type": "string"}
NOTE = {"json": record(note=TEXT)}
WITHIN = {"finish_within_budget": True}
CALL = {
    "type": "tag",
    "begin": "<f>",
    "content": {"type": "json_schema", "json_schema": NOTE["json"]},
    "end": "</f>",
}
TOOLS = {
    "structural_tag": json.dumps(
        tag({"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL]})
    )
}


@pytest.mark.parametrize(
    "constraint", [NOTE, {"grammar": for_llguidance(f"start: %json {json.dumps(NOTE['json'])}")}]
)
def test_a_stop_token_ends_a_whole_value_and_cuts_none(core, constraint):
    (special,), (word,) = core.encode("<|endoftext|>"), core.encode(" the")
    request = core.start(constraint, '{"note": "a the', stop_token_ids=[special, word])
    assert not request.is_finished()
    assert special not in core.allowed(request)
    assert core.commit(request, core.encode('"}'))
    assert core.allowed(request) == sorted([special, core.eos, word])
    assert core.commit(request, [word])
    assert (request.status, request.stop_reason) == (RequestStatus.FINISHED_STOPPED, word)


def test_a_stop_token_that_is_text_does_not_hide_max_tokens(core):
    tokens = core.encode('{"note": "a the')
    request = core.start(NOTE, max_tokens=len(tokens), stop_token_ids=tokens[-1:])
    assert core.commit(request, tokens)
    assert (request.status, request.stop_reason) == (RequestStatus.FINISHED_LENGTH_CAPPED, None)


def test_with_ignore_eos_only_stop_tokens_follow(core):
    request = core.start(NOTE, '{"note": ""}', ignore_eos=True)
    assert core.commit(request, [core.eos])
    assert [allowed(row) for row in core.rows(request, [core.eos] * 3)] == [[core.eos]] * 4


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hi", ".", "\n", "You", ":"],
        ["Hi", ".", "\n", "Y", "o", "u", ":"],
        ["Hi", ".", "\n\n", "You", ':"'],
    ],
)
def test_a_stop_string_is_found_however_it_is_split(core, pieces):
    tokens = [token for piece in pieces for token in core.encode(piece)]
    request = core.start({"regex": r"(?s)Hi\..*"}, stop=["\nYou:"])
    assert core.commit(request, [*tokens, *core.encode(" and more")])
    assert list(request.output_token_ids) == tokens
    assert messages.unpack(request.stop_reason).stop_reason == "\nYou:"


@pytest.mark.parametrize(
    "constraint", [{"regex": r"a\.\.?\.?"}, {"grammar": for_llguidance('start: "a." "."? "."?')}]
)
def test_within_one_token_the_first_match_after_a_whole_text_counts(core, constraint):
    request = core.start(constraint, "a", stop=["."])
    assert core.commit(request, core.encode("..."))
    assert messages.unpack(request.stop_reason).hit == (".", 1, None)


def test_a_stop_string_counts_outside_tags_but_not_inside(core):
    request = core.start(TOOLS, 'ok <f>{"note": "a, b"}</f>', stop=[","])
    assert not request.is_finished()
    assert core.commit(request, core.encode(" so, then"))
    assert request.status == RequestStatus.FINISHED_STOPPED


@pytest.mark.parametrize("setting", ["allowed_token_ids", "bad_words"])
def test_a_setting_that_leaves_no_token_fails_the_request_with_the_cause(core, setting):
    values = {"allowed_token_ids": core.encode("1x"), "bad_words": ["12"]}
    request = core.start({"choice": ["12"]}, "1", **{setting: values[setting]})
    assert (core.rows(request)[0] == -1).all()
    assert not core.commit(request, core.encode("x"))
    assert setting in request.stop_reason


def test_reasoning_is_free_until_it_ends_even_within_a_step(thinker):
    request = thinker.start(NOTE, "hm, so", prompt=thinking.START)
    rows = thinker.rows(request, thinker.encode(f' yes{thinking.END}{{"'))
    assert allowed(rows[0]) == allowed(rows[1]) == list(range(len(thinker.tokenizer)))
    assert allowed(rows[2]) == thinker.allowed(thinker.start(NOTE))
    assert allowed(rows[3]) == thinker.allowed(thinker.start(NOTE, '{"'))
    assert thinker.commit(request, thinker.encode(f' yes{thinking.END}{{"note": ""}}'))
    assert thinker.allowed(request) == [thinker.eos]


def test_a_stop_string_counts_in_reasoning(thinker):
    assert thinker.start(NOTE, "hm, so", prompt=thinking.START, stop=[","]).is_finished()


SCHEMAS = [
    record(story=TEXT, year={"type": "integer", "minimum": 1900}),
    {"type": "array", "minItems": 2, "items": record(mail={**TEXT, "format": "email"})},
    {"type": "object", "properties": {"kid": {"$ref": "#"}, "bio": {**TEXT, "minLength": 30}}},
    {"type": "array", "items": {"enum": ["a", "bb", "c" * 40]}, "uniqueItems": True, "minItems": 3},
]


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("budget", [32, 45])
def test_a_steered_output_is_valid_and_ends_in_time(core, schema, budget):
    rng = seeded(budget)
    for _ in range(5):
        request = core.start({"json": schema}, max_tokens=budget, extra_args=WITHIN)
        jsonschema.validate(json.loads(core.walk(request, rng)), schema)
        assert request.status == RequestStatus.FINISHED_STOPPED


def test_only_a_steered_output_is_marked(core):
    for budget, mark in ((12, "finish_within_budget"), (200, None)):
        request = core.start(NOTE, '{"note": "a b c d e', max_tokens=budget, extra_args=WITHIN)
        assert core.commit(request, [*core.encode('"}'), core.eos])
        assert request.stop_reason == mark


def test_far_from_the_limit_no_mask_changes(core):
    steered, plain = core.start(NOTE, extra_args=WITHIN), core.start(NOTE)
    for token in core.encode('{"note": "a b"}'):
        assert np.array_equal(core.rows(steered), core.rows(plain))
        assert core.commit(steered, [token])
        assert core.commit(plain, [token])


def test_steering_is_the_same_under_drafts(core):
    head, drafts = '{"note": "a', core.encode(" b c d")
    limits = {"max_tokens": len(core.encode(head)) + 4, "extra_args": WITHIN}
    rows, twin = (
        core.rows(core.start(NOTE, head, **limits), drafts),
        core.start(NOTE, head, **limits),
    )
    for row, draft in zip(rows[:3], drafts, strict=True):
        assert allowed(row) == core.allowed(twin)
        core.commit(twin, [draft])
    assert drafts[2] not in allowed(rows[2])


def test_the_context_limit_is_a_budget_too(core):
    request = core.start(NOTE, '{"note": "', prompt="a " * 1005, extra_args=WITHIN)
    assert "note" in json.loads(core.walk(request, seeded()))


def test_a_tool_call_is_closed_within_the_budget(core):
    request = core.start(TOOLS, '<f>{"note": "', max_tokens=20, extra_args=WITHIN)
    assert "</f>" in core.walk(request, seeded())


def test_a_budget_ends_reasoning_in_time(thinker):
    request = thinker.start(NOTE, prompt=thinking.START, max_tokens=20, extra_args=WITHIN)
    while not request.structured_output_request.reasoning_ended:
        assert thinker.commit(request, thinker.allowed(request)[-1:])
    thought = request.num_output_tokens
    thinker.walk(request, seeded())
    assert thought > 10
    assert "note" in json.loads(thinker.tokenizer.decode(request.output_token_ids[thought:-1]))
    assert request.stop_reason == "finish_within_budget"


def test_a_budget_too_small_fails_at_once_with_what_is_needed(core):
    needed = len(core.encode('{"note":""}')) + 1
    with pytest.raises(RefusalError, match=r"needs \d+ tokens") as caught:
        core.start(NOTE, max_tokens=3, extra_args=WITHIN)
    said = int(str(caught.value).split("needs ")[1].split()[0])
    assert said <= needed
    request = core.start(NOTE, max_tokens=said, extra_args=WITHIN)
    assert json.loads(core.walk(request, seeded())).keys() == {"note"}


def test_a_refusal_in_the_engine_is_logged(core):
    with plugin_log() as lines, pytest.raises(RefusalError):
        core.wait(request := core.submit(NOTE, max_tokens=3, extra_args=WITHIN))
    digest = hashlib.sha256(json.dumps(NOTE["json"]).encode()).hexdigest()[:12]
    assert f"Request {request.request_id}: constraint {digest} is refused" in lines[0]


def test_the_prefill_leg_of_a_disaggregated_request_has_no_budget(core):
    options = {**WITHIN, "kv_transfer_params": {"do_remote_decode": True}}
    request = core.start(NOTE, max_tokens=1, extra_args=options)
    assert core.allowed(request) == core.allowed(core.start(NOTE))


def test_a_budget_is_refused_where_it_cannot_work(core):
    with pytest.raises(Exception, match="only llguidance or xgrammar reads"):
        core.start({"grammar": for_llguidance('start: "a"')}, extra_args=WITHIN)


def test_min_tokens_bans_an_ordinary_stop_token_only_where_it_would_end(core):
    (comma,) = core.encode(",")
    request = core.start({"regex": "[0-9]+,[0-9]+"}, "1", stop_token_ids=[comma], min_tokens=9)
    assert comma not in request.sampling_params.all_stop_token_ids  # which the sampler would ban
    assert comma in core.allowed(request)
    assert core.commit(request, core.encode(",2"))
    assert comma not in core.allowed(request)


def test_a_worker_that_unpickles_the_parameters_bans_no_more(core):
    (comma,), (special,) = core.encode(","), core.encode("<|endoftext|>")
    request = core.start({"regex": "[0-9]+"}, stop_token_ids=[comma, special], min_tokens=1)
    received = pickle.loads(pickle.dumps(request.sampling_params))
    assert received.all_stop_token_ids == {special, core.eos}
    assert core.commit(request, core.encode("1,"))
    assert request.stop_reason == comma


def test_an_output_that_just_fits_is_not_marked(core):
    request = core.start({"choice": ["A", "B"]}, "A", max_tokens=2, extra_args=WITHIN)
    assert core.commit(request, [core.eos])
    assert request.stop_reason is None


@pytest.fixture
def masking(core, monkeypatch):
    """Starts a server with `--masked-token-ids`."""

    def start(text):
        monkeypatch.setattr(core.config.model_config, "masked_token_ids", core.encode(text))
        return stack.enter_context(Core())

    with ExitStack() as stack:
        yield start


def test_masked_tokens_that_leave_nothing_fail_the_request_with_the_cause(masking):
    server = masking("7")
    request = server.start({"choice": ["a7"]}, "a")
    assert len(server.allowed(request)) > 1000  # or the sampler would have no token at all
    assert not server.commit(request, server.encode("x"))
    assert "masked_token_ids" in request.stop_reason


def test_masked_tokens_that_cannot_empty_a_row_leave_a_request_on_the_quick_path(masking):
    server = masking("<repo_name> the")
    assert server.start({"regex": "[a-z ]+"}).structured_output_request.grammar.is_plain
    spelled = server.start({"grammar": for_llguidance("start: <repo_name>")})
    assert not spelled.structured_output_request.grammar.is_plain


@pytest.mark.parametrize("drafted", [False, True])
def test_sampling_masks_are_held_back_with_their_tokens(thinker, monkeypatch, drafted):
    monkeypatch.setattr(thinker.config.model_config, "return_sampling_mask", True)
    engine = Engine(thinker)
    script = thinker.encode("a b c a b d e")
    params = engine.params({"regex": "[a-z ]+"}, stop=[" b d x"], top_k=5)
    chunks = engine.generate("Hi", params, script, script if drafted else ())
    assert drafted or max(len(chunk.token_ids) for chunk in chunks) > 1
    for chunk in chunks:
        assert chunk.sampling_mask.token_ids == [[token] for token in chunk.token_ids]
