"""Keywords and spellings: a case for each row of docs/json-schema.md."""

import datetime
import ipaddress
import json
import re
import uuid

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from harness.text import Language, record, refused
from tests.support.constraints import DOUBLED
from tests.support.seeds import seeded
from vllm_structured_plugin.common.options import Options

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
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
        ["-1.51", "12", "12.0", "11.99999999999999999999", "1.2e1", "-0"],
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
    "unnamed keys count, each once": (
        {**ABC, "required": ["a"], "minProperties": 3},
        ['{"a":1,"y":1,"z":1}', '{"a":1,"b":1,"z":1}'],
        ['{"a":1,"z":1}', '{"a":1,"z":1,"z":2}'],
    ),
    "a oneOf of a set and a list": (
        {"oneOf": [{"items": TEXT, "uniqueItems": True}, {"items": INTEGER}], "type": "array"},
        ['["a","b"]', "[1,1]"],
        ["[]", '["a","a"]'],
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
    "a keyword of a later draft counts": (
        {**DRAFT4, "const": 1},
        ["1"],
        ["2"],
    ),
    "an unknown keyword is an annotation": ({**INTEGER, "x-maximum": 1}, ["2"], ['"2"']),
    "multiples are decimal": ({"multipleOf": 0.01}, ["0.07"], ["0.071"]),
    "a step of four digits": ({**INTEGER, "multipleOf": 1009}, ["2018"], ["2019"]),
    "a number with no bounds may have an exponent": ({"type": "number"}, ["1e3", "-0"], ["1e"]),
    "a look-behind and a Unicode property": (
        {**TEXT, "pattern": r"^\p{L}+(?<!x)$"},
        ['"éa"'],
        ['"éx"', '"é1"'],
    ),
    "as many unique items as the register has bits": (
        {"items": {**INTEGER, "minimum": 1, "maximum": 62}, "uniqueItems": True},
        ["[62,1]"],
        ["[62,1,62]"],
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


NUMBER = {"type": "number"}
MANY_OPTIONAL = {"properties": {f"k{n}": INTEGER for n in range(63)}}

# name: schema, a text to allow, a text that is valid too but cannot be written
DEPARTURES = {
    "an integer has no point": (INTEGER, "1", "1.0"),
    "an integer has no exponent": (INTEGER, "100", "1e2"),
    "a constant has one spelling": ({"const": 1.5}, "1.5", "1.50"),
    "a constant has no needless escape": ({"const": "é"}, '"é"', r'"\u00e9"'),
    "a constant's keys come as listed": (
        {"const": {"a": 1, "b": 2}},
        '{"a":1,"b":2}',
        '{"b":2,"a":1}',
    ),
    "a bounded number has one digit before an exponent": ({**NUMBER, "minimum": 1}, "1e2", "10e1"),
    "a vast step has its first multiples": ({"multipleOf": 2**40}, str(2**50), str(2**60)),
    "a bounded number has no negative zero": ({**NUMBER, "maximum": 1}, "0", "-0"),
    "an exclusive bound stops at the next double": (
        {**NUMBER, "exclusiveMaximum": 3},
        "2.9999999999999996",
        "2.9999999999999997",
    ),
    "an exclusive bound stops short of zero": (
        {**NUMBER, "exclusiveMinimum": 0},
        f"0.{'0' * 29}1",
        f"0.{'0' * 30}1",
    ),
    "a multiple has no exponent": ({"multipleOf": 0.5}, "10", "1e1"),
    "a multiple has 16 characters": ({"multipleOf": 0.5}, f"1.5{'0' * 13}", f"1.5{'0' * 14}"),
    "a string has no lone surrogate": (TEXT, r'"\ud83d\ude00"', r'"\ud83d"'),
    "digits are ASCII": ({"pattern": r"^\d$"}, '"3"', '"٣"'),
    "word characters are ASCII": ({"pattern": r"^\w$"}, '"e"', '"é"'),
    "a dot is no carriage return": ({"pattern": "^.$"}, r'"\t"', r'"\r"'),
    "a part of ASCII has no escapes": ({"pattern": "^[a-z]$"}, '"a"', r'"\u0061"'),
    "a part of the rest has no escapes": ({"pattern": "^[à-ÿ]$"}, '"é"', r'"\u00e9"'),
    "unnamed keys follow the required ones": (
        {**ABC, "required": ["a"]},
        '{"a":1,"z":1}',
        '{"z":1,"a":1}',
    ),
    "counted keys keep their order": (
        {**ABC, "required": ["a"], "minProperties": 2, "maxProperties": 3},
        '{"a":1,"b":1,"c":1}',
        '{"a":1,"c":1,"b":1}',
    ),
    "many optional keys keep their order": (MANY_OPTIONAL, '{"k0":1,"k1":1}', '{"k1":1,"k0":1}'),
    "white space is bounded": (ABC, f"{{{' ' * 128}}}", f"{{{' ' * 129}}}"),
    "no white space stands around the value": (INTEGER, "1", "1\n"),
}


@pytest.mark.parametrize(("schema", "written", "unwritten"), DEPARTURES.values(), ids=DEPARTURES)
def test_a_valid_text_that_cannot_be_written(schema, written, unwritten):
    judge, language = Draft202012Validator(schema), Language("json", schema)
    assert judge.is_valid(json.loads(written))
    assert judge.is_valid(json.loads(unwritten))
    assert written in language
    assert unwritten not in language


@pytest.mark.parametrize(
    ("name", "written", "unwritten"),
    [
        ("time", "23:59:59Z", "23:59:60Z"),
        ("date", "0001-01-01", "0000-01-01"),
        ("duration", "P1Y0M2D", "P1Y2D"),
        ("duration", "PT1S", "PT0.5S"),
        ("regex", "(((a)))", "((((a))))"),
        ("regex", "(?:a)", "(?<name>a)"),
        ("idn-hostname", "é.fr", "É.fr"),
        ("idn-hostname", "пример.рф", "مثال.com"),
        ("idn-hostname", "é" * 15, "é" * 16),
        ("idn-hostname", "é." * 23 + "éé", "é." * 24 + "é"),
        ("idn-email", "a@例え.jp", "a@مثال.com"),
    ],
)
def test_a_format_leaves_out_unusual_strings(name, written, unwritten):
    language = Language("json", {**TEXT, "format": name})
    assert json.dumps(written, ensure_ascii=False) in language
    assert json.dumps(unwritten, ensure_ascii=False) not in language


def list_of_dynamic_items(anchor="$dynamicAnchor"):
    """A list that takes any item, unless a schema that refers to it has the anchor too."""
    return {
        "$id": "list",
        "type": "array",
        "items": {"$dynamicRef": "#item"},
        "$defs": {"item": {anchor: "item"}},
    }


def list_of(name, item):
    return {"$id": name, "$ref": "list", "$defs": {"item": {"$dynamicAnchor": "item", **item}}}


def strict_tree(draft, anchor, reference):
    """Extends a tree that allows any key. The extension holds for the kids only if it is found."""
    tree = {"$id": "tree", **anchor, "type": "object", "properties": {"kids": {"items": reference}}}
    return {
        **draft,
        **ROOT,
        **anchor,
        "$ref": "tree",
        "unevaluatedProperties": False,
        "$defs": {"tree": tree},
    }


ROOT = {"$id": "https://example.invalid/root"}
LISTS = [[], ["a"], [1], ["a", 1]]
TREES = [{"kids": [{"kids": []}]}, {"x": 1}, {"kids": [{"x": 1}]}, {"kids": [{"kids": [{"x": 1}]}]}]

# name: schema, instances for `jsonschema` to judge
REFERENCES = {
    "with one anchor, $dynamicRef is $ref": (
        {"items": {"$dynamicRef": "#item"}, "$defs": {"a": {"$dynamicAnchor": "item", **TEXT}}},
        LISTS,
    ),
    "$dynamicRef takes a pointer": (
        {"items": {"$dynamicRef": "#/$defs/a"}, "$defs": {"a": TEXT}},
        LISTS,
    ),
    "$ref finds a $dynamicAnchor": (
        {"items": {"$ref": "#item"}, "$defs": {"a": {"$dynamicAnchor": "item", **TEXT}}},
        LISTS,
    ),
    "the outermost $dynamicAnchor wins": (
        {
            **ROOT,
            "$ref": "integers",
            "$defs": {
                "item": {"$dynamicAnchor": "item", **TEXT},
                "integers": list_of("integers", INTEGER),
                "list": list_of_dynamic_items(),
            },
        },
        LISTS,
    ),
    "a plain $anchor is not overridden": (
        {
            **ROOT,
            "$ref": "texts",
            "maxItems": 1,
            "$defs": {"texts": list_of("texts", TEXT), "list": list_of_dynamic_items("$anchor")},
        },
        LISTS,
    ),
    "one $dynamicRef leads to two locations": (
        {
            **ROOT,
            "properties": {"a": {"$ref": "texts"}, "b": {"$ref": "integers"}},
            "$defs": {
                "texts": list_of("texts", TEXT),
                "integers": list_of("integers", INTEGER),
                "list": list_of_dynamic_items(),
            },
        },
        [{"a": a, "b": b} for a in LISTS for b in LISTS],
    ),
    "$dynamicRef extends a recursive schema": (
        strict_tree({}, {"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        TREES,
    ),
    "$recursiveRef extends a recursive schema": (
        strict_tree(DRAFT2019, {"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
        TREES,
    ),
    "without its anchor, $recursiveRef is $ref": (
        strict_tree(DRAFT2019, {}, {"$recursiveRef": "#"}),
        TREES,
    ),
    "a draft's metaschema is known": (
        {"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"},
        [0, -1, "0"],
    ),
}


@pytest.mark.parametrize(("schema", "instances"), REFERENCES.values(), ids=REFERENCES)
def test_a_reference_leads_where_jsonschema_says(schema, instances):
    judge = validator_for(schema, default=Draft202012Validator)(schema)
    valid = [instance for instance in instances if judge.is_valid(instance)]
    assert 0 < len(valid) < len(instances)
    language = Language("json", schema)
    assert [instance for instance in instances if json.dumps(instance) in language] == valid


FORMATS = {
    "date": (["2024-02-29"], ["2023-02-29", "2024-04-31"]),
    "time": (["23:59:59.5+01:00"], ["24:00:00Z", "10:00:00"]),
    "date-time": (["1999-12-31T23:59:59Z"], ["1999-12-31 23:59:59Z"]),
    "duration": (["P1Y2M3DT4H", "P2W"], ["P", "PT", "P1H"]),
    "email": (["a.b+c@x.org"], ["a..b@x.org", "a@", "é@x.org"]),
    "idn-email": (["é@例え.jp"], ["é"]),
    "hostname": (["a-1.b"], ["-a", "a" * 64, "xn--X.org", "a.XN--b"]),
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
    language, rng = Language("json", {**TEXT, "format": name}), seeded()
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
FLAGS = {**TAGS, "items": {"type": "boolean"}}
DICTIONARIES = [{"additionalProperties": {"multipleOf": step}} for step in (2, 3, 5)]


@pytest.mark.parametrize(
    ("schema", "pointer", "keyword", "advice"),
    [
        (record(**{"a/b": DOUBLED}), "/properties/a~1b", "pattern", "Rewrite it"),
        ({"items": {"type": "text"}}, "/items", "type", "one of object"),
        ({"pattern": r"(a)\1"}, "", "pattern", "back-reference"),
        ({"patternProperties": {"(": {"type": "null"}}}, "", "patternProperties", "not a valid"),
        (record(a={"$ref": "#/$defs/gone"}), "/properties/a", "$ref", "does not exist"),
        ({"$ref": "https://example.invalid/s.json"}, "", "$ref", "never fetched"),
        ({"$ref": "#"}, "", "$ref", "back to itself"),
        ({"items": {"$dynamicRef": "#gone"}}, "/items", "$dynamicRef", "does not exist"),
        ({"$dynamicRef": "https://example.invalid/s#a"}, "", "$dynamicRef", "never fetched"),
        ({"$dynamicAnchor": "a", "$dynamicRef": "#a"}, "", "$dynamicRef", "back to itself"),
        ({**DRAFT2019, "$recursiveRef": "#"}, "", "$recursiveRef", "back to itself"),
        ({"pattern": "(?<=a(?=b))"}, "", "pattern", "look-behind"),
        ({"pattern": r"[\x4e00-\x9fff]"}, "", "pattern", r"Write \u4e00"),
        ({"pattern": "(?>a)"}, "", "pattern", "atomic group"),
        ({"pattern": "a*+"}, "", "pattern", "possessive"),
        ({"pattern": "(a)?(?(1)b)"}, "", "pattern", "conditional group"),
        ({**DRAFT2019, "prefixItems": [TEXT], "items": INTEGER}, "", "prefixItems", "later draft"),
        ({"type": "object", "not": {"dependencies": {"a": ["b"]}}}, "", None, "name a draft"),
        ({"not": FLAGS}, "/not", "uniqueItems", "cannot be negated"),
        ({"oneOf": DICTIONARIES}, "", "oneOf", "properties that they do not name"),
        ({"extends": TEXT}, "", "extends", "draft 4"),
        ({"disallow": "string"}, "", "disallow", "draft 4"),
        ({"divisibleBy": 2}, "", "divisibleBy", "draft 4"),
        ({**DRAFT7, "prefixItems": [TEXT], "items": INTEGER}, "", "prefixItems", "later draft"),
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
    problems = refused("json", record(a={"not": TAGS}, b=DOUBLED)).problems
    assert {problem.keyword for problem in problems} == {"uniqueItems", "pattern"}


def test_relax_drops_only_what_cannot_be_enforced():
    language = Language("json", {**DOUBLED, "maxLength": 2}, relax=True)
    assert [problem.keyword for problem in language.dropped] == ["pattern"]
    assert '"ab"' in language
    assert '"aab"' not in language


def test_a_dropped_one_of_becomes_any_of():
    language = Language("json", {"oneOf": DICTIONARIES}, relax=True)
    assert [problem.keyword for problem in language.dropped] == ["oneOf"]
    assert "{}" in language  # it fits every branch
    assert '{"a":1}' not in language


def test_relax_does_not_excuse_a_mistake():
    assert refused("json", {"type": "text"}, relax=True).problems[0].category == "invalid"


def test_a_schema_that_explodes_is_refused_by_its_size():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    error = refused("json", {"allOf": choices}, limits=Options(max_expanded_size=2000))
    assert "max_expanded_size" in str(error)


@pytest.mark.parametrize(
    ("small", "large", "keyword"),
    [
        ({"multipleOf": 100_003}, {"not": {"multipleOf": 100_003}}, "multipleOf"),
        ({"pattern": "a[ab]{20}$"}, {"not": {"pattern": "a[ab]{20}$"}}, "pattern"),
    ],
)
def test_an_automaton_that_explodes_is_refused_by_its_keyword(small, large, keyword):
    limits = Options(max_expanded_size=50_000)
    assert not Language("json", small, limits=limits).dropped
    (problem,) = refused("json", large, limits=limits).problems
    assert (problem.category, problem.keyword) == ("limit", keyword)


def test_too_many_alternatives_are_refused():
    choices = [{"anyOf": [{"required": [f"{k}{n}"]} for k in "abcdefghij"]} for n in range(4)]
    problem = refused("json", {"allOf": choices}).problems[0]
    assert problem.keyword == "allOf"
    assert "more than 2,048 alternatives" in problem.reason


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
