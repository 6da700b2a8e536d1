"""`field_confidence` on replies whose probabilities are worked out by hand.

`tests/engine/test_logprobs.py` has the replies of a real server.
"""

import json
import math
import random

import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel
from transformers import AutoTokenizer

from harness.text import MODEL, record
from vllm_structured_plugin import OptionError, RefusalError, field_confidence

UNRELATED = {"§": 1e-9}


def entry(text, probability):
    return {"token": text, "logprob": math.log(probability), "bytes": list(text.encode())}


def chat(*tokens, content=None, calls=()):
    """A token is a text that the model was sure of, or a dict that begins with the written one."""
    entries = []
    for token in tokens:
        listed = token if isinstance(token, dict) else {token: 1.0, **UNRELATED}
        top = [entry(text, probability) for text, probability in listed.items()]
        entries.append({**top[0], "top_logprobs": top})
    if content is None and not calls:
        content = "".join(each["token"] for each in entries)
    tool_calls = [
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps(call)}}
        for call in calls
    ]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    choice = {"index": 0, "finish_reason": "stop", "message": message}
    return {"choices": [{**choice, "logprobs": {"content": entries}}]}


def wishes(fields):
    return {pointer: field.wanted for pointer, field in fields.items() if field.overruled}


ITALY = chat('{"', "country", '":', ' "', {"Italy": 0.02, "France": 0.9, "Spain": 0.01}, '"}')


def test_a_missing_label():
    fields = field_confidence(ITALY)
    assert list(fields) == ["", "/country"]
    assert wishes(fields) == {"/country": "France"}
    assert fields["/country"].value == "Italy"
    assert fields["/country"].probability == pytest.approx(0.02) == fields[""].probability
    assert fields[""].value == {"country": "Italy"}


def test_the_clients_objects_and_a_single_choice_give_the_same():
    reply = ChatCompletion(id="1", created=1, model="m", object="chat.completion", **ITALY)
    assert field_confidence(reply) == field_confidence(reply.choices[0]) == field_confidence(ITALY)


def test_forced_syntax_says_nothing_about_a_value():
    reply = chat(
        {'{"': 1e-4, "Sure": 0.7, "```": 0.2},
        {"n": 1e-3, "full": 0.9},
        {'":': 1e-3, "ame": 0.9},
        ' "',
        {"Ann": 0.8, "Anna": 0.1},
        {'",': 1e-3, '"}': 0.999},
        {' "': 1e-3, " age": 0.9},
        {"a": 1e-3, "city": 0.9},
        '":',
        " ",
        "7",
        {"}": 1e-3, ",": 0.9},
    )
    fields = field_confidence(reply)
    assert wishes(fields) == {}
    assert fields["/n"].probability == pytest.approx(0.8)
    assert fields["/a"].probability == pytest.approx(1)


@pytest.mark.parametrize(
    ("tokens", "probability"),
    [
        ((' "', {"N": 0.1, "NEG": 0.8, "POS": 0.1}, "EG", '"}'), 0.9),
        ((' "', {"N": 0.1, "NEG": 0.8, "POS": 0.1}, {"EG": 0.5, "O": 0.5}, '"}'), 0.85),
        ((' "', {"NEG": 0.1, "N": 0.8, "POS": 0.1}, '"}'), 0.5),
        (({'"': 0.01, ' "': 0.89, " null": 0.1}, "NEG", '"}'), 0.9),
        (({' "': 0.1, "\n": 0.9}, "NEG", {'"': 0.2, '"\n': 0.8}, "}"), 1),
    ],
)
def test_another_split_or_spacing_is_no_disagreement(tokens, probability):
    field = field_confidence(chat('{"a":', *tokens))["/a"]
    assert (field.value, field.overruled, field.wanted) == ("NEG", False, None)
    assert field.probability == pytest.approx(probability)


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        (({" ": 0.1, " null": 0.8}, "0", "}"), {"/a": "null"}),
        (({' "': 0.1, " null": 0.8}, '"}'), {"/a": "null"}),
        (({" [": 0.1, " null": 0.8}, "]}"), {"/a": "null"}),
        ((" 12", {"}": 0.1, "5": 0.8}), {"/a": "125"}),
        ((" 12", {"}": 0.1, ".": 0.8}), {"/a": "12."}),
        ((' "', "Ann", {'"}': 0.1, "abel": 0.8}), {"/a": "Annabel"}),
        ((' "', "20", {"23": 0.1, "\\n": 0.8}, '"}'), {"/a": "20\n"}),
        ((" [", '"x', {'"]': 0.1, '",': 0.8}, "}"), {"/a": '["x",'}),
        (({" [": 0.1, " []": 0.8}, '"', '"]}'), {"/a/0": "]"}),
        ((" 1.5", {"}": 0.1, "0": 0.8}), {}),
        ((' "', {"é": 0.1, "\\u": 0.8}, '"}'), {}),
        ((" [", '"x', {'",': 0.1, '"]': 0.8}, {' "y"': 0.1, " 7": 0.8}, "]}"), {"/a/1": "7"}),
        ((' "', {"x": 0.1, "": 0.8}, '"}'), {"/a": "\ufffd"}),
        ((' "', {"": 0.1, "Peking": 0.8}, "京", '"}'), {"/a": "Peking"}),
    ],
)
def test_what_the_model_wanted(tokens, wanted):
    assert wishes(field_confidence(chat('{"a":', *tokens))) == wanted


