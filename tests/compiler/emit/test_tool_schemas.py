"""A marked tool is compiled best-effort unless it is strict, and a refusal names it."""

import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from harness.text import Language, record, refused, tag
from tests.support.constraints import DOUBLED
from tests.support.outputs import is_valid_as_read
from tests.support.seeds import seeded
from tests.support.strategies import MODELS, SCHEMAS, VALUES
from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.compiler.schema.keywords import KEYWORDS
from vllm_structured_plugin.program.program import flattened

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DEFAULTS = {"intended": True, "best_effort_tools": True}


def marked(name, schema, strict=False):
    return marks.as_tool(schema, marks.Tool(name, strict))


def in_tag(*schemas, style="json"):
    """Each tool twice, as in Hermes's tag."""
    tags = [
        {
            "begin": f"<{marks.tool_of(schema).name}{space}>",
            "content": {"type": "json_schema", "json_schema": schema, "style": style},
            "end": "</>",
        }
        for schema in schemas
        for space in ("", " ")
    ]
    return "structural_tag", tag({"type": "tags_with_separator", "separator": "", "tags": tags})


def in_list(*schemas, **more):
    branches = [
        {
            "properties": {
                "name": {"type": "string", "enum": [marks.tool_of(schema).name]},
                "parameters": schema,
            },
            "required": ["name", "parameters"],
        }
        for schema in schemas
    ]
    items = {"type": "object", "anyOf": branches}
    return "json", {"type": "array", "minItems": 1, "items": items, **more}


# name: a faulty property, the keyword to drop, a value to allow, a value still to forbid
FAULTS = {
    "a set": (
        {"items": {"pattern": "^a$", **TEXT}, "uniqueItems": True, "minItems": 2},
        "uniqueItems",
        ["a", "a"],
        ["a"],
    ),
    "a dangling reference": ({**INTEGER, "$ref": "#/gone"}, "$ref", 1, "1"),
    "a back-reference": ({**TEXT, "pattern": r"(a)\1", "maxLength": 1}, "pattern", "b", "bb"),
    "a oneOf of dictionaries": (
        {"oneOf": [{"additionalProperties": {"multipleOf": n}} for n in (2, 3, 5)]},
        "oneOf",
        {"a": 6},
        {"a": 7},
    ),
    "an unknown type": ({"type": "text", "maxLength": 1}, "type", "b", "bb"),
    "a contradiction": ({**INTEGER, "enum": ["1", "2"]}, "enum", 3, "1"),
    "a required key that is forbidden": (
        {**record(a=TEXT), "required": ["b"]},
        "additionalProperties",
        {"b": 1},
        {"a": 1, "b": 1},
    ),
    "a property with no schema": (
        record(a="text", b=INTEGER),
        "properties",
        {"a": [], "b": 1},
        {"a": [], "b": "1"},
    ),
}


@pytest.mark.parametrize(("fault", "keyword", "good", "bad"), FAULTS.values(), ids=FAULTS)
def test_a_tool_loses_only_what_cannot_be_enforced(fault, keyword, good, bad):
    schema = marked("f", record(x=fault, n=INTEGER))
    language = Language(*in_tag(schema), **DEFAULTS)
    assert [(p.tool, p.pointer, p.keyword) for p in language.dropped] == [
        ("f", "/properties/x", keyword)
    ]
    calls = [{"x": good, "n": 1}, {"x": bad, "n": 1}, {"x": good, "n": "1"}]
    assert [call for call in calls if f"<f>{json.dumps(call)}</>" in language] == calls[:1]


@pytest.mark.parametrize(
    "schema",
    [
        record(next={"$ref": "#"}),
        {"$ref": "#"},
        record(x=False),
        {"allOf": [{"anyOf": [{"required": [f"{k}{n}"]} for k in "abcde"]} for n in range(30)]},
        record(x={"const": "\ud800"}, y={"const": "</parameter>"}),
        TEXT,
    ],
)
def test_a_hopeless_tool_can_still_be_called(schema):
    limits = Options(max_expanded_size=20_000)
    language = Language(*in_tag(marked("f", schema), style="qwen_xml"), limits=limits, **DEFAULTS)
    assert {problem.tool for problem in language.dropped} == {"f"}
    assert "<f></>" in language


def test_tools_that_are_too_large_together_are_cut_down(new_core):
    def tool(number, length):
        return marked(f"f{number}", record(x={"const": f"{number}" * length}))

    kind, spec = in_tag(*(tool(number, 9000) for number in range(8)), tool(9, 1))
    with new_core(options={"max_expanded_size": 60_000}) as core:
        constraint = {kind: json.dumps(spec)}
        assert core.takes(constraint, '<f0>{"x": "1"}</>')
        assert core.takes(constraint, '<f9>{"x": "9"}</>')
        assert not core.takes(constraint, '<f9>{"x": "1"}</>')


