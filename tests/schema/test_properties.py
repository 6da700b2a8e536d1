"""The schema compiler against `jsonschema`, in both directions."""

import itertools
import json
import random

from hypothesis import given, reject
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from harness.text import Language
from tests.support.strategies import SCHEMAS, VALUES
from vllm_structured_plugin.errors import RefusalError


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


@given(SCHEMAS, st.integers())
def test_every_output_is_valid(schema, seed):
    try:
        language = Language("json", schema, max_whitespace=1)
    except RefusalError:
        reject()
    judge, rng = Draft202012Validator(schema), random.Random(seed)
    for text in filter(None, (language.sample(rng, 60) for _ in range(12))):
        if b"e" not in text.lower() or "Infinity" not in json.dumps(json.loads(text)):
            assert judge.is_valid(json.loads(text)), text


@given(SCHEMAS, st.lists(VALUES, min_size=12, max_size=12))
def test_an_instance_is_possible_exactly_when_it_is_valid(schema, instances):
    judge = Draft202012Validator(schema)
    try:
        language = Language("json", schema)
    except RefusalError as error:
        if error.problems[0].category != "unsatisfiable":
            reject()
        language = ()
    for instance in instances:
        possible = any(text in language for text in spellings(instance))
        # Python's \w takes é and JavaScript's does not, so neither answer is relied on.
        disputed = "\\w" in json.dumps(schema) and "\\u00e9" in json.dumps(instance)
        disputed |= "$" in json.dumps(schema) and "\\n" in json.dumps(instance)
        if possible or not disputed:
            assert possible == judge.is_valid(instance), instance
