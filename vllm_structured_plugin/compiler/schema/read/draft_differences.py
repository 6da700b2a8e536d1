"""Find the keywords on which validators disagree. A schema with any becomes an `Approximation`.

A pattern may be Python's or JavaScript's, a format has rare forms that we do not spell, and a
keyword from another draft than the schema's is ignored by some validators and enforced by others.
"""

from __future__ import annotations

from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.compiler.schema.keywords import UNEVALUATED
from vllm_structured_plugin.compiler.schema.lexical.formats import FORMATS
from vllm_structured_plugin.compiler.schema.read.document import Location

_SINCE_2020 = frozenset(("prefixItems", "$dynamicRef"))
_SINCE_2019 = frozenset(
    ("dependentRequired", "dependentSchemas", "minContains", "maxContains", *UNEVALUATED)
)
_SINCE_7 = frozenset(("if", "then", "else"))
_SINCE_6 = frozenset(("const", "contains", "propertyNames"))
_AFTER_7 = _SINCE_2019 | _SINCE_2020 | {"$recursiveRef"}
_UNKNOWN_TO = [
    (DRAFT202012, frozenset(("dependencies", "additionalItems", "$recursiveRef"))),
    (DRAFT201909, _SINCE_2020 | {"dependencies"}),
    (DRAFT7, _AFTER_7),
    (DRAFT6, _AFTER_7 | _SINCE_7),
    (DRAFT4, _AFTER_7 | _SINCE_7 | _SINCE_6),
]


def unknown_at(location: Location) -> frozenset[str]:
    """Return the keywords that the location's draft does not have."""
    return next(names for draft, names in _UNKNOWN_TO if draft is location.draft)


def of_other_drafts(location: Location, keywords: JsonObject, *, intended: bool) -> set[str]:
    foreign = keywords.keys() & unknown_at(location)
    if location.draft is DRAFT4:
        bounds = ("exclusiveMinimum", "exclusiveMaximum")
        foreign |= {name for name in bounds if not isinstance(keywords.get(name, True), bool)}
    if intended:  # who tells the branches of a `oneOf` apart by it has a validator that knows it
        foreign.discard("const")
    return foreign


def tests_text(keywords: JsonObject) -> bool:
    return "pattern" in keywords or keywords.get("format") in FORMATS