def test_a_character_whose_first_bytes_differ():
    reply = chat('{"a":"', {"": 0.1, "§": 1e-9}, {"👍": 0.3, "👀": 0.6}, '"}')
    first_bytes = reply["choices"][0]["logprobs"]["content"][1]
    first_bytes["top_logprobs"].append(entry("", 0.8))
    assert wishes(field_confidence(reply)) == {"/a": "\ufffd"}


def test_a_dropped_repeat_counts_for_no_item():
    tokens = ["[", "7", ",", {"7": 0.1, "x": 0.8}, ",", {"9": 0.5, "8": 0.4}, ",", "7", "]"]
    fields = field_confidence(chat(*tokens, content="[7,9]"))
    assert {pointer: field.value for pointer, field in fields.items()} == {
        "": [7, 9],
        "/0": 7,
        "/1": 9,
    }
    assert wishes(fields) == {}
    assert fields["/1"].probability == pytest.approx(0.5)


def test_of_a_repeated_key_the_first_counts():
    tokens = ['{"a/b":', {"1": 0.7, "2": 0.3}, ',"a/b":', {"1": 0.1, "2": 0.9}, "}"]
    field = field_confidence(chat(*tokens, content='{"a/b":1}'))["/a~1b"]
    assert field.probability == pytest.approx(0.7)


def test_the_answer_is_not_taken_from_the_reasoning():
    tokens = ['<think>{"a": 1}</think>', '{"a": ', {"1": 0.1, "2": 0.9}, "}", "<|im_end|>"]
    for content in ('{"a": 1}', '<think>{"a": 1}</think>{"a": 1}'):
        assert wishes(field_confidence(chat(*tokens, content=content))) == {"/a": "2"}


def test_each_tool_call_has_its_own_arguments():
    first = ['<tool_call>{"name":"f","arguments":{"u":"', {"C": 0.1, "K": 0.9}, '","n":1}}']
    second = ['<tool_call>{"name":"f","arguments":{"u":"', "C", '","n":2}}']
    reply = chat(*first, *second, calls=[{"u": "C", "n": 1}, {"u": "C", "n": 2}])
    assert wishes(field_confidence(reply)) == {"/u": "K"}
    assert wishes(field_confidence(reply, '{"u": "C", "n": 2}')) == {}


@pytest.mark.parametrize(
    "notation",
    [
        "<function=f>\n<parameter=u>\n@\n</parameter>\n<parameter=on>\ntrue\n</parameter>",
        "<arg_key>u</arg_key>\n<arg_value>@</arg_value><arg_key>on</arg_key><arg_value>true</arg_value>",
        '<p name="u" string="true">@</p><p name="on" string="false">true</p>',
        "[f(u='@', on=True)]",
        'call:f{u:<|"|>@<|"|>,on:true}',
    ],
)
def test_arguments_that_are_not_written_in_json(notation):
    before, after = notation.split("@")
    arguments = {"u": "C", "on": True}
    tokens = [before, {"C": 0.1, "K": 0.9}, after, before, "C", after]
    fields = field_confidence(chat(*tokens, calls=[arguments, {"on": True}]))
    assert list(fields) == ["", "/u", "/on"]
    assert wishes(fields) == {"/u": "K"}


