"""Finds where a schema that nothing satisfies goes wrong, and which keywords could give way."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.errors import Problem
from vllm_structured_plugin.schema.algebra import Algebra
from vllm_structured_plugin.schema.document import Document, Place
from vllm_structured_plugin.schema.reader import Reader
from vllm_structured_plugin.schema.terms import Origin

_GIVES_WAY = Problem(
    "unsatisfiable", "contradicts the rest of the schema: no value satisfies both."
)
_DEMANDS = ("required", "minItems", "minProperties")
_KEPT_LONGEST = ("required", "type")


def innermost(document: Document, reader: Reader, algebra: Algebra) -> Place:
    """Follow what is required down to the innermost part that has no instance."""
    places, seen = [document.root], set()
    while places:
        place = places.pop()
        own = reader.assertions(place)
        seen.add(own.node)
        properties = own.keywords.get("properties", {})
        needed = [properties.get(name, True) for name in own.keywords.get("required", ())]
        needed += own.keywords.get("allOf", ())
        needed += [own.tuple_items()[1]] * bool(own.keywords.get("minItems"))
        inner = [document.child(place, schema) for schema in needed if isinstance(schema, dict)]
        inner += [document.follow(place, "$ref")] if "$ref" in own.keywords else []
        places = [p for p in inner if id(p.schema) not in seen and algebra.is_void(reader.term(p))]
    return place


def explain(document: Document, reader: Reader, place: Place) -> Problem:
    own = reader.assertions(place)
    named = ", ".join(f'"{keyword}"' for keyword in own.keywords) or "false"
    reason = (
        f"no JSON value of finite size satisfies this ({named}). Look for keywords that contradict "
        "each other, and for a required property that must contain itself."
    )
    return Problem("unsatisfiable", reason, document.pointer(own.node))


def to_drop(
    reader: Reader, place: Place, is_void_without: Callable[[dict[Origin, Problem]], bool]
) -> dict[Origin, Problem]:
    """One keyword of the place whose loss leaves it an instance, or else all of them."""
    own = reader.assertions(place)
    keywords = [name for name in own.keywords if name not in ("properties", *_KEPT_LONGEST)]
    keywords += [name for name in _KEPT_LONGEST if name in own.keywords]
    if not is_void_without({}):  # then each value must contain another, without end
        keywords = [name for name in keywords if name in _DEMANDS]
    for keyword in keywords:
        if not is_void_without(dropped := {Origin(own.node, keyword): _GIVES_WAY}):
            return dropped
    return {Origin(own.node, keyword): _GIVES_WAY for keyword in keywords}
