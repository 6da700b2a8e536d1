"""Spell out the JSON types of a tool's arguments in the intended reading, for a tool parser.

A parser turns an argument's text into a value by the `type` that it finds, so a type that stands
behind a `$ref` or an `anyOf` is written out where the parser looks.

This cannot use the compiler's `reader`. It runs on the event loop, so it takes little more than
linear time, compiles nothing, and takes any JSON without raising. The two share the tables in
`keywords` and `repairs`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.schema.keywords import DESCRIBING_ITEMS, DESCRIBING_KEYS, TYPES
from vllm_structured_plugin.compiler.schema.read import repairs

# With "number" there is always "integer", so that the two intersect.
_Types: TypeAlias = frozenset[str]

_EVERY_TYPE: _Types = frozenset(TYPES)
_MAX_DEPTH = 32  # what lies deeper counts as having any type
# What a reference leads to is copied to where it stands, which a recursive schema does without end.
_MAX_COPIES = 1000
_MAX_COPY_DEPTH = 6
_MAX_INDEX_LENGTH = 8  # digits in a pointer; int() raises on a very long numeral
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_UNIONS = ("anyOf", "oneOf")
# Parsers differ in how they combine these with `type`, so they go when `type` says it all.
_FOLDED_INTO_TYPE = ("$ref", "allOf", *_UNIONS, "enum", "const")
_TYPES_OF_VALUE = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    float: ("number", "integer"),
    int: ("integer",),
    bool: ("boolean",),
}


class _Part(NamedTuple):
    """A part is one of the schemas that describe the same value."""

    schema: JsonObject
    always_applies: bool  # False in a branch of a union


def spelled_out(parameters: JsonObject) -> JsonObject:
    """Return a copy that has every argument in `properties`, with a plain `type` if it is known."""
    reader = _TypeReader(parameters)
    parts = list(reader.parts(parameters, seen=set()))
    return {**parameters, "properties": reader.properties(parts, depth=0)}


def of_unnamed(parameters: JsonObject) -> _Types:
    """Return the types that are declared for the arguments that no `properties` names."""
    reader = _TypeReader(parameters)
    types = reader.union(_unnamed(list(reader.parts(parameters, seen=set()))))
    return frozenset() if types == _EVERY_TYPE else types


def admits(parameters: JsonObject, key: str, value: Json) -> bool:
    """Return whether an argument may have the value, by its type and the keywords for numbers."""
    reader = _TypeReader(parameters, values=[value])
    parts = list(reader.parts(parameters, seen=set()))
    schemas = [
        (_properties(part.schema)[key], part.always_applies)
        for part in parts
        if key in _properties(part.schema)
    ]
    unnamed = [(schema, False) for schema in _unnamed(parts)]
    return _types_of(value)[0] in reader.merged_types(schemas or unnamed)


class _TypeReader:
    def __init__(self, root: JsonObject, values: Sequence[Json] = ()) -> None:
        """A schema that rules out one of the `values` counts as lacking its type."""
        self._root = root
        self._values = values
        self._known_types: dict[int, _Types] = {}  # by the id() of a schema
        self._copies_left = _MAX_COPIES

    def parts(
        self, schema: Json, seen: set[int], depth: int = 0, always_applies: bool = True
    ) -> Iterator[_Part]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or id(schema) in seen:
            return
        seen.add(id(schema))
        yield _Part(schema, always_applies)
        for conjunct in self._conjuncts(schema):
            yield from self.parts(conjunct, seen, depth + 1, always_applies)
        for keyword in _UNIONS:
            for branch in _listed(schema, keyword):
                yield from self.parts(branch, seen, depth + 1, always_applies=False)

    def properties(self, parts: list[_Part], depth: int) -> JsonObject:
        """Return the properties of all the parts, with their types."""
        children: dict[str, list[tuple[Json, bool]]] = {}
        for part in sorted(parts, key=lambda part: not part.always_applies):
            for name, schema in _properties(part.schema).items():
                children.setdefault(name, []).append((schema, part.always_applies))
        return {name: self._merged(schemas, depth) for name, schemas in children.items()}

    def _merged(self, schemas: list[tuple[Json, bool]], depth: int) -> JsonObject:
        """Merge the schemas for one child. Each comes with whether it always applies."""
        types = self.merged_types(schemas)
        return self._with_types(schemas[0][0] if len(schemas) == 1 else {}, types, depth)

    def merged_types(self, schemas: list[tuple[Json, bool]]) -> _Types:
        always = [schema for schema, always_applies in schemas if always_applies]
        types = _EVERY_TYPE.intersection(*map(self.types, always))
        if types == _EVERY_TYPE:
            return self.union([schema for schema, always_applies in schemas if not always_applies])
        return types

    def _with_types(self, schema: Json, types: _Types, depth: int) -> JsonObject:
        """Return a copy that names its types and its children's, which some parsers convert."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            schema = {}
        written = dict(schema)
        if types and types != _EVERY_TYPE:  # otherwise the parser may know more, such as "int32"
            written = {key: value for key, value in schema.items() if key not in _FOLDED_INTO_TYPE}
            names = [name for name in TYPES if name in types]
            if "number" in names:
                names.remove("integer")
            written["type"] = names[0] if len(names) == 1 else names

        parts = [_Part(schema, always_applies=True)]
        if self._copies_left > 0 and depth < _MAX_COPY_DEPTH:
            parts = list(self.parts(schema, seen=set()))
            self._copies_left -= sum(1 + len(_properties(part.schema)) for part in parts[1:])
        if any("properties" in part.schema for part in parts):
            written["properties"] = self.properties(parts, depth + 1)
        items: list[tuple[Json, bool]] = [
            (part.schema["items"], part.always_applies)
            for part in parts
            if isinstance(part.schema.get("items"), dict)
        ]
        if items:
            written["items"] = self._merged(items, depth + 1)
        return written

    def types(self, schema: Json, depth: int = 0) -> _Types:
        if schema is False:
            return frozenset()
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _EVERY_TYPE
        if id(schema) not in self._known_types:
            self._known_types[id(schema)] = _EVERY_TYPE  # for a cycle to find
            self._known_types[id(schema)] = self._find_types(schema, depth + 1)
        return self._known_types[id(schema)]

    def union(self, branches: list[Json], depth: int = 0) -> _Types:
        """Return the types of any of the branches, or every type if there are no branches."""
        if not branches:
            return _EVERY_TYPE
        return frozenset().union(*(self.types(branch, depth) for branch in branches))

    def _find_types(self, schema: JsonObject, depth: int) -> _Types:
        types = _declared(schema)
        for conjunct in self._conjuncts(schema):
            types &= self.types(conjunct, depth)
        for keyword in _UNIONS:
            types &= self.union(_listed(schema, keyword), depth)
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        if values:
            types &= frozenset().union(*map(_types_of, values))
        for value in self._values:
            if (values and value not in values) or _is_out_of_range(value, schema):
                types -= {*_types_of(value)}
        if types == _EVERY_TYPE and schema.get("type") is None:
            types = _implied(schema)
        if schema.get("nullable") is True:
            types |= {"null"}
        return types

    def _conjuncts(self, schema: JsonObject) -> list[Json]:
        """Return the schemas that must hold as well."""
        return [self._target(schema.get("$ref")), *_listed(schema, "allOf")]

    def _target(self, reference: Json) -> Json:
        """Follow a pointer into this schema. For any other reference, return None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Json = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, dict):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(found, list) and step.isdecimal() and len(step) <= _MAX_INDEX_LENGTH:
                found = found[int(step)] if int(step) < len(found) else None
            else:
                return None
        return found


def _types_of(value: Json) -> tuple[str, ...]:
    return _TYPES_OF_VALUE.get(type(value), ("null",))


def _is_number(value: Json) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_out_of_range(value: Json, schema: JsonObject) -> bool:
    if not _is_number(value):
        return False
    step = schema.get("multipleOf")
    if step and _is_number(step) and Fraction(str(value)) % Fraction(str(step)):
        return True
    return any(
        _is_number(schema.get(keyword)) and not holds(value, schema[keyword])
        for keyword, holds in _BOUNDS.items()
    )


def _unnamed(parts: list[_Part]) -> list[Json]:
    """Return the schemas for the keys that `properties` does not name."""
    schemas: list[Json] = []
    for schema, _ in parts:
        patterns = schema.get("patternProperties")
        schemas += patterns.values() if isinstance(patterns, dict) else ()
        schemas += (schema.get("additionalProperties"), schema.get("unevaluatedProperties"))
    return [schema for schema in schemas if isinstance(schema, dict)]


def _declared(schema: JsonObject) -> _Types:
    if schema.get("type") is None:
        return _EVERY_TYPE
    declared = repairs.repaired_type(schema["type"])
    names = declared if isinstance(declared, list) else [declared]
    if not all(name in TYPES for name in names):
        return _EVERY_TYPE
    return frozenset([*names, "integer"] if "number" in names else names)


def _implied(schema: JsonObject) -> _Types:
    types = set()
    if any(schema.get(keyword) is not None for keyword in DESCRIBING_KEYS):
        types.add("object")
    if any(schema.get(keyword) is not None for keyword in DESCRIBING_ITEMS):
        types.add("array")
    return frozenset(types) or _EVERY_TYPE


def _listed(schema: JsonObject, keyword: str) -> list[Json]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _properties(schema: JsonObject) -> JsonObject:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}
