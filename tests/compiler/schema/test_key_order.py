"""`any_key_order`, and a tag's `any_order`."""

import itertools

import pytest

from harness.text import Language, allowed, mask, tag
from tests.support.seeds import seeded
from tests.support.sets import is_valid
from vllm_structured_plugin.common.options import Options

ONE = {"const": 1}
NAMED = {"type": "object", "properties": dict.fromkeys("abc", ONE)}
CLOSED = {**NAMED, "additionalProperties": False}
OPEN = {**NAMED, "additionalProperties": ONE}


def text_of(keys):
    return "{" + ",".join(f'"{key}":1' for key in keys) + "}"


@pytest.mark.parametrize("counts", [{}, {"minProperties": 3}, {"maxProperties": 3}])
@pytest.mark.parametrize("required", ["", "b", "ca", "abc"])
@pytest.mark.parametrize("keys", [CLOSED, OPEN], ids=["closed", "open"])
def test_keys_come_in_any_order_exactly(keys, required, counts):
    schema = {**keys, "required": list(required), **counts}
    language = Language("json", schema, any_key_order=True, max_whitespace=0)
    for size in range(5):
        for text in map(text_of, itertools.product("abcyz", repeat=size)):
            assert (text in language) == is_valid(schema, text), text
    rng = seeded()
    for _ in range(10):
        text = language.sample(rng)
        assert text is None or is_valid(schema, text)


def test_there_may_be_more_keys_than_the_register_has_bits():
    names = [f"k{number}" for number in range(70)]
    schema = {**CLOSED, "properties": dict.fromkeys(names, ONE), "required": ["k5", "k1"]}
    language = Language("json", schema, any_key_order=True)
    seeded().shuffle(names)
    assert text_of(names) in language
    assert text_of(["k9", "k5", "k9", "k1"]) not in language
    assert text_of(["k9", "k5"]) not in language
    matcher = language.matcher()
    assert matcher.accept(list(text_of(names)[:-1].encode()))
    assert ord(",") not in allowed(mask(matcher))


@pytest.mark.parametrize(("strict", "is_free"), [(None, True), (False, True), (True, False)])
def test_a_tag_may_ask_for_it_unless_the_order_is_strict(strict, is_free):
    schema = {**CLOSED, "required": ["a", "b"]}
    form = {"type": "json_schema", "json_schema": schema, "any_order": True}
    language = Language("structural_tag", tag(form), strict_key_order=strict)
    assert (text_of("ba") in language) == is_free
    assert text_of("b") not in language


def test_a_requests_choice_of_order_outranks_the_servers():
    assert not Options(any_key_order=True).for_request({"strict_key_order": 1}).any_key_order
    assert Options(strict_key_order=True).for_request({"any_key_order": 1}).any_key_order


def test_required_keys_of_any_length_fit_the_budget(core):
    names = ["a", "a key that is a good deal longer than the others", "b"]
    schema = {**CLOSED, "properties": {name: {"type": "number"} for name in names}}
    schema["required"] = names
    options = {"any_key_order": True, "finish_within_budget": True}
    rng = seeded()
    for budget in range(26, 46):
        request = core.start({"json": schema}, max_tokens=budget, extra_args=options)
        assert is_valid(schema, core.walk(request, rng))
