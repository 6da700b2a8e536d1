"""Read the keywords that describe one type of value, such as `maxLength`, into shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import require
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import numbers
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.keywords import TYPES
from vllm_structured_plugin.compiler.schema.lexical.formats import FORMATS
from vllm_structured_plugin.compiler.schema.logic import any_of, negate, one_of_shapes
from vllm_structured_plugin.compiler.schema.read.subschema import Subschema
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Shape, Term

_UNITS_PER_COUNT = 5  # at least
_INTEGER = terms.Number(step=numbers.exact(1), is_integer=True)
SCALARS = {  # by the name of their type
    "string": one_of_shapes(terms.String()),
    "number": one_of_shapes(terms.Number()),
    "integer": one_of_shapes(_INTEGER),
    "boolean": one_of_shapes(terms.Boolean()),
    "null": one_of_shapes(terms.Null()),
}


def shapes(schema: Subschema) -> Iterator[Shape]:
    """Yield one shape for each type that the schema allows."""
    declared = schema.keywords.get("type", TYPES)
    types = [declared] if isinstance(declared, str) else declared
    if "object" in types:
        yield _object(schema)
    if "array" in types:
        yield _array(schema)
    if "string" in types:
        yield _string(schema)
    if "number" in types:
        yield _number(schema, terms.Number())
    elif "integer" in types:
        yield _number(schema, _INTEGER)
    if "boolean" in types:
        yield terms.Boolean()
    if "null" in types:
        yield terms.Null()


def constants(values: list[Json]) -> Term:
    """Return a term for exactly these values of `enum` or `const`. Strings share one shape."""
    texts = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    others = [_constant(value) for value in values if not isinstance(value, str)]
    if texts:
        return one_of_shapes(terms.String(values=texts), *others)
    return one_of_shapes(*others)


def _check_counts(schema: Subschema, *keywords: str) -> None:
    """These are counted by a copy of the code for each count, so a huge one cannot be compiled."""
    for keyword in keywords:
        if count := schema.count(keyword):
            with blamed(schema.origin(keyword)):
                require(_UNITS_PER_COUNT * count)


def _object(schema: Subschema) -> terms.Object:
    _check_counts(schema, "minProperties")
    properties = schema.keywords.get("properties", {})
    additional = ANYTHING
    if "additionalProperties" in schema.keywords:
        additional = schema.read(schema.keywords["additionalProperties"])
    rules: tuple[terms.Rule, ...] = ()
    if additional is not ANYTHING:
        unmatched_keys = negate(any_of(schema.key_patterns()))
        rules = (terms.Rule(unmatched_keys, additional),)
    return terms.Object(
        fields=tuple(terms.Field(name, schema.read(value)) for name, value in properties.items()),
        rules=rules,
        required=tuple(dict.fromkeys(schema.keywords.get("required", ()))),
        order=tuple(properties),
        min_properties=schema.count("minProperties") or 0,
        max_properties=schema.count("maxProperties"),
        origin=schema.origin("minProperties"),
    )


def _array(schema: Subschema) -> terms.Array:
    _check_counts(schema, "minItems")
    items = schema.item_schemas()
    contains: tuple[terms.Contains, ...] = ()
    if "contains" in schema.keywords:
        _check_counts(schema, "minContains", "maxContains")
        item = schema.read(schema.keywords["contains"])
        min_count = int(schema.keywords.get("minContains", 1))
        contains = (terms.Contains(item, min_count, max_count=schema.count("maxContains")),)
    return terms.Array(
        prefix=tuple(map(schema.read, items.prefix)),
        rest=ANYTHING if items.rest is None else schema.read(items.rest),
        min_length=schema.count("minItems") or 0,
        max_length=schema.count("maxItems"),
        contains=contains,
        unique=schema.origin("uniqueItems") if schema.keywords.get("uniqueItems") else None,
    )


def _string(schema: Subschema) -> terms.String:
    text_test = partial(terms.TextTest, over_approximates=schema.over_approximates)
    tests = []
    if "pattern" in schema.keywords:
        tests.append(text_test("pattern", schema.keywords["pattern"]))
    if schema.keywords.get("format") in FORMATS:  # any other format is an annotation
        tests.append(text_test("format", schema.keywords["format"]))
    return terms.String(
        min_length=schema.count("minLength") or 0,
        max_length=schema.count("maxLength"),
        tests=tuple(tests),
        origin=schema.origin(*(test.kind for test in tests), "minLength"),
    )


def _number(schema: Subschema, shape: terms.Number) -> terms.Number:
    """Narrow the shape by each of the schema's keywords for numbers."""
    for keyword, value in schema.keywords.items():
        if isinstance(value, bool):
            continue  # draft 4's flag, which is read with the bound that it stands beside
        if keyword == "multipleOf":
            limit = terms.Number(step=numbers.exact(value), origin=schema.origin(keyword))
        elif keyword in ("minimum", "exclusiveMinimum"):
            limit = terms.Number(low=_bound(schema, keyword, exclusive_keyword="exclusiveMinimum"))
        elif keyword in ("maximum", "exclusiveMaximum"):
            limit = terms.Number(high=_bound(schema, keyword, exclusive_keyword="exclusiveMaximum"))
        else:
            continue
        shape = numbers.intersect(shape, limit)
    return shape


def _bound(schema: Subschema, keyword: str, *, exclusive_keyword: str) -> terms.Bound:
    has_draft4_flag = schema.keywords.get(exclusive_keyword) is True
    exclusive = keyword == exclusive_keyword or has_draft4_flag
    return terms.Bound(numbers.exact(schema.keywords[keyword]), exclusive)


def _constant(value: Json) -> Shape:
    """Return the shape of one value that is not a string."""
    if value is None:
        return terms.Null()
    if isinstance(value, bool):
        return terms.Boolean((value,))
    if isinstance(value, list):
        prefix = tuple(constants([item]) for item in value)
        return terms.Array(prefix, rest=NOTHING, min_length=len(value))
    if isinstance(value, dict):
        return terms.Object(
            fields=tuple(terms.Field(name, constants([item])) for name, item in value.items()),
            rules=(terms.Rule(keys=ANYTHING, value=NOTHING),),
            required=tuple(value),
            order=tuple(value),
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise refusal("invalid", f"holds {value}, which JSON cannot spell.")
    point = terms.Bound(numbers.exact(value))
    return terms.Number(low=point, high=point, is_integer=isinstance(value, int))
