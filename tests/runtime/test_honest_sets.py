"""Sets that use up many of their values are served to the end by exact masks."""

import json

import pytest

from harness.text import record, tokens_needed
from tests.support.seeds import seeded
from tests.support.sets import between, set_of
from vllm_structured_plugin.runtime.table.bits import allows

NAMES = [f"{first}_{second}{n}" for n in range(8) for first in "abcde" for second in "vwxyz"]
PRICE = {**between(0, 9, "number"), "multipleOf": 0.05}
CELLS = [{"x": x, "y": y} for x in range(7) for y in range(7)]
# The schema, its items, and whether they leave no value.
SETS = {
    "small numbers": (set_of({"type": "number"}), [n / 1000 for n in range(25)], False),
    "prices": (set_of(PRICE), [n / 20 for n in range(40)], False),
    "a ranking": (
        set_of({"enum": NAMES}, minItems=len(NAMES), maxItems=len(NAMES)),
        seeded().sample(NAMES, len(NAMES)),
        True,
    ),
    "a grid": (set_of(record(x=between(0, 6), y=between(0, 6))), CELLS, True),
    "a set of sets": (
        set_of(set_of(between(1, 9), minItems=4), minItems=3),
        [[1, 2, 3, 4], [1, 2, 3, 5], [4, 3, 2, 1]],
        False,
    ),
}


@pytest.mark.parametrize("reading", ["intended", "literal"])
@pytest.mark.parametrize(("schema", "items", "is_used_up"), SETS.values(), ids=SETS)
def test_it_is_served_to_its_end(core, schema, items, is_used_up, reading):
    request = core.start({"json": schema}, extra_args={"schema_reading": reading}, max_tokens=10**6)
    for token in core.encode(json.dumps(items)[:-1]):
        assert allows(core.rows(request)[0], token)
        assert core.commit(request, [token]), request.stop_reason
    (comma,), (bracket,) = core.encode(","), core.encode("]")
    row = core.rows(request)[0]
    assert allows(row, bracket)
    assert allows(row, comma) != is_used_up


@pytest.mark.parametrize("options", [{}, {"strict_key_order": False}, {"any_key_order": True}])
def test_steering_does_not_count_on_a_short_key_that_is_used(core, options):
    schema = {"properties": {"a": between(0, 9), "a_much_longer_key": between(0, 9)}}
    sampling = {"extra_args": {"finish_within_budget": True, **options}, "max_tokens": 900}
    matcher = core.start(
        {"json": schema}, '{"a":1,', **sampling
    ).structured_output_request.grammar.matcher
    assert tokens_needed(matcher) <= len(core.encode('"a_much_longer_key":0}')) + 1
