"""What a constraint that names tokens gets from the engine, with a real tokenizer."""

import json

import pytest

from harness.text import record, tag
from tests.support.sets import TEXT, set_of
from tests.support.with_vllm.scripted import Engine, text_of, tokens_of

OPEN, CLOSE = "<repo_name>", "<file_sep>"
NOTE = record(note=TEXT)


def in_a_tag(schema):
    begin, end = ({"type": "token", "token": name} for name in (OPEN, CLOSE))
    content = {"type": "json_schema", "json_schema": schema}
    form = {"type": "tag", "begin": begin, "content": content, "end": end}
    return {"structural_tag": json.dumps(tag(form))}


def in_lark(schema):
    return {"grammar": f"start: {OPEN} %json {json.dumps(schema)} {CLOSE}"}


each_notation = pytest.mark.parametrize("wrapped", [in_a_tag, in_lark])


@pytest.fixture(scope="module")
def engine(core):
    return Engine(core)


def generate(engine, constraint, written, *, drafted=False, **sampling):
    script = engine.core.encode(written)
    params = engine.params(constraint, **sampling)
    return engine.generate("Q", params, script, script if drafted else ())


def shown(engine, chunks):
    return engine.core.tokenizer.decode(tokens_of(chunks)[:-1])


@each_notation
def test_no_special_token_is_text_within_a_string(core, wrapped):
    request = core.start(wrapped(NOTE), OPEN + '{"note": "a')
    assert len(core.allowed(request)) > 1000
    assert set(core.allowed(request)).isdisjoint(core.tokenizer.all_special_ids)


@each_notation
def test_a_tokens_name_in_other_tokens_is_not_that_token(core, wrapped):
    assert core.allowed(core.start(wrapped(NOTE))) == core.encode(OPEN)


@each_notation
def test_every_keyword_holds(core, wrapped):
    constraint = wrapped(record(n=set_of({"type": "integer", "multipleOf": 7})))
    for items, is_valid in (([7, 14], True), ([7, 7], False), ([8], False)):
        assert core.takes(constraint, OPEN + json.dumps({"n": items}) + CLOSE) == is_valid


@each_notation
@pytest.mark.parametrize("drafted", [False, True])
def test_a_repeat_is_dropped(engine, wrapped, drafted):
    constraint = wrapped(record(n=set_of(TEXT)))
    chunks = generate(engine, constraint, OPEN + '{"n": ["a", "b", "a"]}' + CLOSE, drafted=drafted)
    assert '{"n": ["a", "b"]}' in text_of(chunks)


@each_notation
def test_an_output_ends_within_its_budget(engine, wrapped):
    endless = OPEN + '{"note": "so' + " on" * 50
    options = {"finish_within_budget": True}
    chunks = generate(engine, wrapped(NOTE), endless, max_tokens=20, extra_args=options)
    text = shown(engine, chunks)
    assert text.endswith(CLOSE)
    assert json.loads(text.removeprefix(OPEN).removesuffix(CLOSE))["note"].startswith("so on")


def test_free_text_may_hold_a_special_token(core):
    text = {"structural_tag": json.dumps(tag({"type": "any_text", "excludes": [CLOSE]}))}
    assert core.takes(text, f"a{OPEN}b")
    assert not core.takes(text, f"a{CLOSE}b")


def test_a_loop_is_left_by_the_token_that_ends_it(engine):
    constraint = {"grammar": f"start: {OPEN} /[a-z ]+/ {CLOSE}"}
    options = {"end_loops": True}
    chunks = generate(engine, constraint, OPEN + " on" * 500, max_tokens=400, extra_args=options)
    assert shown(engine, chunks).endswith(" on" + CLOSE)
    assert chunks[-1].stop_reason == "end_loops"


@pytest.mark.parametrize("drafted", [False, True])
def test_a_named_stop_token_ends_only_a_complete_output(engine, drafted):
    stop = engine.core.tokenizer.eos_token
    constraint = {"grammar": f'start: "a" {stop} "b" {stop}'}
    chunks = generate(engine, constraint, f"a{stop}b{stop}", drafted=drafted)
    assert tokens_of(chunks) == engine.core.encode(f"a{stop}b{stop}")
    assert chunks[-1].finish_reason == "stop"
