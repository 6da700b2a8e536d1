"""Exponents, large steps and bounds beyond a double's reach, judged by arithmetic."""

import json
from fractions import Fraction

import pytest
from jsonschema import Draft202012Validator

from harness.text import Language
from tests.support.seeds import seeded

NUMBER = {"type": "number"}
INTEGER = {"type": "integer"}


def outputs(language, count=150):
    rng = seeded()
    texts = [text.decode() for _ in range(count) if (text := language.sample(rng))]
    assert len(texts) > count / 2
    return texts


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMinimum": 0},
        {"maximum": 0},
        {"minimum": 0, "maximum": 1},
        {"minimum": 2.5e-7, "exclusiveMaximum": 3.75e12},
        {"exclusiveMinimum": -125, "maximum": -0.0125},
        {"minimum": -2.5, "maximum": 2.51},
        {"minimum": 2.5, "maximum": 2.51},
    ],
    ids=json.dumps,
)
def test_a_bounded_number_may_have_an_exponent(bounds):
    schema = {**NUMBER, **bounds}
    language = Language("json", schema)
    judge = Draft202012Validator(schema)
    for sign in ("", "-"):
        for mantissa in ("1", "1.0", "1.25", "1.2499", "2.5", "2.505", "2.52", "3.75", "9.99"):
            for exponent in ("e-200", "e-8", "e-07", "e-2", "E0", "e-0", "e+1", "e2", "e012"):
                text = sign + mantissa + exponent
                assert (text in language) == judge.is_valid(json.loads(text)), text
    for text in outputs(language):
        assert judge.is_valid(json.loads(text)), text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {**NUMBER, "maximum": 2**63 - 1},
            ["9223372036854775807", "9223372036854774000.5", "9.2e18"],
            ["9223372036854775806.5", "9223372036854775807.0", "9.223372036854775807e18"],
        ),
        ({**NUMBER, "minimum": 1 - 2**63}, ["-9223372036854775807"], ["-9223372036854775806.9"]),
        ({**INTEGER, "maximum": 1e23}, [str(int(1e23))], [str(10**23)]),
    ],
)
def test_no_numeral_parses_beyond_a_large_bound(schema, good, bad):
    language = Language("json", schema)
    judge = Draft202012Validator(schema)
    assert [text for text in good + bad if judge.is_valid(json.loads(text))] == good
    assert [text for text in good + bad if text in language] == good


@pytest.mark.parametrize(
    "schema",
    [
        {**INTEGER, "multipleOf": 1_048_576},
        {**INTEGER, "multipleOf": 100_003, "minimum": -(10**9), "exclusiveMaximum": 100_003 * 9999},
        {**INTEGER, "multipleOf": 86_401_000, "exclusiveMinimum": 0},
        {**INTEGER, "multipleOf": 0.123456789},
        {**INTEGER, "multipleOf": 2**40, "minimum": -(2**45)},
        {**NUMBER, "multipleOf": 3.14159, "minimum": -40},
        {**NUMBER, "multipleOf": 0.0078125},
    ],
    ids=json.dumps,
)
def test_a_large_step_is_enforced(schema):
    step = Fraction(str(schema["multipleOf"]))
    bounds = Draft202012Validator({name: schema[name] for name in schema.keys() - {"multipleOf"}})

    def is_valid(text):
        return Fraction(text) % step == 0 and bounds.is_valid(json.loads(text))

    language = Language("json", schema, intended=True)
    unit = step.numerator if schema["type"] == "integer" else step
    for factor in (0, 1, 2, 7, 10, 999, 4000, -1, -12, -13, -4000):
        for offset in (0, 1):
            value = factor * unit + offset
            text = str(value) if value == int(value) else repr(float(value))
            assert (text in language) == is_valid(text), text
    for text in outputs(language):
        assert is_valid(text), text
