"""Streaming input: each turn of a session has its own constraint."""

import threading

import pytest

from tests.support.constraints import for_llguidance
from tests.support.with_vllm import thinking
from tests.support.with_vllm.scripted import text_of
from vllm_structured_plugin.integration.shared import submission

WITHIN = {"extra_args": {"finish_within_budget": True}}
WISH = "free text"
YES, NO = {"choice": ["yes"]}, {"grammar": for_llguidance('start: "no"')}


@pytest.fixture
def engine(scheduled):
    return scheduled


def converse(engine, turns, *, queued=True, prompts=None):
    """The last chunk and the text of each turn. `queued` turns arrive before the first ends."""
    engine.open()
    inputs = list(zip(prompts or ["Hi"] * len(turns), turns, strict=True))
    wish, replies = engine.core.encode(WISH), []
    if queued:
        for prompt, params in inputs:
            engine.add(prompt, params, resumable=True)
    for prompt, params in inputs:
        if not queued:
            engine.add(prompt, params, resumable=True)
        chunks = engine.run(wish, drafts=wish * 10)
        replies.append((text_of(chunks), chunks[-1].finish_reason, chunks[-1].stop_reason))
    return replies


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize(
    ("constraints", "texts"),
    [
        ([YES, YES], ["yes", "yes"]),
        ([YES, NO, None, YES], ["yes", "no", WISH, "yes"]),
        ([None, NO], [WISH, "no"]),
    ],
)
def test_a_turn_keeps_changes_drops_or_adds_a_constraint(engine, constraints, texts, queued):
    turns = [engine.params(constraint) for constraint in constraints]
    assert converse(engine, turns, queued=queued) == [(text, "stop", None) for text in texts]


@pytest.mark.parametrize("queued", [False, True])
def test_a_turn_has_its_own_budget_and_mark(engine, queued):
    tight = engine.params({"regex": "[a-z ]+"}, max_tokens=2, **WITHIN)
    assert converse(engine, [engine.params(YES), tight, engine.params(None)], queued=queued) == [
        ("yes", "stop", None),
        ("free", "stop", "finish_within_budget"),
        (WISH, "stop", None),
    ]


def test_a_turn_has_its_own_stop_tokens(engine):
    (word,) = engine.core.encode(" text")
    stopping = engine.params({"regex": "[a-z ]+"}, stop_token_ids=[word], min_tokens=1)
    assert converse(engine, [engine.params(YES), stopping])[1] == ("free", "stop", word)


def test_a_turn_has_its_own_bans(engine):
    banning = engine.params(YES, allowed_token_ids=engine.core.encode("no"))
    _, finish, cause = converse(engine, [engine.params(None), banning])[1]
    assert finish == "error"
    assert "allowed_token_ids" in cause


def test_a_turn_reasons_if_its_prompt_opens_reasoning(engine):
    turns = [engine.params(constraint, skip_special_tokens=False) for constraint in (None, YES, NO)]
    replies = converse(engine, turns, prompts=["Hi", thinking.START, "Hi"])
    assert [text for text, _, _ in replies] == [WISH, f"{WISH}{thinking.END}yes", "no"]


def test_the_scheduler_does_not_wait_for_a_turns_constraint(engine, monkeypatch):
    engine.open()
    for constraint in (YES, NO):
        engine.add("Hi", engine.params(constraint), resumable=True)
    first_turn_sent, stock = threading.Event(), submission.receive

    def held_up(*args):
        assert first_turn_sent.wait(10)
        return stock(*args)

    monkeypatch.setattr(submission, "receive", held_up)
    assert text_of(engine.run([], drafts=[1] * 10)) == "yes"
    first_turn_sent.set()
    assert text_of(engine.run([])) == "no"
