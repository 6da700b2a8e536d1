"""The JSON types of a tool's arguments in the intended reading, spelled out for a parser.

A parser turns an argument's text into a value by the `type` that it finds. This runs on the event
loop, so it looks at each subschema once, compiles nothing, and takes any JSON without raising.
"""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import unquote

from vllm_structured_plugin.marks import Schema
from vllm_structured_plugin.schema import slips
from vllm_structured_plugin.schema.keywords import TYPES

_Types = frozenset[str]

_ANY: _Types = frozenset(TYPES)
_MAX_DEPTH = 32
_UNIONS = ("anyOf", "oneOf")
# Parsers differ in how they combine these with `type`, which now says it all.
_FOLDED = ("$ref", "allOf", *_UNIONS, "enum", "const")
_OF_VALUE = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    float: ("number", "integer"),
    int: ("integer",),
    bool: ("boolean",),
}


def spelled_out(parameters: Schema) -> Schema:
    """A copy that lists every argument in `properties`, with a plain `type` where one is known."""
    reader = _Reader(parameters)
    certain: dict[str, list[object]] = {}
    possible: dict[str, list[object]] = {}
    for part, is_certain in reader.parts(parameters, 0, is_certain=True):
        for name, schema in _properties(part).items():
            (certain if is_certain else possible).setdefault(name, []).append(schema)
    properties = {}
    for name in {**certain, **possible}:
        always, sometimes = certain.get(name, []), possible.get(name, [])
        types = _ANY.intersection(*(reader.types(schema, 0) for schema in always))
        if types == _ANY:
            types = reader.union(sometimes, 0)
        found = [*always, *sometimes]
        properties[name] = reader.typed(found[0] if len(found) == 1 else {}, types, 0)
    return {**parameters, "properties": properties}


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._types: dict[int, _Types] = {}
        self._visited: set[int] = set()

    def parts(self, schema: object, depth: int, is_certain: bool) -> Iterator[tuple[Schema, bool]]:
        """The schemas that describe the same value, and whether each always does."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or id(schema) in self._visited:
            return
        self._visited.add(id(schema))
        yield schema, is_certain
        for part in self._conjuncts(schema):
            yield from self.parts(part, depth + 1, is_certain)
        for keyword in _UNIONS:
            for branch in _listed(schema, keyword):
                yield from self.parts(branch, depth + 1, is_certain=False)

    def typed(self, schema: object, types: _Types, depth: int) -> Schema:
        """Some parsers go on to convert what is inside an object or an array."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            schema = {}
        written = dict(schema)
        if types and types != _ANY:  # otherwise the parser may know more, such as `"int32"`
            written = {key: value for key, value in schema.items() if key not in _FOLDED}
            names = [name for name in TYPES if name in types]
            if "number" in names:
                names.remove("integer")
            written["type"] = names[0] if len(names) == 1 else names
        if "properties" in schema:
            written["properties"] = {
                name: self.typed(inner, self.types(inner, 0), depth + 1)
                for name, inner in _properties(schema).items()
            }
        if isinstance(items := schema.get("items"), dict):
            written["items"] = self.typed(items, self.types(items, 0), depth + 1)
        return written

    def types(self, schema: object, depth: int) -> _Types:
        """With "number" there is always "integer", so that the two intersect."""
        if schema is False:
            return frozenset()
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = _ANY  # for a cycle to find
            self._types[id(schema)] = self._read(schema, depth + 1)
        return self._types[id(schema)]

    def union(self, branches: list[object], depth: int) -> _Types:
        found = [self.types(branch, depth) for branch in branches]
        return frozenset().union(*found) if found else _ANY

    def _read(self, schema: Schema, depth: int) -> _Types:
        types = _declared(schema).intersection(
            *(self.types(part, depth) for part in self._conjuncts(schema)),
            *(self.union(_listed(schema, keyword), depth) for keyword in _UNIONS),
        )
        if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
            types &= {name for value in values for name in _OF_VALUE.get(type(value), ("null",))}
        if types == _ANY and schema.get("type") is None:
            types = _implied(schema)
        return types | {"null"} if schema.get("nullable") is True else types

    def _conjuncts(self, schema: Schema) -> list[object]:
        return [self._target(schema.get("$ref")), *_listed(schema, "allOf")]

    def _target(self, reference: object) -> object:
        """None, which says nothing of a type, unless it is a pointer into this schema."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, dict):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(found, list) and step.isdecimal() and len(step) < 9:
                found = found[int(step)] if int(step) < len(found) else None
            else:
                return None
        return found


def _declared(schema: Schema) -> _Types:
    declared = slips.mended({"type": schema.get("type")}, lambda: False).get("type")
    names = declared if isinstance(declared, list) else [declared]
    if not all(name in TYPES for name in names):
        return _ANY
    return _ANY.intersection([*names, "integer"] if "number" in names else names)


def _implied(schema: Schema) -> _Types:
    hints = {"object": ("properties", "patternProperties"), "array": ("items", "prefixItems")}
    found = [name for name, keys in hints.items() if any(schema.get(k) is not None for k in keys)]
    return frozenset(found) or _ANY


def _listed(schema: Schema, keyword: str) -> list[object]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _properties(schema: Schema) -> Schema:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}