def test_under_reduced_limits_a_tool_with_many_problems_takes_any_object():
    schema = marked("f", record(**{f"p{n}": {"enum": [0, 1]} for n in range(20)}))
    limits = Options(max_choices=1)  # each keyword that is over a limit costs an attempt
    assert "{}" not in Language("json", schema, limits=limits, **DEFAULTS)
    assert "{}" in Language("json", schema, limits=limits, **DEFAULTS, has_reduced_limits=True)


def test_dangling_references_cost_no_attempts():
    schema = marked("f", record(**{f"p{n}": {"$ref": f"#/gone{n}"} for n in range(200)}))
    language = Language("json", schema, **DEFAULTS, has_reduced_limits=True)
    assert len(language.dropped) == 200
    assert "{}" not in language


@pytest.mark.parametrize("more", [{}, {"unevaluatedProperties": False}])
def test_a_tool_whose_base_is_missing_stays_open(more):
    schema = {"allOf": [{"$ref": "#/gone"}], "properties": {"a": TEXT}, **more}
    assert '{"a": "", "b": 1}' in Language("json", marked("f", schema), **DEFAULTS)


@pytest.mark.parametrize("embed", [in_tag, in_list])
def test_a_strict_tool_is_named_once_with_pointers_into_its_own_schema(embed):
    faulty = record(tags=DOUBLED, when={"type": "date"})
    error = refused(*embed(marked("lax", faulty), marked("exact", faulty, True)), **DEFAULTS)
    assert {(p.tool, p.pointer) for p in error.problems} == {
        ("exact", "/properties/tags"),
        ("exact", "/properties/when"),
    }
    assert str(error).count('"exact"') == str(error).count("back-reference") == 1


def test_on_unsupported_set_to_refuse_holds_for_every_tool(core):
    constraint = {"json": marked("f", record(tags=DOUBLED))}
    assert core.takes(constraint, '{"tags": "a"}')
    with pytest.raises(Exception, match=r'tool "f".*pattern'):
        core.start(constraint, extra_args={"on_unsupported": "refuse"})


def test_each_tool_in_a_list_of_calls_has_its_own_definitions():
    def defining(kind):
        return {**record(x={"$ref": "#/$defs/X"}), "$defs": {"X": kind}}

    tools = marked("text", defining(TEXT)), marked("count", defining(INTEGER))
    language, single = Language(*in_list(*tools)), Language(*in_list(*tools, maxItems=1))
    text, count = (
        {"name": "text", "parameters": {"x": ""}},
        {"name": "count", "parameters": {"x": 1}},
    )
    assert json.dumps([text, count], indent=2) in language
    assert json.dumps([count]) in single
    assert json.dumps([text, count]) not in single
    assert json.dumps([{**text, "name": "count"}]) not in language
    assert "[]" not in language


def test_a_list_with_more_keywords_loses_none():
    language = Language(*in_list(marked("f", record()), minItems=2))
    call = {"name": "f", "parameters": {}}
    assert json.dumps([call]) not in language
    assert json.dumps([call, call]) in language


def test_arguments_are_an_object():
    language = Language("json", marked("f", {"description": "anything"}))
    assert '{"a": [1]}' in language
    assert "[1]" not in language


@pytest.mark.parametrize("style", ["json", "qwen_xml"])
def test_tools_share_the_automata_of_their_formats(style):
    def size(count):
        schemas = [record(**{f"at{n}": {**TEXT, "format": "uri"}}) for n in range(count)]
        tools = [marked(f"f{n}", schema) for n, schema in enumerate(schemas)]
        return len(flattened(Language(*in_tag(*tools, style=style), **DEFAULTS).program))

    assert size(20) < 2 * size(1)


@given(MODELS | SCHEMAS, st.dictionaries(st.sampled_from(sorted(KEYWORDS)), VALUES, max_size=2))
def test_no_schema_fails_a_tool_that_is_not_strict(schema, garbage):
    sound = {"$id": "sound", "allOf": [schema]}  # so that its references stay within it
    language = Language(
        "json",
        marked("f", record(sound=sound, faulty=garbage)),
        **DEFAULTS,
        max_whitespace=0,
        limits=Options(max_expanded_size=20_000),
    )
    assume(all(problem.pointer.startswith("/properties/faulty") for problem in language.dropped))
    rng = seeded()
    for text in filter(None, (language.sample(rng, 120) for _ in range(3))):
        value = json.loads(text)["sound"]
        assert "Infinity" in json.dumps(value) or is_valid_as_read(language, sound, value)
