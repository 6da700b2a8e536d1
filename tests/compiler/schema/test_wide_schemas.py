"""Schemas with thousands of branches or mistakes. The meter stands in for a clock."""

import copy
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.text import Language, refused
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options

NAMES = [f"name {index}" for index in range(1000)]
LINEAR = Options(max_expanded_size=100 * len(NAMES))
CONSTANTS = ["a", "b", 1, 1.0, True, None]
LISTED = st.one_of(
    st.builds(lambda value: {"const": value}, st.sampled_from(CONSTANTS)),
    st.builds(lambda values: {"enum": values}, st.lists(st.sampled_from(CONSTANTS), min_size=1)),
    st.sampled_from([{"type": "string"}, {"not": {"const": "a"}}, {"$ref": "#/$defs/ab"}]),
)
TAGGED = st.fixed_dictionaries(
    {"properties": st.dictionaries(st.sampled_from("kj"), LISTED, min_size=1)},
    optional={"type": st.just("object"), "required": st.sampled_from([["k"], ["j"]])},
)
INSTANCES = ["a", "b", "c", 1, True, None, {}, *({"k": value} for value in ["a", "b", 1, True])]


@given(st.lists(LISTED | TAGGED, min_size=2, max_size=5))
def test_a_one_of_of_constants_and_tags_agrees_with_a_validator(branches):
    schema = {"oneOf": branches, "$defs": {"ab": {"anyOf": [{"const": "a"}, {"const": "b"}]}}}
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, INSTANCES))
    try:
        language = Language("json", schema)
    except RefusalError:
        language = ()
    assert [value for value in INSTANCES if json.dumps(value) in language] == valid


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
def test_titled_constants_take_linear_work(keyword):
    branches = [{"const": name, "title": name} for name in [*NAMES, NAMES[0]]]
    language = Language("json", {keyword: branches}, limits=LINEAR)
    assert json.dumps(NAMES[-1]) in language
    assert (json.dumps(NAMES[0]) in language) == (keyword == "anyOf")


@pytest.mark.parametrize(
    "keywords",
    [{"type": "object", "required": ["kind"]}, {"required": ["kind"]}, {"type": "object"}],
    ids=["typed", "untyped", "optional"],
)
def test_objects_with_a_discriminator_take_linear_work(keywords):
    models = {name: {"properties": {"kind": {"const": name}}, **keywords} for name in NAMES[:500]}
    schema = {
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in models],
        "$defs": models,
        "discriminator": {"propertyName": "kind"},
    }
    language = Language("json", schema, limits=LINEAR, intended=True)
    assert json.dumps({"kind": NAMES[499]}) in language
    assert json.dumps({"kind": NAMES[500]}) not in language


@pytest.mark.parametrize(
    "mistake",
    [{"$ref": "other.json"}, {"$ref": "#gone"}, {"pattern": "("}, {"not": {"uniqueItems": True}}],
)
def test_every_problem_is_found_in_a_few_attempts(mistake):
    """Under reduced limits a tool has only a few, and then loses its whole schema."""
    names = NAMES[:200]
    schema = {
        "properties": {name: copy.deepcopy(mistake) for name in names},
        "required": names[:100],
    }
    language = Language("json", schema, has_reduced_limits=True, is_best_effort=True)
    inner = "/not" if "not" in mistake else ""
    assert {problem.pointer for problem in language.dropped} == {
        f"/properties/{n}{inner}" for n in names
    }
    assert "{}" not in language


def test_mistakes_under_a_long_key_do_not_each_copy_it():
    mistakes = {name: {"type": "text"} for name in NAMES}
    schema = {"properties": {"k" * 100_000: {"properties": mistakes}}}
    problems = refused("json", schema, intended=True).problems
    assert len(problems) == len(NAMES)
    assert max(len(problem.pointer) for problem in problems) < 2000
    assert problems[-1].pointer.startswith("/properties/kkk")
    assert problems[-1].pointer.endswith(f"kkk/properties/{NAMES[-1]}")


def test_a_part_with_the_roots_name_does_not_take_its_references():
    inner = {"$id": "urn:a", "$defs": {"value": {"const": 2}}}
    schema = {"$id": "urn:a", "$ref": "#/$defs/value", "$defs": {"value": {"const": 1}, "b": inner}}
    language = Language("json", schema)
    assert ["1" in language, "2" in language] == [True, False]


def test_unevaluated_properties_do_not_multiply_the_branches_of_a_one_of():
    branches = [
        {"properties": {"kind": {"const": name}, name: {}}, "required": ["kind"]}
        for name in NAMES[:60]
    ]
    language = Language("json", {"oneOf": branches, "unevaluatedProperties": False})
    assert json.dumps({"kind": NAMES[7], NAMES[7]: 1}) in language
    assert json.dumps({"kind": NAMES[7], NAMES[8]: 1}) not in language


def test_too_many_alternatives_are_blamed_on_a_keyword():
    def either(key):
        return [{"required": [f"{key}{index}"]} for index in range(50)]

    schema = {"type": "object", "anyOf": either("a"), "allOf": [{"anyOf": either("b")}]}
    (problem,) = refused("json", {"properties": {"x": schema}}).problems
    assert (problem.pointer, problem.keyword) == ("/properties/x", "allOf")
