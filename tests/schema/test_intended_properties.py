"""The intended reading only narrows, and `jsonschema` is the judge of that."""

import json
import random

from hypothesis import assume, given, reject
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from harness.text import Language
from tests.support.strategies import MODELS, SCHEMAS, STYLES, VALUES
from vllm_structured_plugin.errors import RefusalError


def compiled(schema, **style):
    try:
        return Language("json", schema, **style)
    except RefusalError:
        return None


def outputs(language, seed):
    rng = random.Random(seed)
    for text in filter(None, (language.sample(rng, 60) for _ in range(8))):
        if "Infinity" not in json.dumps(value := json.loads(text)):
            yield value


@given(MODELS | SCHEMAS, STYLES, st.integers(), st.lists(VALUES, max_size=8))
def test_it_serves_what_the_literal_reading_serves_with_valid_outputs(schema, style, seed, values):
    language = compiled(schema, **style, intended=True)
    if language is None:
        assert compiled(schema, **style) is None
        reject()
    assume(not language.dropped)
    judge = Draft202012Validator(schema)
    possible = [value for value in values if json.dumps(value, separators=",:") in language]
    assert [v for v in (*outputs(language, seed), *possible) if not judge.is_valid(v)] == []


@given(MODELS, STYLES, st.integers())
def test_vllms_flag_lets_nothing_invalid_through(schema, style, seed):
    language = compiled(schema, **{**style, "closed_objects": True}) or reject()
    assume(not language.dropped)
    judge = Draft202012Validator(schema)
    assert [value for value in outputs(language, seed) if not judge.is_valid(value)] == []
