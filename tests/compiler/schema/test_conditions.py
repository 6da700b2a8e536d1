"""Objects with many conditions, which are not multiplied out."""

import json

import pytest
from jsonschema import Draft202012Validator

from harness.text import END, Language, allowed, mask, refused, tag
from tests.support.seeds import seeded
from tests.support.yields import Yield, seeded_generators
from vllm_structured_plugin.compiler.schema.algebra import conditions

FLAG = {"type": "boolean"}
SMALL = {"enum": [0, 1, "a", None]}


def when(key, value, then, *, is_required=False, **otherwise):
    test = {"properties": {key: value}, **({"required": [key]} if is_required else {})}
    return {"if": test, "then": then, **otherwise}


def random_condition(rng, keys):
    one, other, third = (rng.choice(keys) for _ in range(3))
    value = rng.choice([{"const": 1}, {"enum": [0, "a"]}, {"type": "integer"}, {"const": None}])
    needs = {"required": [other]}
    return rng.choice(
        [
            when(one, value, needs, is_required=rng.random() < 0.5),
            when(one, value, {"properties": {other: value}}, **{"else": {"required": [third]}}),
            when(one, value, {"not": needs}, is_required=True),
            {"dependentRequired": {one: [other]}},
            {"anyOf": [{"required": [one]}, needs]},
            {"oneOf": [{"required": [one]}, {"required": [other], "properties": {third: value}}]},
        ]
    )


@pytest.mark.parametrize("intended", [False, True])
def test_conditions_hold_both_ways(monkeypatch, intended):
    monkeypatch.setattr(conditions, "FEW_ALTERNATIVES", 1)  # so that small schemas have them
    seen = Yield()
    for rng in seeded_generators():
        groups = [[f"{name}{n}" for n in range(rng.randint(2, 3))] for name in "abcd"]
        keys = ["untested", *(key for group in groups for key in group)]
        rng.shuffle(keys)
        schema = {
            "type": "object",
            "properties": dict.fromkeys(keys, SMALL),
            **rng.choice([{}, {"additionalProperties": False}, {"unevaluatedProperties": False}]),
            "allOf": [random_condition(rng, rng.choice(groups)) for _ in range(rng.randint(5, 8))],
            **rng.choice([{}, {}, {"required": keys[:2]}, {"not": {"required": keys[:2]}}]),
            "$comment": str(intended),
        }
        judge = Draft202012Validator(schema)
        values = [
            {key: rng.choice(SMALL["enum"]) for key in keys if rng.random() < 0.7}
            for _ in range(60)
        ]
        seen.note("example")
        if not any(map(judge.is_valid, values)):
            continue
        language = Language("json", schema, intended=intended, steerable=True)
        for value in values:
            assert (json.dumps(value) in language) == judge.is_valid(value), (schema, value)
        for text in filter(None, (language.sample(rng) for _ in range(5))):
            assert judge.is_valid(json.loads(text)), (schema, text)
        seen.note("judged")
    seen.require({"judged": 0.5})


def switch(count, value=str, **more):
    branches = [
        when("kind", {"const": value(n)}, {"properties": {f"x{n}": FLAG}, "required": [f"x{n}"]})
        for n in range(count)
    ]
    kind = {"enum": list(map(value, range(count)))}
    return {"allOf": branches, "properties": {"kind": kind}, "required": ["kind"], **more}


@pytest.mark.parametrize("value", [str, int])
def test_a_switch_on_one_key_has_two_hundred_branches(value):
    language = Language("json", switch(200, value), intended=True)
    kind = json.dumps(value(170))
    assert f'{{"kind": {kind}, "x170": true}}' in language
    assert f'{{"kind": {kind}}}' not in language
    assert f'{{"kind": {kind}, "x170": true, "x3": true}}' not in language


def test_a_switch_leaves_no_key_of_another_branch_unevaluated():
    language = Language("json", switch(60, unevaluatedProperties=False))
    assert '{"kind": "17", "x17": true}' in language
    assert '{"kind": "17", "x17": true, "x3": true}' not in language
    assert '{"kind": "17", "x17": true, "other": 1}' not in language


def test_a_key_is_evaluated_only_where_its_condition_holds():
    branches = [when(f"on{n}", {"const": True}, {"properties": {f"x{n}": FLAG}}) for n in range(12)]
    flags = {f"on{n}": FLAG for n in range(12)}
    schema = {"properties": flags, "allOf": branches, "unevaluatedProperties": {"type": "null"}}
    language, judge, rng = Language("json", schema), Draft202012Validator(schema), seeded()
    verdicts = set()
    for _ in range(200):
        pairs = [(f"on{rng.randrange(2)}", rng.random() < 0.5), ("x1", rng.choice([True, None]))]
        value = dict(rng.choice([pairs, [*pairs, ("other", rng.choice([1, None]))]]))
        verdicts.add(judge.is_valid(value))
        assert (json.dumps(value) in language) == judge.is_valid(value), value
    assert verdicts == {False, True}


