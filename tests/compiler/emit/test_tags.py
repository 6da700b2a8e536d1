import itertools
import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from harness.text import END, Language, allowed, mask, record, refused, tag
from tests.support.seeds import seeded
from vllm_structured_plugin.program import printer
from vllm_structured_plugin.program.interpreter import Interpreter

LEVEL = record(n={"type": "integer", "multipleOf": 5})


def const(value):
    return {"type": "const_string", "value": value}


def between(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def arguments(schema, style="json"):
    return {"type": "json_schema", "json_schema": schema, "style": style}


CALLS = [between("<a", const("1"), ">"), between("<ab", {"type": "any_text"}, [">", "!!"])]
FORMATS = {
    "triggered": {"type": "triggered_tags", "triggers": ["<a"], "tags": CALLS, "excludes": ["b1"]},
    "at least one": {
        "type": "triggered_tags",
        "triggers": ["<"],
        "tags": CALLS,
        "at_least_one": True,
    },
    "only one": {
        "type": "triggered_tags",
        "triggers": ["<a"],
        "tags": CALLS,
        "stop_after_first": True,
    },
    "separated": {"type": "tags_with_separator", "tags": CALLS, "separator": "!"},
    "sequence": {
        "type": "sequence",
        "elements": [{"type": "any_text", "excludes": ["aa"]}, const("b")],
    },
    "or": {"type": "or", "elements": [{"type": "regex", "pattern": "a+1?"}, CALLS[0]]},
    "repeat": {
        "type": "repeat",
        "min": 2,
        "max": 3,
        "content": {"type": "plus", "content": const("ab")},
    },
    "star": {"type": "star", "content": {"type": "optional", "content": CALLS[1]}},
    "dispatch": {
        "type": "dispatch",
        "rules": [["ab", const("1")], ["<", const(">")]],
        "loop": False,
    },
    "grammar": between("<", {"type": "grammar", "grammar": 'root ::= "a" root | "b"'}, ">"),
    "nested": between("1", {"type": "triggered_tags", "triggers": ["<a"], "tags": CALLS[:1]}, "!"),
}


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_tag_means_what_it_means_to_xgrammar(form):
    language = Language("structural_tag", tag(form))
    judge = xgrammar.Grammar.from_structural_tag(tag(form))
    rng = seeded()
    parts = ["<a1>", "<ab", "ab", *"<>ab1!"]
    texts = {"".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(1500)}
    ours = {text for text in texts if text in language}
    assert ours
    assert ours == {text for text in texts if _is_grammar_accept_string(judge, text)}


NAMES = [f"<tool_{number}>" for number in range(500)]
MANY_CALLS = [between(name, const("1"), "</call>") for name in NAMES]
LISTS_OF_TOOLS = {
    "one trigger": {"type": "triggered_tags", "triggers": ["<"], "tags": MANY_CALLS},
    "a trigger each": {"type": "triggered_tags", "triggers": NAMES, "tags": MANY_CALLS},
    "separated": {"type": "tags_with_separator", "tags": MANY_CALLS, "separator": ","},
    "or": {
        "type": "or",
        "elements": [
            {"type": "sequence", "elements": [const(name), const("1</call>")]} for name in NAMES
        ],
    },
}


@pytest.mark.parametrize("form", LISTS_OF_TOOLS.values(), ids=LISTS_OF_TOOLS)
def test_many_tools_are_one_thread_and_share_their_end(form):
    language = Language("structural_tag", tag(form))
    assert "<tool_499>1</call>" in language
    assert "<tool_499>2</call>" not in language
    interpreter = Interpreter(language.program)
    state = interpreter.start
    for byte in b"<tool_49":
        state = interpreter.step(state, byte)
        assert len(state - {None}) == 1
    assert printer.dump(language.program).count("markup    '/'") == 1


@pytest.mark.parametrize("most", [0, 1, 3])
def test_max_chars_counts_characters(most):
    text = {"type": "any_text", "max_chars": most, "excludes": ["éa"]}
    language = Language("structural_tag", tag(between("<", text, "b>")))
    for size in range(5):
        for inner in map("".join, itertools.product("aéb>", repeat=size)):
            is_valid = size <= most and "éa" not in inner and "b>" not in inner
            assert (f"<{inner}b>" in language) == is_valid, inner


def test_the_older_form_enforces_its_schemas():
    structure = {"begin": "<f>", "schema": LEVEL, "end": "</f>"}
    language = Language("structural_tag", {"structures": [structure], "triggers": ["<f"]})
    assert 'so <f>{"n": 15}</f> done' in language
    assert '<f>{"n": 16}</f>' not in language
    assert '<f>{"n": 15}' not in language


TOOL = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "note": {"type": "string"},
        "tags": {"type": "array", "items": {"enum": ["x"]}, "maxItems": 2},
        "unit": {"enum": ["c", 1, True]},
    },
    "required": ["day", "note", "tags", "unit"],
    "additionalProperties": False,
}
# The styles that xgrammar knows too, with what ends an argument. The others are tested by a round
# trip through their parsers.
CLOSINGS = {
    "qwen_xml": "</parameter>",
    "minimax_xml": "</parameter>",
    "glm_xml": "</arg_value>",
    "deepseek_xml": "</｜DSML｜parameter>",
    "deepseek_v4_1_xml": "</｜DSML｜ parameter>",
    "kimi_k3_xml": "<|close|>argument<|sep|>",
}


