"""A stop token that the model picks while it reasons, from the scheduler to the client's text."""

import pytest
from vllm.sampling_params import RequestOutputKind

from harness.text import record
from tests.support.with_vllm import thinking
from tests.support.with_vllm.scripted import text_of, tokens_of

NOTE = {"json": record(note={"type": "string"})}
ANSWER = '{"note": "a, b"}'
SHOWN = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
EXPECTED = f"hm, so{thinking.END}{ANSWER}"


@pytest.fixture
def engine(scheduled):
    return scheduled


def script(core, end=None):
    """Of a model that never closes its reasoning."""
    return [*core.encode("hm, so"), end or core.eos, *core.encode(ANSWER)]


def generate(engine, tokens, drafts=(), constraint=NOTE, **sampling):
    params = engine.params(constraint, **sampling)
    return engine.generate(thinking.START, params, tokens, drafts)


@pytest.mark.parametrize("drafted", ["nothing", "the model's wish", "the outcome"])
@pytest.mark.parametrize(
    "sampling", [{}, {"stop": ["zz"]}, {"flat_logprobs": True}], ids=["plain", "stop", "flat"]
)
def test_the_client_gets_the_marker_in_its_place(engine, drafted, sampling):
    core = engine.core
    drafts = {
        "nothing": [],
        "the model's wish": script(core),
        "the outcome": core.encode(f"hm, so{core.tokenizer.eos_token}{thinking.END}{ANSWER}"),
    }
    chunks = generate(engine, script(core), drafts[drafted], logprobs=0, **SHOWN, **sampling)
    assert (text_of(chunks), chunks[-1].finish_reason) == (EXPECTED, "stop")
    assert tokens_of(chunks) == [*core.encode(EXPECTED), core.eos]
    for chunk in chunks:
        assert [token for entry in chunk.logprobs for token in entry] == chunk.token_ids


def test_a_stop_string_that_spells_the_stop_token_does_not_cut_the_answer(engine):
    chunks = generate(engine, script(engine.core), stop=[engine.core.tokenizer.eos_token], **SHOWN)
    assert text_of(chunks) == EXPECTED


def test_a_whole_reply_shows_no_stop_token(engine):
    whole = RequestOutputKind.FINAL_ONLY
    (reply,) = generate(engine, script(engine.core), output_kind=whole, **SHOWN)
    assert reply.text == EXPECTED


def test_where_special_tokens_are_skipped_the_ids_are_all_that_the_model_saw(engine):
    core = engine.core
    chunks = generate(engine, script(core))
    assert text_of(chunks) == f"hm, so{ANSWER}"
    assert tokens_of(chunks)[3:5] == [core.eos, *core.encode(thinking.END)]


def test_a_special_stop_token_ends_reasoning_too(engine):
    (stop,) = engine.core.encode("<|endoftext|>")
    chunks = generate(engine, script(engine.core, stop), stop_token_ids=[stop], **SHOWN)
    assert (text_of(chunks), chunks[-1].stop_reason) == (EXPECTED, None)


def test_an_ordinary_stop_token_stays_text_even_below_min_tokens(engine):
    comma = engine.core.encode(",")
    chunks = generate(engine, script(engine.core), stop_token_ids=comma, min_tokens=3, **SHOWN)
    assert text_of(chunks) == EXPECTED


def test_with_ignore_eos_the_answer_follows(engine):
    chunks = generate(engine, script(engine.core), ignore_eos=True, max_tokens=20)
    assert (text_of(chunks), chunks[-1].finish_reason) == (f"hm, so{ANSWER}", "length")


def test_as_the_last_token_it_is_no_stop(engine):
    chunks = generate(engine, script(engine.core), max_tokens=4, **SHOWN)
    assert (text_of(chunks), chunks[-1].finish_reason) == ("hm, so", "length")


def test_it_is_the_end_if_the_answer_may_be_empty(engine):
    chunks = generate(engine, script(engine.core), constraint={"regex": "a*"}, **SHOWN)
    assert (text_of(chunks), chunks[-1].finish_reason) == ("hm, so", "stop")


@pytest.mark.parametrize("budget", range(4, 10))
def test_it_fits_any_budget(engine, budget):
    core = engine.core
    chunks = generate(
        engine,
        [*core.encode("hm, so"), core.eos],
        script(core),
        {"choice": ["yes"]},
        max_tokens=budget,
        extra_args={"finish_within_budget": True},
        **SHOWN,
    )
    assert text_of(chunks).endswith(f"{thinking.END}yes")
    assert chunks[-1].finish_reason == "stop"


def test_a_marker_that_the_request_bans_fails_it_with_the_cause(engine):
    tokens = script(engine.core)
    chunks = generate(engine, tokens, allowed_token_ids=tokens)
    assert chunks[-1].finish_reason == "error"
    assert "allowed_token_ids" in chunks[-1].stop_reason


@pytest.mark.parametrize(("marker", "cause"), [(None, "no marker"), ("done", "did not take")])
def test_without_a_marker_that_works_it_fails_with_the_cause(engine, monkeypatch, marker, cause):
    monkeypatch.setattr(engine.core.manager.reasoner_cls, "reasoning_end_str", marker)
    chunks = generate(engine, script(engine.core))
    assert chunks[-1].finish_reason == "error"
    assert cause in chunks[-1].stop_reason
