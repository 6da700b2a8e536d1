"""Mistakes in a schema that have only one meaning, which the intended reading takes as meant."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.schema.keywords import FORMS, TYPES

_TYPE_NAMES = {
    **{name: (name,) for name in TYPES},
    "int": ("integer",),
    "float": ("number",),
    "str": ("string",),
    "bool": ("boolean",),
    "list": ("array",),
    "dict": ("object",),
    "any": TYPES,
}


def mended(schema: dict[str, object], is_property: Callable[[], bool]) -> dict[str, object]:
    """A copy of one schema object. What is ambiguous stays in it, to be refused."""
    keywords = {
        keyword: value
        for keyword, value in schema.items()
        if value is not None or keyword == "const" or keyword not in FORMS
    }
    if keywords.get("properties") == []:  # PHP writes an empty map like this
        keywords["properties"] = {}
    if "type" in keywords:
        keywords["type"] = _types(keywords["type"])

    # Draft 3 says on each property whether it is required. Anywhere else, `true` is ambiguous.
    required = keywords.get("required")
    if required is False or (required is True and is_property()):
        del keywords["required"]
    listed = keywords.get("required", [])
    if isinstance(listed, list) and (flagged := _flagged(keywords.get("properties"))):
        keywords["required"] = [*listed, *flagged]
    return keywords


def _types(declared: object) -> object:
    names = declared if isinstance(declared, list) else [declared]
    if all(name in TYPES for name in names):
        return declared
    types: list[object] = []
    for name in names:
        if name is None:  # an unquoted null, in a list
            types.append("null")
        elif isinstance(name, str):
            types.extend(_TYPE_NAMES.get(name.lower(), (name,)))
        else:
            types.append(name)
    return types


def _flagged(properties: object) -> list[str]:
    if not isinstance(properties, dict):
        return []
    return [
        name
        for name, schema in properties.items()
        if isinstance(schema, dict) and schema.get("required") is True
    ]
