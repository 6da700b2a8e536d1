"""Keywords and spellings: a case for each row of docs/json-schema.md."""

import datetime
import ipaddress
import json
import random
import re
import uuid

import pytest

from harness.text import Language, record, refused
from vllm_structured_plugin.config import Options

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ABC = {"properties": dict.fromkeys("abc", INTEGER)}
PETS = [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, bark=TEXT)]
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}

# name: schema, texts to allow, texts to forbid
CASES = {
    "a pattern with a length": (
        {**TEXT, "pattern": "^x[0-9]+y$", "maxLength": 4},
        ['"x12y"'],
        ['"x123y"', '"xy"'],
    ),
    "a format with a length": (
        {**TEXT, "format": "hostname", "maxLength": 6},
        ['"a.io"'],
        ['"abcd.io"', '"a_b"'],
    ),
    "an unanchored pattern": ({**TEXT, "pattern": "[0-9]"}, ['"a1b"'], ['"ab"']),
    "alternatives at the top of a pattern": (
        {**TEXT, "pattern": "^in$|^out$"},
        ['"in"', '"out"'],
        ['"inout"'],
    ),
    "look-ahead as in a password rule": (
        {**TEXT, "pattern": r"^(?=.*\d)(?!.*\.\.)[\w.]{4,}$"},
        ['"ab.c1"'],
        ['"abcd"', '"a..1b"', '"a1"'],
    ),
    "a pattern sees characters, not escapes": (
        {**TEXT, "pattern": r'^a\n"$'},
        [r'"a\n\""'],
        [r'"a\\n\""'],
    ),
    "a length counts characters": (
        {**TEXT, "maxLength": 2},
        ['"日本"', r'"\n\""', r'"\ud83d\ude00\u00e9"'],
        ['"abc"', '"a\t"', r'"\ud83d"'],
    ),
    "long lengths": (
        {**TEXT, "minLength": 300, "maxLength": 10**6},
        [f'"{"x" * 300}"'],
        [f'"{"x" * 299}"'],
    ),
    "a word boundary holds in both dialects": (
        {**TEXT, "pattern": r"\bcat\b"},
        ['"a cat"'],
        ['"écat"'],
    ),
    "numbers as json.dumps writes them": (
        {"enum": [1e-5, 2.0]},
        ["1e-05", "0.00001", "2.0"],
        ["1e-04"],
    ),
    "an unknown format is an annotation": ({**TEXT, "format": "colour"}, ['"?"'], ["1"]),
    "a range across zero": (
        {"type": "number", "minimum": -1.5, "exclusiveMaximum": 12},
        ["-1.5", "-0.01", "0", "11.999"],
        ["-1.51", "12", "12.0", "11.99999999999999999999", "1e1", "-0"],
    ),
    "draft 4's exclusive bounds": (
        {**DRAFT4, **INTEGER, "minimum": 1, "exclusiveMinimum": True},
        ["2"],
        ["1"],
    ),
    "multiples": (
        {"type": "number", "multipleOf": 0.05},
        ["0.15", "-3", "1.100"],
        ["0.151", "0.16"],
    ),
    "large multiples": ({**INTEGER, "multipleOf": 25_000_000}, ["0", "75000000"], ["7500000"]),
    "an integer has no point": (INTEGER, ["-7"], ["7.0", "1e3", "07"]),
    "a discriminated oneOf": (
        {"oneOf": PETS},
        ['{"kind":"dog","bark":"x"}'],
        ['{"kind":"dog","lives":9}'],
    ),
    "an overlapping oneOf": (
        {"oneOf": [{**INTEGER, "maximum": 5}, {**INTEGER, "multipleOf": 2}]},
        ["3", "8"],
        ["4", "7"],
    ),
    "allOf": (
        {"allOf": [{"required": ["a"], **ABC}, {"properties": {"a": {"minimum": 2}}}]},
        ['{"a":2}'],
        ['{"a":1}', "{}"],
    ),
    "not": ({**TEXT, "not": {"enum": ["no", "n"]}}, ['"nope"', '""'], ['"no"', r'"\u006e"']),
    "if, then and else": (
        {
            **ABC,
            "if": {"required": ["a"]},
            "then": {"required": ["b"]},
            "else": {"required": ["c"]},
        },
        ['{"a":1,"b":1}', '{"c":1}'],
        ['{"a":1,"c":1}', '{"b":1}'],
    ),
    "dependencies": (
        {**DRAFT7, **ABC, "dependencies": {"a": ["b"], "c": {"required": ["a"]}}},
        ['{"b":1}', '{"a":1,"b":1,"c":1}'],
        ['{"a":1}', '{"b":1,"c":1}'],
    ),
    "a named key cannot come again as an unnamed one": (
        ABC,
        ['{"a":1,"z":"x"}'],
        ['{"z":1,"a":"x"}', '{"a":1,"a":"x"}', r'{"\u0061":"x"}'],
    ),
    "patternProperties beside properties": (
        {**ABC, "patternProperties": {"^[a-d]": {"minimum": 5}}, "additionalProperties": False},
        ['{"a":5,"dx":"s"}'],
        ['{"a":4}', '{"dx":4}', '{"e":9}'],
    ),
    "propertyNames": (
        {"propertyNames": {"maxLength": 1}, "additionalProperties": INTEGER},
        ['{"k":1}'],
        ['{"kk":1}', '{"k":"s"}'],
    ),
    "counts of properties": (
        {**ABC, "additionalProperties": False, "minProperties": 2, "maxProperties": 2},
        ['{"a":1,"c":1}'],
        ['{"a":1}', '{"a":1,"b":1,"c":1}', '{"c":1,"a":1}'],
    ),
    "optional keys come anywhere, and required ones in order": (
        {**ABC, "required": ["a", "c"]},
        ['{"b":1,"a":1,"c":1}', '{"a":1,"c":1,"b":1}'],
        ['{"c":1,"a":1}', '{"z":1,"a":1,"c":1}', '{"b":1,"a":1,"b":1,"c":1}'],
    ),
    "required may give another order": (
        {**ABC, "required": ["c", "a"]},
        ['{"c":1,"a":1}', '{"a":1,"c":1}'],
        ['{"c":1}'],
    ),
    "a key with control characters": (
        record(**{'a\x01"': INTEGER}),
        [r'{"a\u0001\"":1}'],
        ['{"a\x01\\"":1}'],
    ),
    "unique items": (
        {"type": "array", "items": {"enum": ["x", "y", 1]}, "uniqueItems": True, "minItems": 2},
        ['[1,"x"]', '["y","x",1]'],
        ['["x"]', '["x",1,"x"]'],
    ),
    "contains": (
        {"items": INTEGER, "contains": {"minimum": 9}, "minContains": 2, "maxContains": 2},
        ["[9,1,10]"],
        ["[9]", "[9,9,9]"],
    ),
    "draft 7's tuples": (
        {**DRAFT7, "items": [TEXT, INTEGER], "additionalItems": False},
        ['["a",1]', '["a"]'],
        ['["a",1,2]', "[1]"],
    ),
    "unevaluatedProperties": (
        {"allOf": [ABC], "unevaluatedProperties": False},
        ['{"a":1}'],
        ['{"z":1}'],
    ),
    "unevaluatedItems": (
        {"prefixItems": [TEXT], "unevaluatedItems": INTEGER},
        ['["a",1]'],
        ['["a","b"]'],
    ),
    "recursion": (TREE, ['{"kids":[{"kids":[{}]}]}'], ['{"kids":[{"kids":[1]}]}']),
    "an anchor behind an identifier": (
        {"$id": "urn:x:y", "$ref": "#n", "$defs": {"n": {"$anchor": "n", "enum": ["é"]}}},
        ['"é"'],
        ['"e"'],
    ),
    "draft 7 ignores what stands beside a reference": (
        {**DRAFT7, "$ref": "#/definitions/n", "maximum": 0, "definitions": {"n": INTEGER}},
        ["5"],
        ["null"],
    ),
    "nothing stands around the value": (
        record(a=INTEGER),
        ['{ "a" : 1 }'],
        [' {"a":1}', '{"a":1}\n'],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_keyword(schema, good, bad):
    language = Language("json", schema)
    assert [text for text in good + bad if text in language] == good


FORMATS = {
    "date": (["2024-02-29"], ["2023-02-29", "2024-04-31"]),
    "time": (["23:59:59.5+01:00"], ["24:00:00Z", "10:00:00"]),
    "date-time": (["1999-12-31T23:59:59Z"], ["1999-12-31 23:59:59Z"]),
    "duration": (["P1Y2M3DT4H", "P2W"], ["P", "PT", "P1H"]),
    "email": (["a.b+c@x.org"], ["a..b@x.org", "a@", "é@x.org"]),
    "idn-email": (["é@例え.jp"], ["é"]),
    "hostname": (["a-1.b"], ["-a", "a" * 64]),
    "idn-hostname": (["bücher.de"], ["-ü", "a b"]),
    "ipv4": (["10.0.0.255"], ["256.0.0.1", "01.0.0.1"]),
    "ipv6": (["::1", "fe80::1:1.2.3.4"], ["1::2::3", "12345::"]),
    "uri": (["https://u@h:8/p?q#f", "urn:a:b"], ["/p", "http://a b", "http://é"]),
    "uri-reference": (["../p#f", ""], ["a b", "%zz"]),
    "iri": (["http://é/ü"], ["é"]),
    "iri-reference": (["é/ü"], ["\\"]),
    "uri-template": (["/u/{id}{?a,b*}"], ["/u/{id"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "json-pointer": (["/a~0/1", ""], ["a", "/~"]),
    "relative-json-pointer": (["0#", "2/a"], ["01", "/a"]),
    "regex": ([r"^(a|[0-9]+)\.x{1,3}$"], ["(a", "*a"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_format(name):
    good, bad = FORMATS[name]
    language = Language("json", {**TEXT, "format": name})
    assert [text for text in good + bad if json.dumps(text, ensure_ascii=False) in language] == good


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", datetime.date.fromisoformat),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
        ("regex", re.compile),
        ("idn-hostname", lambda text: text.encode("idna")),
    ],
)
def test_outputs_of_a_format_parse(name, parse):
    language, rng = Language("json", {**TEXT, "format": name}), random.Random(0)
    texts = [json.loads(text) for _ in range(100) if (text := language.sample(rng))]
    assert len([parse(text) for text in texts]) > 50


@pytest.mark.parametrize(
    ("style", "good", "bad"),
    [
        ({}, f'{{"a":{" " * 128}1}}', f'{{"a":{" " * 129}1}}'),
        ({"max_whitespace": 0}, '{"a":1}', '{"a": 1}'),
        ({"whitespace_pattern": " ?"}, '{"a": 1}', '{"a":  1}'),
        ({"whitespace_pattern": r"\s*", "max_whitespace": 2}, '{"a":\n 1}', '{"a":\n  1}'),
        ({"closed_objects": True}, '{"a":1}', '{"z":1}'),
        ({"strict_key_order": True}, '{"a":1,"b":1}', '{"b":1,"a":1}'),
    ],
)
def test_style(style, good, bad):
    language = Language("json", ABC, **style)
    assert good in language
    assert bad not in language


def test_a_whitespace_pattern_cannot_smuggle_text_in():
    assert "whitespace_pattern" in str(refused("json", ABC, whitespace_pattern="x?"))


TAGS = {"type": "array", "items": TEXT, "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "pointer", "keyword", "advice"),
    [
        (record(**{"a/b": TAGS}), "/properties/a~1b", "uniqueItems", "list the allowed items"),
        ({"items": {"type": "text"}}, "/items", "type", "one of object"),
        ({"pattern": r"(a)\1"}, "", "pattern", "back-reference"),
        ({"patternProperties": {"(": {"type": "null"}}}, "", "patternProperties", "not a valid"),
        (record(a={"$ref": "#/$defs/gone"}), "/properties/a", "$ref", "does not exist"),
        ({"$ref": "https://example.invalid/s.json"}, "", "$ref", "never fetched"),
        ({"$ref": "#"}, "", "$ref", "back to itself"),
        ({"minProperties": 2}, "", "minProperties", "required"),
        (record(a={"required": True}), "/properties/a", "required", "list of property names"),
        (record(next={"$ref": "#"}), "", None, "no JSON value"),
        (record(a=record(b={"enum": []})), "/properties/a/properties/b", None, '("enum")'),
        ({**DRAFT7, "contains": TEXT, "minContains": 0}, "", "minContains", "later draft"),
        ({**INTEGER, "minimum": 2, "maximum": 1}, "", None, "no JSON value"),
        ({**TEXT, "pattern": "^abc$", "maxLength": 2}, "", None, "no JSON value"),
    ],
)
def test_a_refusal_says_where_and_what_to_do(schema, pointer, keyword, advice):
    (problem,) = refused("json", schema).problems
    assert (problem.pointer, problem.keyword) == (pointer, keyword)
    assert advice in problem.reason


def test_a_refusal_lists_every_problem():
    problems = refused("json", record(a=TAGS, b={"pattern": r"(a)\1"})).problems
    assert {problem.keyword for problem in problems} == {"uniqueItems", "pattern"}


def test_relax_drops_only_what_cannot_be_enforced():
    language = Language("json", {**TAGS, "maxItems": 2}, relax=True)
    assert [problem.keyword for problem in language.dropped] == ["uniqueItems"]
    assert '["a","a"]' in language
    assert '["a","b","c"]' not in language


def test_relax_does_not_excuse_a_mistake():
    assert refused("json", {"type": "text"}, relax=True).problems[0].category == "invalid"


def test_a_schema_that_explodes_is_refused_by_its_size():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    error = refused("json", {"allOf": choices}, limits=Options(max_expanded_size=2000))
    assert "max_expanded_size" in str(error)


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({"not": {"pattern": r"(a)\1"}}, '"b"'),
        ({"oneOf": [{"pattern": r"(a)\1"}, {"pattern": "b"}]}, '"b"'),
        ({"if": {"pattern": r"(a)\1"}, "then": {"minLength": 5}}, '"b"'),
        ({"patternProperties": {r"(a)\1": TEXT}, "additionalProperties": False}, '{"aa":"x"}'),
    ],
)
def test_relax_never_narrows(schema, valid):
    assert valid in Language("json", schema, relax=True)
