"""The calls that the plugin reads itself, whole and in a stream."""

import json

import pytest

from harness.text import record
from tests.support.with_vllm.tool_front_end import chat, shared_models, tool

ANY = {"type": "object", "additionalProperties": True}
VALUE = {"a b": 'it\'s "x" \\ })]\né', "n": [-1.5e3, True, None, {"k": {}}], "id": "12"}
PYTHON = """f(s='it\\'s "x" \\\\ })]\\né', n=[-1.5e3, True, None, {'k': {}}], id="12")"""
GEMMA = '{a b:Qit\'s "x" \\ })]\néQ,n:[-1.5e3, true,null,{k:{}}],id:Q12Q}'
CALLS = {
    "pythonic": f"[{PYTHON}, {PYTHON}]",
    "gemma4": f"<|tool_call>call:f{GEMMA}<tool_call|>".replace("Q", '<|"|>') * 2,
    "deepseek_v31": "<｜tool▁calls▁begin｜>"
    + f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{json.dumps(VALUE, indent=1)}<｜tool▁call▁end｜>" * 2
    + "<｜tool▁calls▁end｜>",
}
REQUEST = chat([tool("f", ANY, strict=True)], "auto")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return shared_models(tmp_path_factory.getbasetemp())


def expected(name):
    keys = {"a b": "s"} if name == "pythonic" else {}
    return [("f", {keys.get(key, key): value for key, value in VALUE.items()})] * 2


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("step", [1, 2, 5, 1000])
def test_every_value_keeps_its_type_and_its_text(models, name, step):
    front = models.front_end(name)
    tokens = front.core.encode(CALLS[name])
    assert front.calls(REQUEST, tokens) == expected(name)
    assert front.streamed(REQUEST, tokens, step) == ("", expected(name))


def test_text_around_the_calls_is_content(models):
    front = models.front_end("gemma4")
    call = "<|tool_call>call:f{}<tool_call|>"
    tokens = front.core.encode(f"One <|tool, {call} two {call} three <|")
    assert front.streamed(REQUEST, tokens) == ("One <|tool, two three <|", [("f", {})] * 2)


def test_a_long_string_is_streamed_before_it_ends(models):
    front = models.front_end("gemma4")
    text = '<|tool_call>call:f{text:<|"|>Once upon a time there was'
    delta = front.parser(REQUEST).parse_delta(
        text, front.core.encode(text), REQUEST, [], finished=False
    )
    assert delta.tool_calls[0].function.arguments.startswith('{"text": "Once upon a time')


def test_a_call_that_was_cut_off_is_not_returned_whole(models):
    front = models.front_end("pythonic")
    assert front.calls(REQUEST, front.core.encode("[f(a=1), f(a='x")) == [("f", {"a": 1})]


def test_gemmas_empty_thought_is_no_content(models):
    front = models.front_end("gemma4", reasoning_parser_name="gemma4")
    tokens = front.core.encode("<|channel>thought\n<channel|>It is 5.")
    for step in (1, 3, 1000):
        assert front.streamed(REQUEST, tokens, step) == ("It is 5.", [])


@pytest.mark.parametrize(
    ("name", "call", "key"),
    [
        ("pythonic", "[fs/read(_id=1)]", "_id"),
        ("pythonic", "[fs/read(from=1)]", "from"),
        ("gemma4", "<|tool_call>call:fs/read{first name:1}<tool_call|>", "first name"),
        ("gemma4", "<|tool_call>call:fs/read{dc:title:1}<tool_call|>", "dc:title"),
        ("lfm2", "<|tool_call_start|>[fs/read(a=1)]<|tool_call_end|>One moment.", "a"),
    ],
)
@pytest.mark.parametrize("strict", [True, None])
def test_unusual_names_and_keys_are_written_and_read(models, name, call, key, strict):
    front = models.front_end(name)
    own = tool("fs/read", record(**{key: {"type": "integer"}}), strict=strict)
    request = chat([own, tool("f", ANY, strict=True)], "auto")
    constraint = front.constraint(request)
    assert front.core.takes(constraint, call)
    assert front.core.takes(constraint, call.replace("1", "[]")) != bool(strict)
    tokens = front.core.encode(call)
    calls = [("fs/read", {key: 1})]
    assert front.calls(request, tokens) == front.streamed(request, tokens)[1] == calls


def test_under_none_a_chat_is_otherwise_left_alone(models):
    front = models.front_end("llama3_json")
    options = {"finish_within_budget": True}
    request = chat([tool("search", ANY)], "none", vllm_xargs=options)
    constraint = front.constraint(request)
    assert front.core.takes(constraint, '{"name": "search engine"} <repo_name>')
    assert not front.core.takes(constraint, '{"name": "search", "parameters": {}}')
    assert not request.vllm_xargs["finish_within_budget"]
    assert not front.constraint(chat([tool("search", ANY)], "none", ignore_eos=True))


def test_a_call_is_read_after_reasoning(models):
    front = models.front_end("gemma4", reasoning_parser_name="gemma4")
    tokens = front.core.encode("<|channel>thought\nHm.<channel|>" + CALLS["gemma4"])
    assert front.calls(REQUEST, tokens) == expected("gemma4")
    for step in (1, 4, 1000):
        assert front.streamed(REQUEST, tokens, step)[1] == expected("gemma4")
