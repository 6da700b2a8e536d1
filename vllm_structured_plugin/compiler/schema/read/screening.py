"""Decide which keywords of one schema object are read.

Annotations are skipped. A keyword that is malformed, or that an earlier attempt could not enforce,
is *dropped*: it has an entry in the problems. Dropping a keyword must only ever allow more.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.compiler.schema import keywords
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, Problems
from vllm_structured_plugin.compiler.schema.read import draft_differences
from vllm_structured_plugin.compiler.schema.read.document import Document, Location

# Without one of these, it is no longer known which keys or items the author expects.
_NAMING_KEYS_OR_ITEMS = frozenset(
    {
        *keywords.REFERENCES,
        *keywords.DEPENDENCIES,
        *keywords.UNEVALUATED,
        *("allOf", "anyOf", "if", "then", "else"),
        *("additionalProperties", "propertyNames", "items", "additionalItems"),
    }
)
_FROM_A_LATER_DRAFT = Problem(
    "invalid", 'is from a later draft than "$schema" names. Name draft 2020-12, or remove it.'
)


class Screened(NamedTuple):
    kept: JsonObject  # well-formed, and in the order in which they were written
    targets: dict[str, Location]  # where each reference among them leads
    is_partial: bool  # whether a keyword that could name keys or items was dropped


def screen(
    document: Document, location: Location, schema: JsonObject, problems: Problems
) -> Screened:
    """Screen `schema`, the location's own after any repairs, and add its mistakes to `problems`."""
    node = location.node
    kept: JsonObject = {}
    targets: dict[str, Location] = {}
    ignores_siblings = "$ref" in schema and location.is_old_draft
    for keyword in ("$ref",) if ignores_siblings else schema:
        if keyword not in keywords.KEYWORDS:
            continue
        if mistake := _mistake(location, schema, keyword):
            problems[Origin(node, keyword)] = mistake
            continue
        if keyword in keywords.REFERENCES:
            # Follow it here and not in the algebra, where each broken one would cost an attempt.
            try:
                targets[keyword] = document.follow(location, keyword)
            except RefusalError as error:
                problems[Origin(node, keyword)] = error.problems[0]
                continue
        if not problems or Origin(node, keyword) not in problems:
            kept[keyword] = schema[keyword]
        elif keyword == "oneOf" and Origin(node, "anyOf") not in problems:
            kept.setdefault("anyOf", schema[keyword])  # the most of it that can be kept
    if not problems:
        return Screened(kept, targets, is_partial=False)
    dropped = {keyword for keyword in schema if Origin(node, keyword) in problems}
    _widen_around(dropped, schema, kept)
    return Screened(kept, targets, is_partial=not dropped.isdisjoint(_NAMING_KEYS_OR_ITEMS))


def _mistake(location: Location, schema: JsonObject, keyword: str) -> Problem | None:
    syntax = keywords.KEYWORDS[keyword]
    if not syntax.is_well_formed(schema[keyword]):
        return Problem("invalid", f"must be {syntax.description}.")
    if _loosens_old_drafts(keyword, schema) and keyword in draft_differences.unknown_at(location):
        return _FROM_A_LATER_DRAFT
    return None


def _loosens_old_drafts(keyword: str, schema: JsonObject) -> bool:
    """Detect the two newer keywords that would widen a schema. The others only narrow one."""
    if keyword == "prefixItems":
        return schema.get("items", True) not in (True, {})
    return keyword == "minContains" and schema[keyword] == 0 and "contains" in schema


def _widen_around(dropped: set[str], schema: JsonObject, kept: JsonObject) -> None:
    """Relax the keywords that apply to whatever a dropped keyword would have left over."""
    if "patternProperties" in dropped:
        kept["additionalProperties"] = True  # any key might have matched
    if "prefixItems" in dropped:
        kept.pop("items", None)
    if "properties" in dropped:
        properties = schema["properties"]
        if isinstance(properties, dict):  # keep the properties that do have a schema
            kept["properties"] = {
                name: value if keywords.is_schema(value) else True
                for name, value in properties.items()
            }
        else:
            kept["additionalProperties"] = True
