"""The intended reading: a case for each rule in docs/json-schema.md."""

import itertools
import json
from typing import Annotated, Literal, Union

import pydantic
import pytest
from jsonschema import Draft202012Validator

from harness.text import Language, record, refused, tag
from tests.support.seeds import seeded
from vllm_structured_plugin.common import marks

TEXT, INTEGER, OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}


def listing(*required, **properties):
    """An object as Pydantic writes it: silent about other keys."""
    return {"type": "object", "properties": properties, "required": list(required)}


ADDRESS = {
    **listing("land", "code", land={"enum": ["NL", "IE"]}, code=TEXT),
    "if": {"properties": {"land": {"const": "NL"}}},
    "then": {"properties": {"code": {"pattern": "^[0-9]{4}$"}}},
}
CARD = listing("number", by={"const": "card"}, number=INTEGER)
CASH = listing(by={"const": "cash"}, coins=INTEGER)

# name: schema, instances to allow, instances to forbid
NARROWED = {
    "listed keys are all": (listing(a=INTEGER), [{}, {"a": 1}], [{"a": 1, "b": 2}]),
    "also in a list": ({"items": listing(a=INTEGER)}, [[{"a": 1}]], [[{"b": 1}]]),
    "an empty list of keys": (listing(), [{}], [{"a": 1}]),
    "a bare object is free": (listing(m=OBJECT), [{"m": {"x": {"y": 1}}}], [{"x": 1}]),
    "required lists a key": (listing("b", a=INTEGER), [{"a": 1, "b": [2]}], [{"b": 1, "c": 1}]),
    "so does a dependency": (
        {**listing(a=INTEGER), "dependentRequired": {"a": ["b"]}},
        [{"a": 1, "b": 2}, {"b": 2}],
        [{"b": 2, "c": 3}],
    ),
    "so does another branch of allOf": (
        {"allOf": [{"$ref": "#/$defs/base"}, listing(b=TEXT)], "$defs": {"base": listing(a=TEXT)}},
        [{"a": "", "b": ""}],
        [{"c": ""}],
    ),
    "so do properties that an old draft ignores": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$ref": "#/definitions/base",
            "properties": {"b": TEXT},
            "definitions": {"base": listing(a=TEXT)},
        },
        [{"a": "", "b": ""}],
        [{"c": ""}],
    ),
    "so does a condition": (
        {**listing(a=TEXT), "if": {"properties": {"b": {"const": 1}}}, "then": {"required": ["a"]}},
        [{"b": 2}, {"a": "", "b": 1}],
        [{"a": "", "c": 1}],
    ),
    "even behind a reference": (
        {
            **listing(a=TEXT),
            "if": {"$ref": "#/$defs/test"},
            "then": {"required": ["a"]},
            "$defs": {"test": {"properties": {"b": {"const": 1}}}},
        },
        [{"b": 2}],
        [{"b": 2, "c": 1}],
    ),
    "so does a pattern": (
        {**listing(a=TEXT), "patternProperties": {"^x-": INTEGER}},
        [{"a": "", "x-y": 1}],
        [{"y": 1}],
    ),
    "a branch's keys are its own": (
        {"anyOf": [listing("a", a=TEXT), listing("b", b=TEXT)]},
        [{"a": ""}, {"b": ""}],
        [{"a": "", "c": ""}],
    ),
    "a condition still holds": (
        ADDRESS,
        [{"land": "NL", "code": "1011"}, {"land": "IE", "code": "D02"}],
        [{"land": "IE", "code": "D02", "more": 1}],
    ),
    "a tuple ends": ({"prefixItems": [TEXT, INTEGER]}, [["", 1], [""]], [["", 1, 2]]),
    "properties imply an object": ({"properties": {"a": TEXT}}, [{"a": ""}], ["a", 1, None, []]),
    "items imply an array": ({"items": TEXT}, [[""]], ["a", {}]),
    "a type named elsewhere stays": (
        {"type": ["object", "null"], "allOf": [{"properties": {"a": TEXT}}]},
        [None, {"a": ""}],
        [{"b": ""}],
    ),
    "a discriminator is required": (
        {"oneOf": [CARD, CASH], "discriminator": {"propertyName": "by"}},
        [{"by": "card", "number": 1}, {"by": "cash"}],
        [{"coins": 1}],
    ),
    "keys come as declared": (
        listing("answer", "why", why=TEXT, note=TEXT, answer=TEXT),
        [{"why": "", "note": "", "answer": ""}],
        [{"answer": "", "why": ""}, {"note": "", "why": "", "answer": ""}],
    ),
    "even if a condition stands first": (
        {"if": {"properties": {"b": {"const": 1}}}, "then": {}, **listing("a", a=TEXT, b=INTEGER)},
        [{"a": "", "b": 1}],
        [{"b": 1, "a": ""}],
    ),
    "an integer ends": (INTEGER, [-(2**127), 10**39], [10**40]),
    "in free JSON too": (OBJECT, [{"a": 2**64}], [{"a": 10**60}]),
    "unless its bounds are long": ({**INTEGER, "minimum": 10**60}, [10**61, 10**80], [10**81]),
    "a fraction of a second ends": (
        {**TEXT, "format": "time"},
        ["10:00:00.123456789Z", f"10:00:00.{'0' * 18}Z"],
        [f"10:00:00.{'0' * 19}Z"],
    ),
    "also after a date": (
        {**TEXT, "format": "date-time"},
        [f"2024-01-01T10:00:00.{'0' * 18}Z"],
        [f"2024-01-01T10:00:00.{'0' * 19}Z"],
    ),
    "a duration ends": ({**TEXT, "format": "duration"}, [f"P{'1' * 18}D"], [f"P{'1' * 19}D"]),
}