@pytest.mark.parametrize("style", CLOSINGS)
def test_xml_arguments_are_in_the_models_own_notation(style):
    form = tag(arguments(TOOL, style))
    language = Language("structural_tag", form, max_whitespace=1)
    judge = xgrammar.Grammar.from_structural_tag(form)
    rng = seeded()
    texts = [_guided(language, rng, CLOSINGS[style]) for _ in range(10)]
    assert all(_is_grammar_accept_string(judge, text) for text in texts), texts


def _guided(language, rng, closing):
    """A random output whose free text is empty."""
    matcher = language.matcher()
    while END not in (options := allowed(mask(matcher))):
        is_free_text = len(options) > 200
        if is_free_text:
            assert matcher.accept(closing.encode())
        else:
            assert matcher.accept([rng.choice(options)])
    return bytes(matcher.tokens).decode()


def test_xml_arguments_obey_their_schema():
    schema = record(day={"type": "string", "format": "date"}, n=LEVEL["properties"]["n"])
    language = Language("structural_tag", tag(arguments(schema, "qwen_xml")))
    call = "<parameter=day>\n{}\n</parameter>\n<parameter=n>\n{}\n</parameter>".format
    assert call("2024-02-29", 10) in language
    assert call("2023-02-29", 10) not in language
    assert call("2024-02-29", 11) not in language


@pytest.mark.parametrize(
    ("form", "pointer", "keyword"),
    [
        (between("<", arguments({"type": "text"}), ">"), "/format/content/json_schema", "type"),
        ({"type": "shout"}, "/format", "type"),
        ({**FORMATS["separated"], "at_least_once": True}, "/format", "at_least_once"),
        ({**FORMATS["triggered"], "triggers": ["["]}, "/format/tags/0", "begin"),
    ],
)
def test_a_refusal_points_into_the_tag(form, pointer, keyword):
    (problem,) = refused("structural_tag", tag(form)).problems
    assert (problem.pointer, problem.keyword) == (pointer, keyword)


def test_special_tokens_spell_markup_but_never_json(core):
    form = between("<repo_name>", arguments({"type": "string"}), "<|im_end|>")
    (special,) = core.encode("<repo_name>")
    request = core.start({"structural_tag": json.dumps(tag(form))}, '<repo_name>"a')
    assert {special, core.eos}.isdisjoint(core.allowed(request))
    assert core.commit(request, [*core.encode('"'), core.eos])
    assert request.structured_output_request.grammar.is_terminated()


def _for_xgrammar(schema):
    remark = {"type": "any_text", "max_tokens": 3}
    parts = [between("<repo_name>", arguments(schema), "!"), remark]
    return {"structural_tag": json.dumps(tag({"type": "sequence", "elements": parts}))}


def test_a_tag_that_needs_xgrammar_still_has_its_schema_compiled(core):
    overlap = {"oneOf": [{"type": "integer", "maximum": 6}, {"type": "integer", "minimum": 4}]}
    taken = [
        n
        for n in range(9)
        if core.takes(_for_xgrammar(record(n=overlap)), f'<repo_name>{{"n":{n}}}!')
    ]
    assert taken == [0, 1, 2, 3, 7, 8]


def test_what_xgrammar_would_skip_is_refused(core):
    with pytest.raises(core.RefusalError, match="multipleOf"):
        core.start(_for_xgrammar(LEVEL))


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("glm_xml", "<arg_key>code</arg_key><arg_value>{}</arg_value>"),
        ("minimax_xml", '<parameter name="code">{}</parameter>'),
        ("deepseek_xml", '<｜DSML｜parameter name="code" string="true">{}</｜DSML｜parameter>'),
    ],
)
def test_white_space_that_a_parser_keeps_counts_towards_a_length(style, call):
    schema = record(code={"type": "string", "minLength": 1, "maxLength": 6})
    language = Language("structural_tag", tag(arguments(schema, style)))
    assert call.format("  y()\n") in language
    assert call.format("   y()\n") not in language


def test_no_xml_argument_can_hold_the_markers_that_parsers_look_for():
    schema = record(
        a={"type": "array", "items": {"type": "string"}},
        b={"type": "string", "minLength": 1},
        c={"type": "string"},
    )
    language = Language("structural_tag", tag(arguments(schema, "qwen_xml")))
    call = (
        "<parameter=a>{}</parameter><parameter=b>{}</parameter><parameter=c>{}</parameter>".format
    )
    assert call('["<b>"]', "\n    indented\n\n", "<p>") in language
    assert call('["</parameter>"]', "x", "x") not in language
    assert call("[]", "x<parameter=a>", "x") not in language
    assert call("[]", "x", "x<parameter=a>") not in language
