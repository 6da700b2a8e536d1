"""A schema document: its draft, its references and the pointers to its parts."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import (
    DRAFT4,
    DRAFT6,
    DRAFT7,
    DRAFT201909,
    DRAFT202012,
    lookup_recursive_ref,
)

from vllm_structured_plugin.errors import refusal

_DRAFTS: dict[str, Specification[Any]] = {
    "draft-04": DRAFT4,
    "draft-06": DRAFT6,
    "draft-07": DRAFT7,
    "2019-09": DRAFT201909,
}


class Place(NamedTuple):
    """A subschema, with what is needed to follow the references in it."""

    schema: Any
    resolver: Any
    draft: Specification[Any]

    @property
    def is_old_draft(self) -> bool:
        return self.draft in (DRAFT4, DRAFT6, DRAFT7)


class Document:
    def __init__(self, schema: Any) -> None:
        self._schema = schema
        draft = _draft_of(schema, DRAFT202012)
        resource = draft.create_resource(schema)
        uri = _identifier(schema, draft) or ""
        self.root = Place(schema, Registry().with_resource(uri, resource).resolver(uri), draft)

    def child(self, parent: Place, schema: Any) -> Place:
        if not _identifier(schema, parent.draft):
            return Place(schema, parent.resolver, parent.draft)
        draft = _draft_of(schema, parent.draft)
        try:
            return Place(
                schema, parent.resolver.in_subresource(draft.create_resource(schema)), draft
            )
        except (AttributeError, ValueError):
            raise refusal("invalid", "holds a schema whose identifier is not a URI.") from None

    def follow(self, place: Place, keyword: str) -> Place:
        reference = place.schema[keyword]
        try:
            if keyword == "$recursiveRef":
                found = lookup_recursive_ref(place.resolver)
            elif "//json-schema.org/" in reference:
                found = _lookup_with_metaschemas(place, reference)
            else:
                found = place.resolver.lookup(reference)
        # `referencing` assumes a well-formed document, and raises whatever a malformed one causes.
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):
            if reference.startswith("#"):
                raise refusal(
                    "invalid", f"points to {reference!r}, which does not exist."
                ) from None
            reason = (
                f"points to {reference!r}, outside this schema, and references are never fetched. "
                'Copy that schema into "$defs".'
            )
            raise refusal("unsupported", reason) from None
        return Place(found.contents, found.resolver, _draft_of(found.contents, place.draft))

    def identity(self, place: Place) -> Hashable:
        """Places with the same identity mean the same."""
        if not self._is_dynamic:
            return id(place.schema)
        scope = [uri for uri, _ in place.resolver.dynamic_scope()]
        return id(place.schema), tuple(dict.fromkeys(reversed(scope)))

    def pointer(self, node: int) -> str:
        return self._pointers.get(node, "")

    def is_property(self, node: int) -> bool:
        """A property may itself be named "properties", so those steps count in pairs."""
        parents = reversed(self.pointer(node).split("/")[:-1])
        return len(list(takewhile("properties".__eq__, parents))) % 2 == 1

    @cached_property
    def _is_dynamic(self) -> bool:
        text = repr(self._schema)
        return "$dynamicRef" in text or "$recursiveRef" in text

    @cached_property
    def _pointers(self) -> dict[int, str]:
        pointers = {}
        stack = [("", self._schema)]
        while stack:
            pointer, node = stack.pop()
            if isinstance(node, dict | list):
                pointers[id(node)] = pointer
                for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                    step = str(key).replace("~", "~0").replace("/", "~1")
                    stack.append((f"{pointer}/{step}", value))
        return pointers


def _lookup_with_metaschemas(place: Place, reference: str) -> Any:
    from jsonschema_specifications import REGISTRY  # slow to load, and few schemas need it

    try:
        return place.resolver.lookup(reference)
    except Unresolvable:
        return REGISTRY.resolver().lookup(reference)


def _draft_of(schema: Any, default: Specification[Any]) -> Specification[Any]:
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(declared, str):
        return default
    return next((draft for name, draft in _DRAFTS.items() if name in declared), DRAFT202012)


def _identifier(schema: Any, draft: Specification[Any]) -> str | None:
    keyword = "id" if draft is DRAFT4 else "$id"
    if isinstance(schema, dict) and isinstance(schema.get(keyword), str):
        return (draft.id_of(schema) or "").rstrip("#")
    return None
