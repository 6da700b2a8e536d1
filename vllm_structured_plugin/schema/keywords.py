"""What a keyword's value must look like."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_Form = tuple[Callable[[Any], bool], str]


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _each(keywords: str, test: Callable[[Any], bool], wanted: str) -> dict[str, _Form]:
    return dict.fromkeys(keywords.split(), (test, wanted))


_is_names, _is_schemas = _list_of(_is_text), _list_of(_is_schema)

# Every keyword that constrains an instance. Any other is an annotation.
FORMS: dict[str, _Form] = {
    **_each(
        "type",
        lambda value: value in TYPES or _list_of(TYPES.__contains__)(value),
        f"one of {', '.join(TYPES)}, or a list of them",
    ),
    **_each("const", lambda value: True, "a value"),
    **_each("enum", lambda value: isinstance(value, list), "a list"),
    **_each("$ref $dynamicRef $recursiveRef pattern format", _is_text, "a string"),
    **_each("minimum maximum", _is_number, "a number"),
    **_each(
        "exclusiveMinimum exclusiveMaximum",
        lambda value: _is_number(value) or isinstance(value, bool),
        "a number",
    ),
    **_each("multipleOf", lambda value: _is_number(value) and value > 0, "a number above 0"),
    **_each(
        "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
        lambda value: _is_number(value) and value >= 0 and value == int(value),
        "an integer, 0 or more",
    ),
    **_each("uniqueItems", lambda value: isinstance(value, bool), "true or false"),
    **_each("required", _is_names, 'a list of property names, beside "properties"'),
    **_each(
        "not if then else contains propertyNames additionalProperties additionalItems "
        "unevaluatedProperties unevaluatedItems",
        _is_schema,
        "a schema",
    ),
    **_each("items", lambda value: _is_schema(value) or _is_schemas(value), "a schema"),
    **_each("allOf anyOf oneOf prefixItems", _is_schemas, "a list of schemas"),
    **_each(
        "properties patternProperties dependentSchemas", _map_of(_is_schema), "an object of schemas"
    ),
    **_each("dependentRequired", _map_of(_is_names), "an object of lists of property names"),
    **_each(
        "dependencies",
        _map_of(lambda value: _is_schema(value) or _is_names(value)),
        "an object of schemas or lists of property names",
    ),
    **_each("divisibleBy disallow extends", lambda value: False, "rewritten for draft 4 or later"),
}