def test_a_branch_of_a_switch_may_have_a_choice_of_its_own():
    branches = [
        when("kind", {"const": n}, {"anyOf": [{"required": [f"{key}{n}"]} for key in "abcde"]})
        for n in range(15)
    ]
    language = Language("json", {"allOf": branches, "required": ["kind"]})
    assert '{"kind": 7, "d7": 1}' in language
    assert '{"kind": 7, "d8": 1}' not in language


def form(count, *, is_apart):
    pairs = [(f"on{n}", f"why{n}") for n in range(count)]
    keys = [key for keys in (zip(*pairs, strict=True) if is_apart else pairs) for key in keys]
    return {
        "type": "object",
        "properties": {key: FLAG if "on" in key else {"type": "integer"} for key in keys},
        "allOf": [
            when(on, {"const": True}, {"required": [why]}, is_required=True) for on, why in pairs
        ],
    }


@pytest.mark.parametrize(("count", "is_apart"), [(30, True), (200, False)])
def test_independent_conditions_add_up(count, is_apart):
    language = Language("json", {"anyOf": [form(count, is_apart=is_apart), {"type": "null"}]})
    value = {"on3": True, "why3": 1, "on29": False} if not is_apart else {"on3": True, "why3": 1}
    assert json.dumps(value) in language
    assert json.dumps({"on3": True, "why4": 1}) not in language
    assert json.dumps({"on3": False, "on29": True}) not in language


def test_too_many_open_conditions_are_refused_with_the_remedy():
    assert "next to each other" in str(refused("json", form(40, is_apart=True)))


def test_conditions_hold_in_a_tools_xml():
    part = {"type": "json_schema", "json_schema": form(12, is_apart=False), "style": "qwen_xml"}
    language = Language("structural_tag", tag(part), intended=True)
    assert "<parameter=on1>true</parameter><parameter=why1>1</parameter>" in language
    assert "<parameter=on1>true</parameter>" not in language


def test_an_output_with_conditions_is_steered_to_its_end():
    schema = form(12, is_apart=True)
    language = Language("json", schema, steerable=True)
    rng = seeded()
    for _ in range(20):
        matcher = language.matcher(budget=rng.randint(30, 200))
        while not matcher.is_finished:
            candidates = allowed(mask(matcher))
            lasting = [token for token in candidates if token not in [*b"} \t\r\nf"]]
            assert matcher.accept([rng.choice(lasting or candidates)])
        assert matcher.tokens[-1] == END
        assert Draft202012Validator(schema).is_valid(json.loads(bytes(matcher.tokens[:-1])))


def test_a_union_of_open_objects_with_one_key_each_is_not_multiplied_out():
    branches = [{"properties": {f"k{n}": FLAG}, "required": [f"k{n}"]} for n in range(30)]
    language = Language("json", {"type": "object", "oneOf": branches})
    assert '{"k7": true}' in language
    assert '{"k7": true, "k9": 1}' in language
    assert '{"k7": true, "k9": true}' not in language


def test_many_references_to_a_wide_union_share_it():
    kinds = [{"properties": {"kind": {"const": n}, f"x{n}": FLAG}} for n in range(300)]
    union = {"oneOf": [{**kind, "type": "object", "required": ["kind"]} for kind in kinds]}
    uses = {f"k{n}": {"$ref": "#/$defs/Any", "description": str(n)} for n in range(1000)}
    schema = {"properties": uses, "$defs": {"Any": union}}
    assert '{"k9": {"kind": 7, "x7": true}}' in Language("json", schema, intended=True)


WORDS = "red green blue wide tall fast slow warm cold soft hard dark".split()


def test_many_unanchored_patterns_for_keys():
    alike = {word: FLAG if len(word) == 4 else {"type": "null"} for word in WORDS}
    language = Language("json", {"patternProperties": alike, "additionalProperties": False})
    assert '{"a_wide_blue": true, "red": null}' in language
    assert '{"wide_red": true}' not in language
    assert '{"other": true}' not in language

    different = {word: {"maxLength": length} for length, word in enumerate(WORDS[:8])}
    language = Language("json", {"patternProperties": different})
    assert '{"blue_green": "a", "warm": "1234567"}' in language
    assert '{"blue_green": "ab"}' not in language


def test_an_invalid_pattern_for_keys_is_refused_beside_one_with_the_same_schema():
    schema = {"patternProperties": {"a)(b": FLAG, "c": FLAG}}
    assert "unbalanced parenthesis" in str(refused("json", schema))


@pytest.mark.parametrize("keyword", ["minProperties", "minItems", "minContains", "maxContains"])
def test_a_huge_count_is_refused_by_its_name(keyword):
    (problem,) = refused("json", {"contains": FLAG, keyword: 2**31}).problems
    assert (problem.category, problem.keyword) == ("limit", keyword)