@pytest.mark.parametrize(("schema", "meant", "unmeant"), NARROWED.values(), ids=NARROWED)
def test_what_was_not_meant_is_left_to_the_literal_reading(schema, meant, unmeant):
    intended, literal = Language("json", schema, intended=True), Language("json", schema)
    assert [value for value in meant + unmeant if json.dumps(value) in intended] == meant
    assert all(json.dumps(value) in literal for value in unmeant)


# name: schema, an instance that needs the literal reading
KEPT_WIDE = {
    "others are allowed": ({**listing(a=TEXT), "additionalProperties": True}, {"b": 1}),
    "others are named": ({**listing(a=TEXT), "propertyNames": {"maxLength": 1}}, {"b": 1}),
    "others are described": ({**listing(a=TEXT), "unevaluatedProperties": INTEGER}, {"b": 1}),
    "further items are described": ({"prefixItems": [TEXT], "items": INTEGER}, ["", 1]),
    "a condition does not close": (
        {**OBJECT, "if": listing("a", a=TEXT), "then": {"required": ["b"]}},
        {"a": "", "b": 1, "c": 1},
    ),
    "nor does a negation": ({**OBJECT, "not": listing("a", a=TEXT)}, {"b": 1}),
    "nor does contains": (
        {"items": OBJECT, "contains": listing("a", a=TEXT)},
        [{"a": "", "b": 1}],
    ),
    "too few keys are listed": ({**listing("a", a=TEXT), "minProperties": 2}, {"a": "", "b": 1}),
    "an unlisted key is needed": (
        {**listing(a=TEXT), "not": {"properties": {"b": TEXT}}},
        {"b": 1},
    ),
    "a tuple is too short": ({"prefixItems": [TEXT], "minItems": 2}, ["", 1]),
    "the implied type has no value": ({"properties": {"a": False}, "required": ["a"]}, 1),
    "the implied type never ends": (
        {"properties": {"next": {"$ref": "#"}}, "required": ["next"]},
        {"next": None},
    ),
    "the discriminator is forbidden": ({**record(a=TEXT), "discriminator": "by"}, {"a": ""}),
    "the digits must be many": (
        {**TEXT, "format": "time", "minLength": 40},
        f"10:00:00.{'0' * 30}Z",
    ),
}