@pytest.mark.parametrize(
    ("tokens", "content", "wanted"),
    [
        (({"d": 0.1, "f": 0.8}, "<|im_end|>"), "d", {"": "f"}),
        (({"yes": 0.1, " yes": 0.8}, {"<|im_end|>": 0.1, ".": 0.8}), "yes", {}),
        (("Ann", {"<|im_end|>": 0.1, "abel": 0.8}), "Ann", {"": "Annabel"}),
        (("AB", {"<|im_end|>": 0.1, "-": 0.8}), "AB", {"": "AB-"}),
        (({"saw": 0.1, "see": 0.8}, " [1]"), "saw [1]", {"": "see"}),
        (("4", {"</s>": 0.1, ".": 0.8}), "4", {}),
        (({'"': 0.1, "yes": 0.8}, "yes", '"'), '"yes"', {}),
        (('"', {"yes": 0.1, "no": 0.8}, '"'), '"yes"', {"": "no"}),
    ],
)
def test_an_answer_that_is_one_value(tokens, content, wanted):
    assert wishes(field_confidence(chat(*tokens, content=content))) == wanted


def test_a_sampled_token_is_told_from_a_forbidden_one_by_the_schema():
    class Place(BaseModel):
        country: str

    assert wishes(field_confidence(ITALY, schema=Place)) == {}
    labels = record(country={"enum": ["Italy", "Spain"]})
    assert wishes(field_confidence(ITALY, schema=labels)) == {"/country": "France"}
    with pytest.raises(OptionError, match="does not fit"):
        field_confidence(ITALY, schema=record(city={"type": "string"}))
    with pytest.raises(RefusalError):
        field_confidence(ITALY, schema={"type": "text"})


def random_value(rng, depth=0):
    kind = rng.choice("sn" if depth > 2 else "snao" if depth else "ao")
    if kind == "s":
        return "".join(rng.choices(['"', "\\", " a", "]", "}", ",", "\n", "é", "/"], k=3))
    if kind == "n":
        return rng.choice([None, True, 0, 1, -2.5e-9, 1234])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == "a" else {f"k~/{index}": item for index, item in enumerate(items)}


def resolved(value, pointer):
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        value = value[int(key)] if isinstance(value, list) else value[key]
    return value


def count_values(value):
    members = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return 1 + sum(map(count_values, members))


def test_every_value_has_its_pointer_and_an_answer_may_be_cut_anywhere():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rng = random.Random(0)
    for _ in range(60):
        value = random_value(rng)
        text = json.dumps(value, indent=rng.choice([None, 2]))
        tokens = [tokenizer.decode([token]) for token in tokenizer.encode(text)]
        fields = field_confidence(chat(*tokens))
        assert len(fields) == count_values(value)
        for pointer, field in fields.items():
            assert (field.value, field.overruled) == (resolved(value, pointer), False)
            assert field.probability == pytest.approx(1)
        for end in range(1, len(text)):
            assert field_confidence(chat(text[:end])).keys() <= fields.keys()


CUT_CALL = {**chat("<tool_call>", '{"name": "')["choices"][0], "finish_reason": "length"}


def with_logprobs(logprobs):
    return {"choices": [{**ITALY["choices"][0], "logprobs": logprobs}]}


def with_alternatives(*logprobs):
    entries = ITALY["choices"][0]["logprobs"]["content"]
    top = [{"token": "x", "logprob": logprob} for logprob in logprobs]
    return with_logprobs({"content": [{**each, "top_logprobs": top} for each in entries]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_logprobs(None),), "no logprobs"),
        ((with_alternatives(),), "no alternatives"),
        ((with_alternatives(-9999.0),), "from after the mask"),
        ((with_alternatives(12.5),), "logits"),
        (({"choices": ITALY["choices"] * 2},), "2 choices"),
        (([ITALY],), "not list"),
        (({"choices": [{"delta": {}}]},), "chunk"),
        (({"choices": [CUT_CALL]},), "no whole answer or call"),
        ((ITALY, '{"country": "Peru"}'), "not in the text"),
        ((ITALY, {"country": "Italy"}), "takes a text"),
    ],
)
def test_a_reply_that_cannot_tell_is_an_error(arguments, message):
    with pytest.raises(OptionError, match=message):
        field_confidence(*arguments)
