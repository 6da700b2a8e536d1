"""The schema compiler against `jsonschema`, in both directions."""

import itertools
import json

from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support.outputs import random_values
from tests.support.seeds import seeded
from tests.support.strategies import SCHEMAS, VALUES, language_of
from tests.support.yields import Yield
from vllm_structured_plugin.common.errors import RefusalError


def spellings(value):
    """The value with its keys in every order, since only some orders are allowed."""
    if isinstance(value, list):
        for items in itertools.product(*map(spellings, value)):
            yield f"[{', '.join(items)}]"
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*(spellings(value[key]) for key in keys)):
                pairs = (f'"{key}": {item}' for key, item in zip(keys, items, strict=True))
                yield f"{{{', '.join(pairs)}}}"
    else:
        yield json.dumps(value, ensure_ascii=False)


def is_disputed(schema, instance):
    """Whether Python's and JavaScript's regexes may differ on it. We then allow it in neither."""
    schema_text = json.dumps(schema)
    instance_text = json.dumps(instance)
    word_meets_accent = "\\w" in schema_text and "\\u00e9" in instance_text
    end_meets_newline = "$" in schema_text and "\\n" in instance_text
    return word_meets_accent or end_meets_newline


def test_every_output_is_valid():
    seen = Yield()

    @given(SCHEMAS, st.integers())
    def check(schema, seed):
        seen.note("example")
        try:
            language = language_of(schema, max_whitespace=1)
        except RefusalError:
            return
        seen.note("compiled")
        judge = Draft202012Validator(schema)
        for value in random_values(language, seeded(seed), 12):
            assert judge.is_valid(value), value
            seen.note("output")

    check()
    seen.require({"compiled": 0.6, "output": 5})


def test_an_instance_is_possible_exactly_when_it_is_valid():
    """So a schema that an instance satisfies must not be refused as unsatisfiable, either."""
    seen = Yield()

    @given(SCHEMAS, st.lists(VALUES, min_size=12, max_size=12))
    def check(schema, instances):
        seen.note("example")
        try:
            language = language_of(schema)
            seen.note("compiled")
        except RefusalError as error:
            if error.problems[0].category != "unsatisfiable":
                return
            language = set()
        seen.note("judged")
        judge = Draft202012Validator(schema)
        for instance in instances:
            possible = any(text in language for text in spellings(instance))
            if possible or not is_disputed(schema, instance):
                assert possible == judge.is_valid(instance), instance
                seen.note("valid" if possible else "invalid")

    check()
    seen.require({"compiled": 0.6, "judged": 0.8, "valid": 3, "invalid": 1})