@pytest.mark.parametrize(("schema", "instance"), KEPT_WIDE.values(), ids=KEPT_WIDE)
def test_where_narrowing_is_not_meant_or_leaves_nothing(schema, instance):
    assert json.dumps(instance) in Language("json", schema, intended=True)


def test_an_argument_that_lists_no_keys_is_a_free_dictionary():
    schema, text = listing(options=listing()), '{"options": {"a": 1}}'
    assert text in Language("json", schema, intended=True, is_arguments=True)
    assert text not in Language("json", schema, intended=True)
    assert text not in Language("json", listing(), intended=True, is_arguments=True)


def test_the_literal_reading_holds_only_where_it_is_needed():
    chain = {"properties": {"next": {"$ref": "#/properties/chain"}}, "required": ["next"]}
    language = Language("json", listing("chain", chain=chain), intended=True)
    assert '{"chain": {"next": 1}}' in language
    assert '{"chain": {"next": 1}, "more": 1}' not in language


@pytest.mark.parametrize("style", [{"intended": True}, {"closed_objects": True}])
@pytest.mark.parametrize(
    ("schema", "invalid"),
    [
        (ADDRESS, {"land": "NL", "code": "pear"}),
        ({**listing(a=TEXT, b=TEXT), "not": listing("a", a=TEXT)}, {"a": "", "b": ""}),
        ({"oneOf": [listing("a", a=TEXT), listing("b", a=TEXT, b=TEXT)]}, {"a": "", "b": "x"}),
    ],
)
def test_closing_loosens_no_condition(schema, invalid, style):
    schema = {"anyOf": [schema, {"type": "null"}]}
    assert json.dumps(invalid) not in Language("json", schema, **style)


@pytest.mark.parametrize(
    ("schema", "instance"),
    [
        ({**listing(a=TEXT), "allOf": [{"additionalProperties": TEXT}]}, {"b": ""}),
        ({**listing(a=TEXT), "propertyNames": {"maxLength": 1}}, {"b": ""}),
        ({"contains": listing(a=TEXT)}, [{"b": ""}]),
    ],
)
def test_vllms_flag_closes_more_than_the_intended_reading(schema, instance):
    assert json.dumps(instance) in Language("json", schema, intended=True)
    assert json.dumps(instance) not in Language("json", schema, closed_objects=True)


def test_vllms_flag_closes_even_where_that_leaves_nothing():
    schema = {**listing("a", a=TEXT), "minProperties": 2}
    error = refused("json", schema, intended=True, closed_objects=True)
    assert error.problems[0].category == "unsatisfiable"


def test_a_large_union_whose_discriminator_has_a_default():
    models = [
        pydantic.create_model(
            f"Event{n}", kind=(Literal[f"k{n}"], f"k{n}"), **{f"a{n}": (int, 0), f"b{n}": (str, "")}
        )
        for n in range(25)
    ]
    event = Annotated[Union[*models], pydantic.Field(discriminator="kind")]
    schema = pydantic.create_model("Log", event=(event, ...)).model_json_schema()
    language = Language("json", schema, intended=True)
    assert '{"event": {"kind": "k7", "b7": "x"}}' in language
    assert '{"event": {"b7": "x"}}' not in language


