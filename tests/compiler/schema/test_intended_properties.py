"""The intended reading lets nothing invalid in, and `jsonschema` is the judge of that."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.support.outputs import is_valid_as_read, random_values
from tests.support.seeds import seeded
from tests.support.strategies import MODELS, SCHEMAS, STYLES, VALUES, language_of
from tests.support.yields import Yield
from vllm_structured_plugin.common.errors import RefusalError


def compiled(schema, **style):
    try:
        return language_of(schema, **style)
    except RefusalError:
        return None


def require_valid(language, schema, values, seen):
    for value in values:
        assert is_valid_as_read(language, schema, value), value
        seen.note("output")


def test_it_serves_what_the_literal_reading_serves_with_valid_outputs():
    seen = Yield()

    @given(MODELS | SCHEMAS, STYLES, st.integers(), st.lists(VALUES, max_size=8))
    def check(schema, style, seed, values):
        seen.note("example")
        language = compiled(schema, **style, intended=True)
        if language is None:
            assert compiled(schema, **style) is None
            return
        if language.dropped:
            return
        seen.note("enforced in full")
        possible = [value for value in values if json.dumps(value, separators=",:") in language]
        require_valid(language, schema, possible, seen)
        require_valid(language, schema, random_values(language, seeded(seed), 8), seen)

    check()
    seen.require({"enforced in full": 0.5, "output": 2.5})


def test_vllms_flag_lets_nothing_invalid_through():
    seen = Yield()

    @given(MODELS, STYLES, st.integers())
    def check(schema, style, seed):
        seen.note("example")
        language = compiled(schema, **{**style, "closed_objects": True})
        if language is None or language.dropped:
            return
        seen.note("enforced in full")
        require_valid(language, schema, random_values(language, seeded(seed), 8), seen)

    check()
    seen.require({"enforced in full": 0.5, "output": 2.5})
