"""Which values the options take, and what a user is told of the others."""

import math
import pickle
from decimal import Decimal

import pytest

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import Options

MIB = 2**20
RANGES = {
    "max_whitespace": (0, 2**20),
    "cache_bytes": (32 * MIB, 8192 * MIB),
    "compile_memory_bytes": (64 * MIB, 2**40),
    "max_constraint_bytes": (1, 2**31 - 1),
    "max_nesting": (1, 400),
    "max_reference_depth": (1, 5000),
    "max_choices": (1, 2**31 - 1),
    "max_expanded_size": (1, 2**31 - 1),
}


@pytest.mark.parametrize("name", RANGES)
def test_an_integer_option_takes_the_integers_of_its_range_alone(name):
    low, high = RANGES[name]
    for value in (low, high):
        assert getattr(Options.parse({name: value}), name) == value
    for value in (low - 1, high + 1, float(low), str(low), True):
        with pytest.raises(OptionError, match=f'"{name}" .* integer from {low:,} to {high:,}, not'):
            Options.parse({name: value})


@pytest.mark.parametrize("name", ["compile_timeout_s", "mask_budget_ms"])
def test_a_time_is_any_positive_number(name):
    for value in (0.001, 3, 2**53 + 1):
        assert getattr(Options.parse({name: value}), name) == value
    for value in (0, -1.5, math.inf, math.nan, "3", True, Decimal(3)):
        with pytest.raises(OptionError, match=f'"{name}" must be a positive number'):
            Options.parse({name: value})


@pytest.mark.parametrize("name", Options.model_fields)
def test_no_option_takes_null(name):
    with pytest.raises(OptionError, match=f'"{name}" must be .*, not None'):
        Options.parse({name: None})


def test_a_wrong_choice_is_told_the_right_ones():
    with pytest.raises(OptionError, match='must be "intended" or "literal", not \'Literal\''):
        Options().for_request({"schema_reading": "Literal"})


@pytest.mark.parametrize("name", ["finish_within_budget", "strict_key_order"])
def test_one_and_zero_are_booleans_in_a_request_alone(name):
    assert getattr(Options().for_request({name: 1}), name) is True
    assert getattr(Options().for_request({name: 0}), name) is False
    with pytest.raises(OptionError, match="true or false, not 2"):
        Options().for_request({name: 2})
    with pytest.raises(OptionError, match="true or false, not 1"):
        Options.parse({name: 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_nestin": 1}, 'Did you mean "max_nesting"'),
        ({7: 1}, 'option "7". Known: schema_reading, '),
        (["max_nesting"], "must be an object"),
    ],
)
def test_what_is_no_option_is_refused_for_the_server(given, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(given)


def test_a_request_changes_its_own_options_and_keeps_the_servers():
    server = Options(max_nesting=5, max_whitespace=7)
    own = server.for_request({"max_whitespace": 1, "another_plugins": None})
    assert own.model_dump() == Options(max_nesting=5, max_whitespace=1).model_dump()
    assert server.max_whitespace == 7


def test_a_request_cannot_set_an_option_of_the_server():
    with pytest.raises(OptionError, match="for the whole server"):
        Options().for_request({"max_nesting": 5})


def test_equal_options_are_one_key_however_they_were_made():
    spelled_out = Options.parse({"compile_timeout_s": 10, "max_whitespace": 128})
    unpickled = pickle.loads(pickle.dumps(Options()))
    assert {Options(), spelled_out, unpickled} == {Options()}


@pytest.mark.parametrize("name", Options.model_fields)
def test_every_option_has_words_for_its_values(name):
    with pytest.raises(OptionError, match=f'"{name}" must be .+, not \\[\\]'):
        Options.parse({name: []})