# name: schema, instances to allow, instances to forbid
REPAIRED = {
    "nullable": ({**TEXT, "nullable": True}, ["", None], [1]),
    "nullable beside enum": ({**TEXT, "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "nullable beside a reference": (
        {"$ref": "#/$defs/text", "nullable": True, "$defs": {"text": TEXT}},
        ["", None],
        [1],
    ),
    "nullable with no type": ({"properties": {}, "nullable": True}, [{}, None], [1]),
    "null keywords": ({**TEXT, "enum": None, "$ref": None, "nullable": True}, ["a", None], [1]),
    "const null is no mistake": ({"const": None, "items": None}, [None], [1]),
    "properties as a list": ({**OBJECT, "properties": []}, [{}], [[]]),
    "required on properties": (
        listing(a={**TEXT, "required": True}, b={**TEXT, "required": False}),
        [{"a": ""}],
        [{}, {"b": ""}],
    ),
    "required on an object that is a property": (
        listing(a={**OBJECT, "properties": {"b": TEXT}, "required": True}),
        [{"a": {}}],
        [{}],
    ),
    "Python's types": (
        {"type": "list", "items": {"type": ["int", "str", "bool", "dict", None]}},
        [[1, "", True, {}, None]],
        [[0.5], [[]], {}],
    ),
    "float and any": (record(a={"type": "float"}, b={"type": "any"}), [{"a": 0.5, "b": []}], [{}]),
    "upper case": ({"type": "ARRAY", "items": {"type": "String"}}, [[""]], [[1]]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), REPAIRED.values(), ids=REPAIRED)
def test_nullable_is_read_and_mistakes_are_repaired(schema, good, bad):
    language = Language("json", schema, intended=True)
    assert [value for value in good + bad if json.dumps(value) in language] == good


def test_the_literal_reading_knows_neither():
    assert "null" not in Language("json", {**TEXT, "nullable": True})
    assert refused("json", {"type": "str"}).problems[0].keyword == "type"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "date"}, "type"),
        ({**OBJECT, "properties": {"a": TEXT}, "required": True}, "required"),
        ({"items": {**TEXT, "required": True}}, "required"),
        (listing(properties={"items": {**TEXT, "required": True}}), "required"),
        ({"properties": ["a"]}, "properties"),
        ({"properties": {"a": None}}, "properties"),
        ({"required": "a"}, "required"),
    ],
)
def test_what_is_ambiguous_is_refused(schema, keyword):
    assert refused("json", schema, intended=True).problems[0].keyword == keyword


SEARCH = listing("limit", "query", query=TEXT, page=INTEGER, sort=TEXT, limit=INTEGER)
ORDERS = {
    "declared": '{"query": "", "page": 1, "sort": "", "limit": 1}',
    "optional late": '{"query": "", "limit": 1, "sort": "", "page": 1}',
    "optional early": '{"page": 1, "query": "", "limit": 1}',
    "required swapped": '{"limit": 1, "query": ""}',
}


@pytest.mark.parametrize(
    ("schema", "in_tag", "strict_key_order", "possible"),
    [
        (SEARCH, False, None, 2),
        (SEARCH, False, True, 1),
        (SEARCH, False, False, 4),
        (SEARCH, True, None, 3),
        (SEARCH, True, True, 1),
        (SEARCH, True, False, 4),
        (marks.as_answer(SEARCH), True, None, 2),
        (marks.as_tool(SEARCH, marks.Tool("search", strict=True)), False, None, 3),
    ],
)
def test_key_order(schema, in_tag, strict_key_order, possible):
    spec = tag({"type": "json_schema", "json_schema": schema}) if in_tag else schema
    kind = "structural_tag" if in_tag else "json"
    language = Language(kind, spec, intended=True, strict_key_order=strict_key_order)
    assert [name for name, text in ORDERS.items() if text in language] == list(ORDERS)[:possible]


