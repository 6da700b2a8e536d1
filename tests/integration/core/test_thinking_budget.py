"""`thinking_token_budget` on a constrained request, where the sampler would overrule the mask."""

import json

import pytest

from harness.core import Core
from harness.text import record, tag
from tests.support.with_vllm import thinking
from tests.support.with_vllm.scripted import Engine, text_of

YES = {"choice": ["yes"]}
SHOWN = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
PARSER = thinking.SETTINGS["reasoning_parser"]
PHRASE = f" Time is up.{thinking.END}"

with_and_without_drafts = pytest.mark.parametrize("drafted", [False, True])


@pytest.fixture
def engine(scheduled, monkeypatch):
    thinking.allow_budgets(scheduled.core, PARSER, monkeypatch)
    return scheduled


def answer(engine, constraint, wish, *, prompt=thinking.START, drafted=False, **sampling):
    script = engine.core.encode(wish)
    params = engine.params(constraint, **SHOWN, **sampling)
    chunks = engine.generate(prompt, params, script, script if drafted else ())
    assert chunks[-1].finish_reason == "stop", chunks[-1].stop_reason
    return text_of(chunks)


@with_and_without_drafts
@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_gets_just_its_budget(engine, budget, drafted):
    text = answer(engine, YES, " so" * 20, drafted=drafted, thinking_token_budget=budget)
    assert text == " so" * budget + f"{thinking.END}yes"


def test_reasoning_in_the_prompt_counts(engine):
    text = answer(engine, YES, " so" * 20, prompt=f"{thinking.START} a b", thinking_token_budget=5)
    assert text == f" so so so{thinking.END}yes"


@pytest.mark.parametrize(("constraint", "left_to_vllm"), [(YES, None), (None, 3)])
def test_the_sampler_gets_only_the_budget_of_an_unconstrained_request(
    engine, constraint, left_to_vllm
):
    engine.open()
    engine.add(thinking.START, engine.params(constraint, thinking_token_budget=3))
    (request,) = engine.requests
    assert request.sampling_params.thinking_token_budget == left_to_vllm


@with_and_without_drafts
def test_the_operators_phrase_ends_reasoning(engine, monkeypatch, drafted):
    thinking.allow_budgets(engine.core, PARSER, monkeypatch, reasoning_end_str=PHRASE)
    text = answer(engine, YES, " so" * 20, drafted=drafted, thinking_token_budget=2)
    assert text == f" so so{PHRASE}yes"


@pytest.mark.parametrize("max_tokens", range(11, 18))
def test_the_room_for_the_answer_comes_before_the_phrase(engine, monkeypatch, max_tokens):
    thinking.allow_budgets(engine.core, PARSER, monkeypatch, reasoning_end_str=PHRASE)
    within = {"extra_args": {"finish_within_budget": True}, "max_tokens": max_tokens}
    text = answer(engine, YES, " so" * 20, thinking_token_budget=7, **within)
    assert text.endswith(f"{thinking.END}yes")


def test_an_early_end_just_as_the_budget_runs_out(engine, monkeypatch):
    thinking.allow_budgets(engine.core, PARSER, monkeypatch, reasoning_end_str=PHRASE)
    wish = f" so{engine.core.tokenizer.eos_token}"
    assert answer(engine, YES, wish, thinking_token_budget=2) == f" so{thinking.END}yes"


def test_an_opener_within_the_answer_starts_no_count(engine, monkeypatch):
    thinking.allow_budgets(engine.core, PARSER, monkeypatch, reasoning_start_str=" hm")
    note = json.dumps({"note": "a hm b c d e f"})
    constraint = {"json": record(note={"type": "string"})}
    assert answer(engine, constraint, note, prompt="Hi", thinking_token_budget=1) == note


def test_a_tag_that_holds_the_reasoning_gets_the_budget_too(monkeypatch):
    reasoning = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": thinking.END}
    whole = {"type": "sequence", "elements": [reasoning, {"type": "const_string", "value": "yes"}]}
    with Core(drafts=3, enable_in_reasoning=True, **thinking.SETTINGS) as core:
        thinking.allow_budgets(core, PARSER, monkeypatch)
        constraint = {"structural_tag": json.dumps(tag(whole))}
        text = answer(Engine(core), constraint, " so" * 20, drafted=True, thinking_token_budget=4)
    assert text == f" so so so so{thinking.END}yes"


def test_a_ban_on_the_closer_fails_the_request_and_is_named(engine):
    allowed = engine.core.encode(" very") + engine.core.encode("yes")
    params = engine.params({"choice": ["yes"]}, thinking_token_budget=2, allowed_token_ids=allowed)
    chunks = engine.generate(thinking.START, params, allowed[:1] * 20)
    assert chunks[-1].finish_reason == "error"
    assert "allowed_token_ids" in chunks[-1].stop_reason
