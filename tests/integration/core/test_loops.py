"""`end_loops`, through the engine's manager and a real tokenizer."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
import torch
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.request import RequestStatus

from harness.core import Core
from harness.text import allowed, record, tag
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from tests.support.with_vllm import thinking
from tests.support.with_vllm.scripted import text_of
from vllm_structured_plugin.runtime.table.bits import allows

ON = {"extra_args": {"end_loops": True}}
TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
NOTE = ', "note": "all is well"}'
PARAGRAPH = (
    " I am sorry, but I cannot help with that. Please tell me what else you need. It would be a"
    " pleasure to assist you in any other way that I can. Have a good day, and goodbye for now."
)
TREE = {"type": "object", "properties": {"kid": {"$ref": "#/properties/value"}}}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def with_note(value):
    return {"json": record(value=value, note=TEXT)}


def early(copies, longest=8, shortest=0):
    settings = RepetitionDetectionParams(longest, shortest, copies)
    return {**ON, "repetition_detection": settings}


def write(core, request, tokens, most=600):
    """As many of the tokens as the masks allow. True if that is all of them."""
    for token in tokens:
        if request.num_output_tokens >= most or not allows(core.rows(request)[0], token):
            return False
        assert core.commit(request, [token])
    return True


def run_away(core, request, opening, repeated, most=600):
    endless = itertools.cycle(core.encode(repeated))
    write(core, request, itertools.chain(core.encode(opening), endless), most)


def text(core, request):
    return core.tokenizer.decode(list(request.output_token_ids)).removesuffix("<|im_end|>")


def finish(core, request, rest):
    """Takes the shortest allowed token until the model is free to write `rest`, and to end."""
    pieces = core.manager.service.vocabulary.pieces
    wished = [*core.encode(rest), core.eos]
    grammar = request.structured_output_request.grammar
    while grammar.validate_tokens(wished) != wished or wished[0] not in core.allowed(request):
        choices = core.allowed(request)
        assert len(choices) < 1000, f"nothing leads the model out: {text(core, request)[-60:]}"
        assert core.commit(request, [min(choices, key=lambda token: len(pieces[token]))])
    assert write(core, request, wished, most=900)
    return text(core, request)


VALUES = {
    "a word": (TEXT, '"It is', " very"),
    "a paragraph": (TEXT, '"Done.', PARAGRAPH),
    "an escape": (TEXT, '"a', "\\u00e9"),
    "escaped quotes": (TEXT, '"a', ' \\"b\\",'),
    "split characters": (TEXT, '"a', "😀"),
    "spaces in a string": (TEXT, '"a', " ,"),
    "a long bounded string": ({**TEXT, "maxLength": 5000}, '"It is', " very"),
    "a pattern": ({**TEXT, "pattern": "^[a-z ]+[.!]$"}, '"it is', " very"),
    "numbers": (array(INTEGER), "[1", ", 25"),
    "strings": (array(TEXT), '["a', '", "dark blue'),
    "records": (array(record(x=INTEGER, y=TEXT)), '[{"x": 1, "y": ""}', ', {"x": 2, "y": "b"}'),
    "rows": (array(array(INTEGER)), "[[1]", ", [0, 0, 0]"),
    "one row": (array(array(INTEGER)), "[[1], [1", ", 0"),
    "more than minItems": (array(INTEGER, minItems=20), "[1", ", 0"),
    "a string in a set": (array(TEXT, uniqueItems=True), '["a", "It is', " very"),
    "nested objects": (TREE, "{", '"kid": {'),
    "nested arrays": (array({"$ref": "#/properties/value"}), "[", " ["),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_looping_value_is_closed_and_the_next_field_is_free(core, name):
    value, opening, repeated = VALUES[name]
    request = core.start(with_note(value), **ON)
    run_away(core, request, '{"value": ' + opening, repeated)
    assert 200 < request.num_output_tokens < 260
    rest = "]" * (name in ("one row", "a string in a set")) + NOTE
    answer = json.loads(finish(core, request, rest))
    jsonschema.validate(answer, with_note(value)["json"])
    assert answer["note"] == "all is well"
    assert request.stop_reason == "end_loops"


def test_the_last_item_is_whole(core):
    for opening in ("[125", "[1, 125", "[ 1, 125"):
        request = core.start({"json": array(INTEGER)}, **ON)
        run_away(core, request, opening, ", 125")
        assert json.loads(finish(core, request, ""))[-1] == 125


def test_a_number_is_closed_and_not_its_array(core):
    literal = {"end_loops": True, "schema_reading": "literal"}
    request = core.start({"json": array({"type": "number"})}, extra_args=literal)
    run_away(core, request, "[0.", "1")
    assert request.num_output_tokens < 210
    assert not {*core.encode("e"), *core.encode("2")} & set(core.allowed(request))
    assert json.loads(finish(core, request, ", 2]"))[1] == 2


def test_an_optional_field_may_follow(core):
    schema = {"type": "object", "properties": {"value": array(INTEGER), "note": TEXT}}
    request = core.start({"json": schema}, **ON)
    run_away(core, request, '{"value": [1', ", 1")
    assert "note" in json.loads(finish(core, request, NOTE))


def test_an_array_of_looping_values_is_closed_at_the_third(core):
    request = core.start(with_note(array(TEXT)), '{"value": [', **ON)
    for _ in range(2):
        run_away(core, request, '"a', " very", most=900)
        assert write(core, request, core.encode('",'), most=900)
    run_away(core, request, '"a', " very", most=900)
    assert core.encode('",')[0] not in core.allowed(request)
    assert len(json.loads(finish(core, request, NOTE))["value"]) == 3


def test_three_fields_that_loop_are_each_closed(core):
    schema = {"type": "object", "properties": dict.fromkeys(["a", "b", "c", "note"], TEXT)}
    request = core.start({"json": schema}, "{", **ON)
    for key in "abc":
        run_away(core, request, f'"{key}": "so', " very", most=900)
        assert write(core, request, core.encode('",'), most=900)
    assert "note" in json.loads(finish(core, request, NOTE[1:]))


@pytest.mark.parametrize(
    ("schema", "opening", "item", "rest"),
    [
        (array(record(text=TEXT, price=INTEGER)), "[", '{"text": "KEY', '", "price": 12},'),
        ({"type": "object", "additionalProperties": TEXT}, "{", '"KEY": "so', '",'),
    ],
    ids=["records", "a map"],
)
def test_no_field_is_made_up_or_lost_after_three_loops(core, schema, opening, item, rest):
    request = core.start({"json": schema}, opening, **ON)
    for key in "abc":
        run_away(core, request, item.replace("KEY", key), " very", most=900)
        assert write(core, request, core.encode(rest), most=900)


def test_a_long_gap_is_closed(core):
    options = {"end_loops": True, "max_whitespace": 100_000}
    request = core.start(with_note(TEXT), extra_args=options)
    run_away(core, request, '{"value":', "\t")
    assert request.num_output_tokens < 210
    assert json.loads(finish(core, request, '"a"' + NOTE))["value"] == "a"


def call(style, schema):
    content = {"type": "json_schema", "json_schema": schema, "style": style}
    form = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    triggered = {"type": "triggered_tags", "triggers": ["<f"], "tags": [form]}
    return {"structural_tag": json.dumps(tag(triggered))}


ARGUMENTS = record(value=TEXT, note=TEXT)
NOTATIONS = {
    "regex": ({"regex": r"A: [a-z ]+\nB: [a-z ]+"}, "A: so", " very", "\nB: well"),
    "regex with a like field": ({"regex": r"[a-z ]+,[a-z ]+"}, "so", " very", ",well"),
    "regex at its end": ({"regex": "(ab )+"}, "ab", " ab", " "),
    "GBNF": (
        {"grammar": 'root ::= "[" w ("," w)* "] " w\nw ::= [a-z]+'},
        "[a",
        ",red",
        "] well",
    ),
    "Lark": ({"grammar": 'start: "(" W+ ")" W\nW: / [a-z]+/'}, "(", " very", ") well"),
    "JSON arguments": (call("json", ARGUMENTS), '<f>{"value": "so', " very", NOTE + "</f> Done."),
    "XML arguments": (
        call("qwen_xml", ARGUMENTS),
        "<f><parameter=value>\nso",
        " very\n",
        "<parameter=note>well</parameter></f>",
    ),
    "a long period in a bounded argument": (
        call("qwen_xml", record(value={**TEXT, "maxLength": 4000}, note=TEXT)),
        "<f><parameter=value>\nso",
        PARAGRAPH + " Thank you very much for your understanding, and for your patience with me.",
        "<parameter=note>well</parameter></f>",
    ),
    "HTML in an argument": (
        call("qwen_xml", ARGUMENTS),
        "<f><parameter=value>\nso",
        "<p>hi</p>\n",
        "<parameter=note>well</parameter></f>",
    ),
    "nested rules": (
        {"grammar": 'root ::= e ";" [a-z]+\ne ::= t ("+" t)*\nt ::= [0-9] | "(" e ")"'},
        "1+",
        "(1+",
        ";well",
    ),
    "calls": (call("json", record(a=INTEGER)), "So", ' <f>{"a": 1}</f>', ""),
    "text between calls": (call("json", ARGUMENTS), "So", " very", ""),
}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_loop_is_closed_in_each_notation(core, name):
    constraint, opening, repeated, rest = NOTATIONS[name]
    request = core.start(constraint, **ON)
    run_away(core, request, opening, repeated)
    assert 200 <= request.num_output_tokens < 230
    answer = finish(core, request, rest)
    assert request.stop_reason == "end_loops"
    assert core.takes(constraint, answer)
    if "regex" in constraint:
        assert re.fullmatch(constraint["regex"], answer)


HONEST = {
    "a vector": (array(INTEGER, minItems=250), [0] * 250),
    "a matrix": (array(array(INTEGER, minItems=12), minItems=18), [[0] * 12] * 18),
    "a matrix with free rows": (array(array(INTEGER), minItems=11), [[0] * 12] * 11),
    "a long string": ({**TEXT, "minLength": 1500}, " very" * 300),
    "like records": (array(record(n=INTEGER, s=TEXT)), [{"n": n, "s": "same"} for n in range(50)]),
    "a ruled line": (TEXT, "Title\n" + "-" * 120 + "\n" + "═" * 120 + "\n"),
    "a refrain": (TEXT, PARAGRAPH * 2),
    "a little more than minItems": (array(INTEGER, minItems=110), [0] * 113),
    "as many as maxItems": (array(INTEGER, maxItems=100), [0] * 100),
    "a row of squares": (TEXT, "■" * 120),
    "a short run": (array(INTEGER), [0] * 60),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_left_alone(core, name):
    schema, value = HONEST[name]
    request = core.start({"json": schema}, **ON)
    tokens = core.encode(json.dumps(value, ensure_ascii=False))
    assert write(core, request, [*tokens, core.eos], most=900)
    assert (request.status, request.stop_reason) == (RequestStatus.FINISHED_STOPPED, None)


def test_it_is_off_by_default(core):
    request = core.start({"json": TEXT})
    run_away(core, request, '"a', " very", most=400)
    assert request.num_output_tokens == 400


def test_repetition_detection_sets_the_thresholds_and_does_not_cut(core):
    request = core.start(with_note(TEXT), **early(copies=4, longest=2))
    assert write(core, request, core.encode('{"value": "' + " one two three" * 6))
    run_away(core, request, "", " so very")
    assert json.loads(finish(core, request, NOTE))["value"].endswith("three" + " so very" * 4)
    assert request.stop_reason == "end_loops"


def test_a_repeat_that_is_asked_for_hides_no_loop_around_it(core):
    request = core.start({"json": array({"const": "0000"})}, **early(copies=3))
    run_away(core, request, '["', '0000","')
    assert json.loads(finish(core, request, "")) in (["0000"] * 3, ["0000"] * 4)


def test_vllm_still_cuts_a_loop_in_reasoning(thinker):
    request = thinker.start(with_note(TEXT), " so" * 4, prompt=thinking.START, **early(copies=4))
    assert request.status == RequestStatus.FINISHED_REPETITION


def test_a_closing_that_would_repeat_an_item_waits(core):
    request = core.start({"json": array(TEXT, uniqueItems=True)}, **early(copies=3, longest=1))
    for _ in range(2):
        run_away(core, request, '"a' if request.num_output_tokens else '["a', " very")
        if text(core, request).count('"') == 1:
            assert write(core, request, core.encode('",'))
    assert json.loads(finish(core, request, "]")) == ["a" + " very" * 3, "a" + " very" * 4]


def test_it_gives_way_to_a_ban_of_the_close(core):
    ids = [*core.encode("a very"), *core.encode("FINISH"), core.eos]
    constraint = {"regex": ".*(OK|FINISH)"}
    request = core.start(constraint, "a very very very", allowed_token_ids=ids, **early(copies=3))
    assert write(core, request, [*core.encode("FINISH"), core.eos])


def test_a_call_is_marked_though_the_text_after_it_is_cut(core):
    request = core.start(call("json", record(a=TEXT)), max_tokens=20, **early(copies=3))
    run_away(core, request, '<f>{"a": "', " very")
    write(core, request, core.encode('"}</f> That is all that I have to say.'), most=20)
    assert (request.status, request.stop_reason) == (
        RequestStatus.FINISHED_LENGTH_CAPPED,
        "end_loops",
    )


def test_the_budget_outranks_it_and_both_are_counted(core):
    options = {**early(copies=3), "extra_args": {"end_loops": True, "finish_within_budget": True}}
    request = core.start(with_note(TEXT), max_tokens=24, **options)
    run_away(core, request, '{"value": "', " very")
    core.manager.service.stats.drain()
    assert "note" in json.loads(core.walk(request, seeded()))
    assert request.stop_reason == "finish_within_budget"
    counts = core.manager.service.stats.drain()["counts"]
    assert (counts["outputs_with_loops_ended"], counts["outputs_steered"]) == (1, 1)


def test_an_output_that_ends_before_its_closing_is_not_marked(core):
    request = core.start({"json": TEXT}, '"a very very', **early(copies=3))
    core.rows(request, core.encode(' very"'))
    assert write(core, request, [*core.encode('"'), core.eos])
    assert request.stop_reason is None


@pytest.mark.parametrize("name", ["a word", "an escape", "strings", "rows", "nested objects"])
def test_drafts_rollback_and_clears_change_no_mask(core, name):
    value, opening, repeated = VALUES[name]
    settings = early(copies=4, longest=12)
    plain = core.start(with_note(value), **settings)
    run_away(core, plain, '{"value": ' + opening, repeated)
    finish(core, plain, NOTE)
    tokens = list(plain.output_token_ids)[:-1]

    def fresh_row(length):
        twin = core.start(with_note(value), **settings)
        assert core.commit(twin, tokens[:length])
        return core.rows(twin)[0].copy()

    expected = [fresh_row(length) for length in range(len(tokens) + 1)]
    rng = seeded(name)
    request = core.start(with_note(value), **settings)
    grammar = request.structured_output_request.grammar
    length = 0
    while length < len(tokens):
        drafts = tokens[length : length + 3]
        rows = core.rows(request, drafts)[: len(drafts) + 1]
        assert np.array_equal(rows, expected[length : length + len(rows)])
        taken = rng.randint(1, len(drafts))
        assert grammar.accept_tokens("", drafts[:taken])
        length += taken
        core.rows(request)
        if rng.random() < 0.3:
            core.manager.service.runtime.table.clear()
        if rng.random() < 0.3:
            undone = rng.randint(1, min(length, 4))
            grammar.rollback(undone)
            length -= undone
        bitmask = torch.zeros((1, len(expected[0])), dtype=torch.int32)
        grammar.fill_bitmask(bitmask, 0)
        assert np.array_equal(bitmask[0], expected[length])


def test_a_draft_that_goes_on_looping_is_forbidden(core):
    request = core.start({"json": TEXT}, '"a very', **early(copies=3))
    (very,) = core.encode(" very")
    rows = core.rows(request, [very] * 3)
    assert [very in allowed(row) for row in rows[:3]] == [True, True, False]


def test_the_scheduler_brings_back_an_answer_after_reasoning(scheduled):
    core = scheduled.core
    script = core.encode(f'hm{thinking.END}{{"value": "a very very very"{NOTE}')
    drafts = core.encode(f'hm{thinking.END}{{"value": "a' + " very" * 9)
    params = scheduled.params(with_note(TEXT), **early(copies=3))
    chunks = scheduled.generate(thinking.START, params, script, drafts)
    assert json.loads(text_of(chunks).removeprefix("hm"))["note"] == "all is well"
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", "end_loops")


def test_where_it_cannot_work_it_is_refused_for_a_request_and_skipped_as_a_default():
    constraint = {"grammar": for_llguidance("start: /[a-z ]+/")}
    with Core(options={"end_loops": True}) as server:
        with pytest.raises(Exception, match=r'"end_loops" does not work with .* only llguidance'):
            server.start(constraint, **ON)
        skipped = server.start(constraint, "so" + " very" * 300)
        assert server.encode(" very")[0] in server.allowed(skipped)

        for options, length in (({}, 202), ({"end_loops": False}, 300)):
            request = server.start({"json": TEXT}, extra_args=options)
            run_away(server, request, '"a', " very", most=300)
            assert request.num_output_tokens == length