@pytest.mark.parametrize("seed", range(30))
def test_a_key_may_come_late_but_not_before_its_turn(seed):
    rng = seeded(seed)
    names = [f"k{number}" for number in range(rng.choice([3, 5, 70]))]
    used = sorted(rng.sample(names, 3), key=names.index)
    required = [name for name in used if rng.random() < 0.4]
    limits = rng.choice([{}, {"minProperties": 1}, {"maxProperties": max(len(required), 2)}])
    schema = {**listing(*required, **dict.fromkeys(names, INTEGER)), **limits}
    language = Language("json", schema, intended=True)
    for count in range(4):
        for keys in itertools.permutations(used, count):
            waits = all(
                earlier in keys[:index]
                for index, key in enumerate(keys)
                for earlier in required
                if names.index(earlier) < names.index(key)
            )
            value = dict.fromkeys(keys, 1)
            is_valid = Draft202012Validator(schema).is_valid(value)
            assert (json.dumps(value) in language) == (waits and is_valid), (schema, keys)


@pytest.mark.parametrize("required", [[], ["red", "green"]])
def test_the_keys_of_a_map_have_no_order(required):
    schema = {**OBJECT, "propertyNames": {"enum": ["red", "green", "blue"]}, "required": required}
    text = '{"blue": 1, "green": 1, "red": 1}'
    assert text in Language("json", schema, intended=True)
    assert text not in Language("json", schema, intended=True, strict_key_order=True)


FLAG = {"type": "boolean"}
ONE_FLAG = {"oneOf": [{"properties": {key: {"const": True}}} for key in "ab"]}
CARD, BANK = listing(card=INTEGER), listing(bank=TEXT)
# The branches, a value that only the intended reading allows, and one that neither does.
SHADOWED = [
    ([INTEGER, {"type": "number"}], 30.0, "30"),
    ([{"enum": ["a", "b"]}, TEXT], "a", 1),
    ([CARD, BANK], {"card": 1}, {"card": ""}),
    ([listing("a", a=TEXT), listing("a", "b", a=TEXT, b=TEXT)], {"a": "", "b": ""}, {"b": ""}),
    ([{**one, "additionalProperties": True} for one in (CARD, BANK)], {"card": 1}, 1),
    # The last branch is shadowed, but the other two still exclude each other.
    ([{**INTEGER, "maximum": 5}, {**INTEGER, "minimum": 3}, {"const": 9}], 9, 4),
]


@pytest.mark.parametrize(("branches", "meant", "invalid"), SHADOWED)
def test_a_branch_that_could_never_be_chosen_is_read_as_any_of(branches, meant, invalid):
    schema = {"oneOf": branches}
    language = Language("json", schema, intended=True)
    assert json.dumps(meant) in language
    assert json.dumps(invalid) not in language
    assert json.dumps(meant) not in Language("json", schema)


@pytest.mark.parametrize(
    ("schema", "excluded"),
    [
        (
            {**listing(a=TEXT, b=TEXT), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"a": "", "b": ""},
        ),
        ({**INTEGER, "oneOf": [{"maximum": 5}, {"minimum": 3}]}, 4),
        ({"oneOf": [{"type": ["integer", "string"]}, {"type": ["integer", "null"]}]}, 4),
        ({**listing("a", "b", a=FLAG, b=FLAG), "allOf": [ONE_FLAG]}, {"a": True, "b": True}),
        # Only what is around it leaves the second branch no value.
        ({"allOf": [{"maximum": 4}, {**INTEGER, "oneOf": [{"maximum": 5}, {"minimum": 3}]}]}, 4),
        ({**INTEGER, "if": {"oneOf": [INTEGER, {"type": "number"}]}, "else": {"const": 1}}, 4),
    ],
)
def test_a_real_exclusion_stays(schema, excluded):
    assert json.dumps(excluded) not in Language("json", schema, intended=True)


def test_the_reading_is_an_option_of_the_server_and_of_a_request(new_core, core):
    constraint, open_text = {"json": listing(a=TEXT)}, '{"b": 1}'
    assert not core.takes(constraint, open_text)
    assert core.takes(constraint, open_text, extra_args={"schema_reading": "literal"})
    with new_core(options={"schema_reading": "literal"}) as literal:
        assert literal.takes(constraint, open_text)
        assert not literal.takes(constraint, open_text, extra_args={"schema_reading": "intended"})
