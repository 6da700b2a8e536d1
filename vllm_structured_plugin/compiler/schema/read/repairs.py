"""Repair the mistakes in a schema that have only one meaning, such as `"type": "str"`.

Only the intended reading repairs them. What is ambiguous is left as it is, to be refused.
"""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.regex import wide_escapes
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.keywords import KEYWORDS, TYPES
from vllm_structured_plugin.compiler.schema.terms import String, TextTest

_TYPES_BY_LOWER_CASE_NAME = {
    **{name: (name,) for name in TYPES},
    "int": ("integer",),
    "float": ("number",),
    "str": ("string",),
    "bool": ("boolean",),
    "list": ("array",),
    "dict": ("object",),
    "any": TYPES,
}


def repaired(schema: JsonObject, is_property: Callable[[], bool]) -> JsonObject:
    """Return a repaired copy of one schema object. `is_property` is slow, so it is lazy."""
    keywords = {
        keyword: value
        for keyword, value in schema.items()
        if value is not None or keyword == "const" or keyword not in KEYWORDS  # null means absent
    }
    if keywords.get("properties") == []:  # PHP writes an empty map like this
        keywords["properties"] = {}
    if "type" in keywords:
        keywords["type"] = repaired_type(keywords["type"])

    # Draft 3 says on each property whether it is required. Anywhere else, `true` is ambiguous.
    required = keywords.get("required")
    if required is False or (required is True and is_property()):
        del keywords["required"]
    listed = keywords.get("required", [])
    flagged = _flagged_as_required(keywords.get("properties"))
    if flagged and isinstance(listed, list):
        keywords["required"] = [*listed, *flagged]
    if isinstance(keywords.get("pattern"), str):
        keywords["pattern"] = wide_escapes.repaired(keywords["pattern"])
    if "pattern" in keywords and _has_nonstandard_time(keywords):
        del keywords["format"]
    return keywords


def repaired_type(declared: Json) -> Json:
    """Return the value of a `type` itself if it is right, and otherwise a repaired list."""
    if declared in TYPES:
        return declared
    names = declared if isinstance(declared, list) else [declared]
    if all(name in TYPES for name in names):
        return declared
    types: list[Json] = []
    for name in names:
        if name is None:  # an unquoted null, in a list
            types.append("null")
        elif isinstance(name, str):
            types.extend(_TYPES_BY_LOWER_CASE_NAME.get(name.lower(), (name,)))
        else:
            types.append(name)
    return types


def _has_nonstandard_time(keywords: JsonObject) -> bool:
    """Detect a `time` whose pattern rules out all of RFC 3339, as Zod writes for "09:30"."""
    name = keywords.get("format")
    pattern = keywords["pattern"]
    if name not in ("time", "date-time") or not isinstance(pattern, str):
        return False
    try:
        return strings.is_empty(
            String(tests=(TextTest("pattern", pattern), TextTest("format", name)))
        )
    except RefusalError:  # which comes again where the pattern is blamed for it
        return False


def _flagged_as_required(properties: Json) -> list[str]:
    if not isinstance(properties, dict):
        return []
    return [
        name
        for name, schema in properties.items()
        if isinstance(schema, dict) and schema.get("required") is True
    ]
