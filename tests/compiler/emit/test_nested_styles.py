"""The styles that spell objects and arrays in a way of their own, and a schema's `excludes`."""

import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from harness.text import Language, record, refused, tag
from tests.support.seeds import seeded
from tests.support.sets import FLAG, TEXT, between, map_of, set_of

M3 = "]<]minimax[>["


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def cohere(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    types = {dict: "dict", list: "list", str: "raw"}
    names = [f'name="{key}" ' for key in value] if isinstance(value, dict) else [""] * len(value)
    children = value.values() if isinstance(value, dict) else value
    return "".join(
        f'<cofl:value {name}type="{types.get(type(child), "json")}">{cohere(child)}</cofl:value>'
        for name, child in zip(names, children, strict=True)
    )


def minimax(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    children = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{M3}<{name}>{minimax(child)}{M3}</{name}>" for name, child in children)


SPELLINGS = {"gemma": gemma, "cohere_xml": cohere, "minimax_m3_xml": minimax}
each_style = pytest.mark.parametrize("style", SPELLINGS)


def arguments(schema, style, **fields):
    return tag({"type": "json_schema", "json_schema": schema, "style": style, **fields})


def takes(schema, style, value, **fields):
    return SPELLINGS[style](value) in Language("structural_tag", arguments(schema, style, **fields))


ORDER = record(
    note=TEXT,
    unit={"enum": ["kg", 1, None]},
    lines={"type": "array", "items": record(sku=TEXT, sizes={"type": "array", "items": FLAG})},
)


@each_style
def test_a_call_is_spelled_as_xgrammar_spells_it(style):
    judge = xgrammar.Grammar.from_structural_tag(arguments(ORDER, style))
    lines = [{"sku": 'a "b" <c>\n', "sizes": [True, False]}, {"sku": "", "sizes": []}]
    for unit in ("kg", 1, None, "g", 2):
        for value in ({"note": "é]", "unit": unit, "lines": lines}, {"unit": unit, "lines": []}):
            expected = _is_grammar_accept_string(judge, SPELLINGS[style](value))
            assert expected == ("note" in value and unit in ("kg", 1, None))
            assert takes(ORDER, style, value) == expected


@each_style
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({**TEXT, "maxLength": 3}, "abc", "abcd"),
        ({**TEXT, "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "array", "items": {**TEXT, "pattern": "^x"}}, ["xy"], ["xy", "y"]),
        (record(n={"type": "integer", "multipleOf": 3}), {"n": 6}, {"n": 7}),
        (set_of(TEXT), ["a", "ab", "<a"], ["a", "b", "a"]),
        (set_of({"enum": ["a", "b"]}), ["b", "a"], ["a", "a"]),
        (set_of({"type": "number"}), [1, 1.5, 15], [1, 1.0]),
        (set_of({"type": "array", "items": between(1, 2)}), [[1, 2], [2, 1]], [[1], [1]]),
        (
            set_of(record(x=FLAG, y=FLAG)),
            [{"x": True, "y": False}, {"y": True, "x": False}],
            [{"x": True, "y": False}, {"y": False, "x": True}],
        ),
    ],
)
def test_keywords_hold_at_any_depth(style, schema, good, bad):
    assert takes(record(a=schema), style, {"a": good}, any_order=True)
    assert not takes(record(a=schema), style, {"a": bad}, any_order=True)


@each_style
@pytest.mark.parametrize(
    "items", [record(x=FLAG), {**TEXT, "pattern": "^[ab]{0,2}$"}, between(1, 70)], ids=json.dumps
)
def test_a_set_never_leads_into_a_dead_end(style, items):
    schema = record(a=set_of(items, minItems=2))
    language = Language("structural_tag", arguments(schema, style), max_whitespace=1)
    rng = seeded()
    outputs = [language.sample(rng, longest=1500) for _ in range(10)]  # each minds dead ends
    assert any(outputs)


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("gemma", "{{{}:1,{}:1}}"),
        ("cohere_xml", '<cofl:value name="{}" type="json">1</cofl:value>' * 2),
        ("qwen_xml", "<parameter={}>1</parameter>" * 2),
        ("glm_xml", "<arg_key>{}</arg_key><arg_value>1</arg_value>" * 2),
    ],
)
def test_an_unnamed_key_never_repeats(style, call):
    schema = map_of({"type": "integer"}, minProperties=2)
    language = Language("structural_tag", arguments(schema, style))
    assert call.format("ab", "a") in language
    assert call.format("ab", "ab") not in language


def test_minimax_m3_cannot_write_an_unnamed_key():
    schema = map_of(TEXT, minProperties=1)
    assert "does not name" in str(refused("structural_tag", arguments(schema, "minimax_m3_xml")))


@pytest.mark.parametrize("style", ["json", *SPELLINGS])
def test_no_string_holds_what_is_excluded(style):
    schema = record(a=TEXT, b={"enum": ["fine", "a <stop>"]}, c={**TEXT, "maxLength": 9})
    language = Language("structural_tag", arguments(schema, style, excludes=["<stop>"]))
    spell = SPELLINGS.get(style, json.dumps)
    good = {"a": "<sto p>", "b": "fine", "c": "<stop"}
    assert spell(good) in language
    for key in good:
        assert spell({**good, key: "a <stop>"}) not in language
