"""List the keywords that constrain an instance, and what the value of each must look like."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.json_types import Json

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
# In the intended reading, these imply a type where a schema names none.
DESCRIBING_KEYS = ("properties", "patternProperties")
DESCRIBING_ITEMS = ("items", "prefixItems")

Test: TypeAlias = Callable[[Json], bool]


class Syntax(NamedTuple):
    is_well_formed: Test
    description: str  # completes "must be ..." in a refusal


def list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _object_of(test: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def is_schema(value: Json) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Json) -> bool:
    # Avoid isinstance: to Python, true is an integer.
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Json) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_text(value: Json) -> bool:
    return isinstance(value, str)


def _is_type(value: Json) -> bool:
    return value in TYPES


_is_types = list_of(_is_type)
_is_names = list_of(_is_text)
_is_schemas = list_of(is_schema)

_TEXT = Syntax(_is_text, "a string")
_NUMBER = Syntax(_is_number, "a number")
_NUMBER_OR_DRAFT4_FLAG = Syntax(
    lambda value: _is_number(value) or isinstance(value, bool), "a number"
)
_COUNT = Syntax(_is_count, "an integer, 0 or more")
_SCHEMA = Syntax(is_schema, "a schema")
_SCHEMA_LIST = Syntax(_is_schemas, "a list of schemas")
_SCHEMAS_BY_NAME = Syntax(_object_of(is_schema), "an object of schemas")
_DRAFT3 = Syntax(lambda value: False, "rewritten for draft 4 or later")

# A keyword that is not in this table is an annotation, and the reader never sees it.
KEYWORDS: dict[str, Syntax] = {
    # Any type
    "type": Syntax(
        lambda value: _is_type(value) or _is_types(value),
        f"one of {', '.join(TYPES)}, or a list of them",
    ),
    "const": Syntax(lambda value: True, "a value"),
    "enum": Syntax(lambda value: isinstance(value, list), "a list"),
    # Numbers
    "minimum": _NUMBER,
    "maximum": _NUMBER,
    "exclusiveMinimum": _NUMBER_OR_DRAFT4_FLAG,
    "exclusiveMaximum": _NUMBER_OR_DRAFT4_FLAG,
    "multipleOf": Syntax(lambda value: _is_number(value) and value > 0, "a number above 0"),
    # Strings
    "minLength": _COUNT,
    "maxLength": _COUNT,
    "pattern": _TEXT,
    "format": _TEXT,
    # Arrays
    "items": Syntax(lambda value: is_schema(value) or _is_schemas(value), "a schema"),
    "prefixItems": _SCHEMA_LIST,
    "additionalItems": _SCHEMA,
    "unevaluatedItems": _SCHEMA,
    "minItems": _COUNT,
    "maxItems": _COUNT,
    "contains": _SCHEMA,
    "minContains": _COUNT,
    "maxContains": _COUNT,
    "uniqueItems": Syntax(lambda value: isinstance(value, bool), "true or false"),
    # Objects
    "properties": _SCHEMAS_BY_NAME,
    "patternProperties": _SCHEMAS_BY_NAME,
    "additionalProperties": _SCHEMA,
    "unevaluatedProperties": _SCHEMA,
    "propertyNames": _SCHEMA,
    "required": Syntax(_is_names, 'a list of property names, beside "properties"'),
    "minProperties": _COUNT,
    "maxProperties": _COUNT,
    "dependentSchemas": _SCHEMAS_BY_NAME,
    "dependentRequired": Syntax(_object_of(_is_names), "an object of lists of property names"),
    "dependencies": Syntax(
        _object_of(lambda value: is_schema(value) or _is_names(value)),
        "an object of schemas or lists of property names",
    ),
    # Other schemas for the same value
    "allOf": _SCHEMA_LIST,
    "anyOf": _SCHEMA_LIST,
    "oneOf": _SCHEMA_LIST,
    "not": _SCHEMA,
    "if": _SCHEMA,
    "then": _SCHEMA,
    "else": _SCHEMA,
    "$ref": _TEXT,
    "$dynamicRef": _TEXT,
    "$recursiveRef": _TEXT,
    # Always refused, since to ignore them would let invalid values through
    "divisibleBy": _DRAFT3,
    "disallow": _DRAFT3,
    "extends": _DRAFT3,
}
