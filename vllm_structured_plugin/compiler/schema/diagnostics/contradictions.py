"""Find the contradiction in an unsatisfiable schema, and which keywords could be dropped."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.compiler.schema.algebra.expansion import Algebra
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, Problems
from vllm_structured_plugin.compiler.schema.read.document import Document, Location
from vllm_structured_plugin.compiler.schema.read.reader import Reader
from vllm_structured_plugin.compiler.schema.read.subschema import Subschema

_CONTRADICTS = Problem(
    "unsatisfiable", "contradicts the rest of the schema: no value satisfies both."
)
_REQUIRING_CHILDREN = ("required", "minItems", "minProperties")
_DROPPED_LAST = ("required", "type")


def innermost(document: Document, reader: Reader, algebra: Algebra) -> Location:
    """Follow what is required down to the innermost part that has no instance."""
    location = document.root
    seen = set()
    while True:
        seen.add(location.node)
        unsatisfiable = [
            part
            for part in _needed_parts(document, reader.subschema(location))
            if part.node not in seen and algebra.is_unsatisfiable(reader.term(part))
        ]
        if not unsatisfiable:
            return location
        location = unsatisfiable[-1]


def explain(document: Document, schema: Subschema) -> Problem:
    named = ", ".join(f'"{keyword}"' for keyword in schema.keywords) or "false"
    reason = (
        f"no JSON value of finite size satisfies this ({named}). Look for keywords that contradict "
        "each other, and for a required property that must contain itself."
    )
    if schema.has_any(("not", "oneOf", "if")):
        reason += (
            " A negated keyword also rules out whatever some validator lets through, so have "
            '"$schema" name a draft that has that keyword.'
        )
    return Problem("unsatisfiable", reason, document.pointers.to(schema.location.node))


def to_drop(schema: Subschema, is_unsatisfiable_without: Callable[[Problems], bool]) -> Problems:
    """Return one keyword without which the schema has an instance, or else all of them."""
    node = schema.location.node
    keywords = [name for name in schema.keywords if name not in ("properties", *_DROPPED_LAST)]
    keywords += [name for name in _DROPPED_LAST if name in schema.keywords]
    if not is_unsatisfiable_without({}):  # then each value must contain another, without end
        keywords = [name for name in keywords if name in _REQUIRING_CHILDREN]
    for keyword in keywords:
        dropped = {Origin(node, keyword): _CONTRADICTS}
        if not is_unsatisfiable_without(dropped):
            return dropped
    return {Origin(node, keyword): _CONTRADICTS for keyword in keywords}


def _needed_parts(document: Document, schema: Subschema) -> list[Location]:
    """Return the subschemas that must have an instance for this one to have any."""
    properties = schema.keywords.get("properties", {})
    needed = [properties.get(name) for name in schema.keywords.get("required", ())]
    needed.extend(schema.keywords.get("allOf", ()))
    if schema.keywords.get("minItems"):
        needed.append(schema.item_schemas().rest)
    parts = [document.child(schema.location, child) for child in needed if isinstance(child, dict)]
    if "$ref" in schema.keywords:
        parts.append(schema.targets["$ref"])
    return parts
