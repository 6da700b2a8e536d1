"""Where validators disagree, an output is valid for all of them, however it is negated."""

import itertools
import json
import re

import pytest
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators

from harness.text import Language, record
from tests.support.outputs import random_values
from tests.support.seeds import seeded
from vllm_structured_plugin.common.errors import RefusalError

DRAFT7 = "http://json-schema.org/draft-07/schema#"


def _ascii_pattern(validator, pattern, instance, schema):
    """As JavaScript reads the patterns below."""
    if isinstance(instance, str) and not re.search(pattern.replace("$", r"\Z"), instance, re.ASCII):
        yield ValidationError("no match")


JavaScriptValidator = validators.extend(Draft202012Validator, {"pattern": _ascii_pattern})

NEGATIONS = {
    "not": lambda doubtful, values: {**values, "not": doubtful},
    "twice": lambda doubtful, values: {**values, "not": {"not": doubtful}},
    "oneOf": lambda doubtful, values: {"oneOf": [values, {**values, **doubtful}]},
    "if": lambda doubtful, values: {**values, "if": doubtful, "then": False},
    "a property": lambda doubtful, values: {**record(a=values), "not": record(a=doubtful)},
    "oneOf by a property": lambda doubtful, values: {
        "oneOf": [record(a=values), record(a={**values, **doubtful})]
    },
    "maxContains": lambda doubtful, values: {
        "type": "array",
        "items": values,
        "contains": doubtful,
        "minContains": 0,
        "maxContains": 0,
    },
}
each_negation = pytest.mark.parametrize("negated", NEGATIONS.values(), ids=NEGATIONS)


def outputs(schema):
    return random_values(Language("json", schema, max_whitespace=0), seeded(), 40)


@each_negation
@pytest.mark.parametrize("pattern", [r"^\w$", r"^\d$", r"^\W$", "^a$", r"\b"])
def test_a_pattern_holds_in_python_and_in_javascript(negated, pattern):
    schema = negated({"pattern": pattern}, {"enum": ["é", "٣", "a\n", "a", "1", "-", "--"]})
    values = list(outputs(schema))
    assert values
    for value, judge in itertools.product(values, (Draft202012Validator, JavaScriptValidator)):
        assert judge(schema).is_valid(value), value


@each_negation
def test_a_keyword_of_a_later_draft_may_be_known_or_not(negated):
    values = {"enum": [{"x": 1}, {"x": 1, "y": 1}, {"y": 1}, 3]}
    doubtful = {"type": "object", "dependentRequired": {"x": ["y"]}}
    schema = negated(doubtful, values)
    try:
        found = list(outputs({"$schema": DRAFT7, **schema}))
    except RefusalError as error:
        assert "minContains" in schema, error
        return
    assert found
    for value, judge in itertools.product(found, (Draft7Validator, Draft202012Validator)):
        assert judge(schema).is_valid(value), value


@pytest.mark.parametrize(
    ("name", "unusual"),
    [
        ("time", "23:59:60Z"),
        ("date", "0000-01-01"),
        ("date-time", "1998-12-31T23:59:60Z"),
        ("duration", "P1Y2D"),
        ("hostname", "xn--bcher-kva.example"),
        ("idn-hostname", "É.fr"),
        ("email", "a@[IPv6:::1]"),
        ("uri", "http://[v7.a]/"),
        ("relative-json-pointer", "0+1/a"),
    ],
)
def test_a_string_that_we_cannot_write_in_a_format_does_not_fail_it(name, unusual):
    values = {"enum": [unusual, "no such thing"]}
    text = json.dumps(unusual, ensure_ascii=False)
    assert text not in Language("json", {"format": name})
    for schema in ({**values, "not": {"format": name}}, {"oneOf": [values, {"format": name}]}):
        language = Language("json", schema)
        assert text not in language
        assert '"no such thing"' in language


def test_draft_4s_const_tells_branches_apart_only_in_the_intended_reading():
    branches = [record(kind={"type": "string", "const": kind}) for kind in "ab"]
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "oneOf": branches}
    assert '{"kind": "a"}' in Language("json", schema, intended=True)
    with pytest.raises(RefusalError, match="no JSON value"):
        Language("json", schema)
