"""Reads the keywords that describe one type of value into shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.schema import numbers
from vllm_structured_plugin.schema.formats import FORMATS
from vllm_structured_plugin.schema.keywords import TYPES
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    NOTHING,
    Array,
    Boolean,
    Bound,
    Contains,
    Null,
    Number,
    Object,
    Origin,
    Rule,
    Shape,
    String,
    Term,
    TextTest,
    any_of,
    negate,
    one_of_shapes,
)


class Assertions:
    """The well-formed keywords of one schema object."""

    def __init__(
        self, node: int, keywords: dict[str, Any], read: Callable[[Any], Term], *, is_partial: bool
    ) -> None:
        self.node = node
        self.keywords = keywords
        self.read = read  # the term for a subschema
        self.is_partial = is_partial  # whether it has lost a keyword that could name keys or items

    def origin(self, *keywords: str) -> Origin | None:
        return next((Origin(self.node, name) for name in keywords if name in self.keywords), None)

    def shapes(self) -> Iterator[Shape]:
        declared = self.keywords.get("type", TYPES)
        types = [declared] if isinstance(declared, str) else declared
        if "object" in types:
            yield self._object()
        if "array" in types:
            yield self._array()
        if "string" in types:
            yield self._string()
        if "number" in types or "integer" in types:
            yield self._number(whole="number" not in types)
        if "boolean" in types:
            yield Boolean()
        if "null" in types:
            yield Null()

    def tuple_items(self) -> tuple[list[Any], Any]:
        """The schemas of the first items, and that of the rest or None, in any draft."""
        items = self.keywords.get("items")
        if isinstance(items, list):
            return items, self.keywords.get("additionalItems")
        return self.keywords.get("prefixItems", []), items

    def key_patterns(self) -> list[Term]:
        origin = self.origin("patternProperties")
        return [
            one_of_shapes(String(tests=(TextTest("pattern", pattern),), origin=origin))
            for pattern in self.keywords.get("patternProperties", ())
        ]

    def _count(self, keyword: str) -> int | None:
        return int(self.keywords[keyword]) if keyword in self.keywords else None

    def _object(self) -> Object:
        properties = self.keywords.get("properties", {})
        additional = self.read(self.keywords.get("additionalProperties", True))
        rules = () if additional is ANYTHING else (Rule(self._unmatched_keys(), additional),)
        return Object(
            tuple((name, self.read(schema)) for name, schema in properties.items()),
            rules,
            tuple(dict.fromkeys(self.keywords.get("required", ()))),
            tuple(properties),
            self._count("minProperties") or 0,
            self._count("maxProperties"),
            origin=self.origin("minProperties"),
        )

    def _unmatched_keys(self) -> Term:
        return negate(any_of(self.key_patterns()))

    def _array(self) -> Array:
        prefix, rest = self.tuple_items()
        contains: tuple[Contains, ...] = ()
        if "contains" in self.keywords:
            least, most = int(self.keywords.get("minContains", 1)), self._count("maxContains")
            contains = (Contains(self.read(self.keywords["contains"]), least, most),)
        return Array(
            tuple(map(self.read, prefix)),
            ANYTHING if rest is None else self.read(rest),
            self._count("minItems") or 0,
            self._count("maxItems"),
            contains,
            self.origin("uniqueItems") if self.keywords.get("uniqueItems") else None,
        )

    def _string(self) -> String:
        tests = []
        if "pattern" in self.keywords:
            tests.append(TextTest("pattern", self.keywords["pattern"]))
        if self.keywords.get("format") in FORMATS:
            tests.append(TextTest("format", self.keywords["format"]))
        return String(
            self._count("minLength") or 0,
            self._count("maxLength"),
            tuple(tests),
            origin=self.origin(*(test.kind for test in tests), "minLength"),
        )

    def _number(self, whole: bool) -> Number:
        shape = Number(step=numbers.exact(1), whole=True) if whole else Number()
        for keyword, value in self.keywords.items():
            if keyword == "multipleOf":
                limit = Number(step=numbers.exact(value), origin=self.origin(keyword))
            elif keyword in _BOUNDS and not isinstance(value, bool):
                side, strict = _BOUNDS[keyword]
                # Draft 4 marks a bound as exclusive with a boolean beside it.
                exclusive = keyword == strict or self.keywords.get(strict) is True
                bound = Bound(numbers.exact(value), exclusive)
                limit = Number(low=bound) if side == "low" else Number(high=bound)
            else:
                continue
            shape = numbers.intersect(shape, limit)
        return shape


_BOUNDS = {
    "minimum": ("low", "exclusiveMinimum"),
    "exclusiveMinimum": ("low", "exclusiveMinimum"),
    "maximum": ("high", "exclusiveMaximum"),
    "exclusiveMaximum": ("high", "exclusiveMaximum"),
}


def constants(values: list[Any]) -> Term:
    texts = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    others = [_constant(value) for value in values if not isinstance(value, str)]
    return one_of_shapes(*([String(values=texts)] if texts else []), *others)


def _constant(value: Any) -> Shape:
    if value is None:
        return Null()
    if isinstance(value, bool):
        return Boolean((value,))
    if isinstance(value, list):
        return Array(tuple(constants([item]) for item in value), NOTHING, len(value))
    if isinstance(value, dict):
        fields = tuple((name, constants([item])) for name, item in value.items())
        return Object(fields, (Rule(ANYTHING, NOTHING),), tuple(value), tuple(value))
    if isinstance(value, float) and not math.isfinite(value):
        raise refusal("invalid", f"holds {value}, which JSON cannot spell.")
    point = Bound(numbers.exact(value))
    return Number(point, point, whole=isinstance(value, int))
