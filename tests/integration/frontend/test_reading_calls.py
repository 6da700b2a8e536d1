"""The calls that the plugin reads itself, whole and in a stream."""

import json

import pytest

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
    assert front.streamed(REQUEST, tokens) == ("One <|tool,  two  three <|", [("f", {})] * 2)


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


def test_a_call_is_read_after_reasoning(models):
    front = models.front_end("gemma4", reasoning_parser_name="gemma4")
    tokens = front.core.encode("<|channel>thought\nHm.<channel|>" + CALLS["gemma4"])
    assert front.calls(REQUEST, tokens) == expected("gemma4")
    for step in (1, 4, 1000):
        assert front.streamed(REQUEST, tokens, step)[1] == expected("gemma4")
