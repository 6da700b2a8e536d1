"""A document knows a schema's draft, its references and the JSON Pointers to its parts.

The `referencing` library resolves the references. A *node* is the id() of one schema object of the
document, which stays valid since the document keeps them all alive.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from referencing import Registry, Resource, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import (
    DRAFT4,
    DRAFT6,
    DRAFT7,
    DRAFT201909,
    DRAFT202012,
    lookup_recursive_ref,
)

from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.pointers import pointer_step

if TYPE_CHECKING:
    from referencing._core import Resolved, Resolver  # returned by its API, but not exported

_Draft: TypeAlias = Specification[Json]

# These are found by a part of the URI in "$schema". Any other URI is read as draft 2020-12.
_DRAFTS: dict[str, _Draft] = {
    "draft-04": DRAFT4,
    "draft-06": DRAFT6,
    "draft-07": DRAFT7,
    "2019-09": DRAFT201909,
}
# `referencing` assumes a well-formed document, and raises whatever a malformed one causes.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
# These two search a document's `repr`.
_REFERENCE_BY_NAME = re.compile(r"'\$(?:ref|dynamicRef|recursiveRef)': (?!'#[/'])")
_IDENTIFIER = re.compile(r"""id': ['"]""")

# A longer pointer loses its middle. Or else 1,000 mistakes under a long key would each copy it.
_MAX_POINTER_LENGTH = 1000


class Location(NamedTuple):
    """A schema location is a subschema, with what is needed to follow its references."""

    schema: Json
    resolver: Resolver[Json]
    draft: _Draft

    @property
    def node(self) -> int:
        return id(self.schema)

    @property
    def is_old_draft(self) -> bool:
        return self.draft is not DRAFT202012 and self.draft is not DRAFT201909


class Document:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        draft = _draft_of(schema, default=DRAFT202012)
        resource = draft.create_resource(schema)
        uri = _identifier(schema, draft) or ""
        text = repr(schema)  # quick to search, and a false alarm costs only time
        self._has_dynamic_references = "$dynamicRef" in text or "$recursiveRef" in text
        self.root = Location(schema, _registry(uri, resource, text).resolver(uri), draft)

    def child(self, parent: Location, schema: Json) -> Location:
        """Locate a subschema. With an `$id`, it has a base URI and a draft of its own."""
        if not _identifier(schema, parent.draft):
            return Location(schema, parent.resolver, parent.draft)
        draft = _draft_of(schema, default=parent.draft)
        try:
            resolver = parent.resolver.in_subresource(draft.create_resource(schema))
        except (AttributeError, ValueError):
            raise refusal("invalid", "holds a schema whose identifier is not a URI.") from None
        return Location(schema, resolver, draft)

    def follow(self, location: Location, keyword: str) -> Location:
        """Return the location that the reference under that keyword leads to."""
        reference = location.schema[keyword]
        try:
            if keyword == "$recursiveRef":
                found = lookup_recursive_ref(location.resolver)
            elif "//json-schema.org/" in reference:
                found = _lookup_with_metaschemas(location, reference)
            else:
                found = location.resolver.lookup(reference)
        except (Unresolvable, *_MALFORMED):
            raise _unresolvable(reference) from None
        draft = _draft_of(found.contents, default=location.draft)
        return Location(found.contents, found.resolver, draft)

    def identity(self, location: Location) -> Hashable:
        """Return a key that is equal for locations that mean the same.

        Where a dynamic reference leads depends on the resources that were entered on the way.
        Only the first entry into each counts, so a recursive schema has finitely many identities.
        """
        if not self._has_dynamic_references:
            return location.node
        innermost_first = [uri for uri, _ in location.resolver.dynamic_scope()]
        return location.node, tuple(dict.fromkeys(reversed(innermost_first)))

    @cached_property
    def pointers(self) -> Pointers:
        return Pointers(self._schema)


def _registry(uri: str, resource: Resource[Json], text: str) -> Registry[Json]:
    """Crawl the document once if need be, or the registry would do so for each unknown name."""
    registry: Registry[Json] = Registry().with_resource(uri, resource)
    has_inner_names = len(_IDENTIFIER.findall(text)) > bool(uri) and "'$ref'" in text
    if not has_inner_names and not _REFERENCE_BY_NAME.search(text):
        return registry
    try:
        crawled = registry.crawl()
    except _MALFORMED:  # then only pointers from the root can be followed
        return Registry(resources={uri: resource})  # type: ignore[call-arg]  # an alias, by attrs
    # A part that claims the root's name must not replace the root.
    return crawled if crawled.get(uri) is resource else registry


def _unresolvable(reference: str) -> RefusalError:
    if reference.startswith("#"):
        return refusal("invalid", f"points to {reference!r}, which does not exist.")
    reason = (
        f"points to {reference!r}, outside this schema, and references are never fetched. "
        'Copy that schema into "$defs".'
    )
    return refusal("unsupported", reason)


def _lookup_with_metaschemas(location: Location, reference: str) -> Resolved[Json]:
    from jsonschema_specifications import REGISTRY  # slow to load, and few schemas need it

    try:
        return location.resolver.lookup(reference)
    except Unresolvable:
        metaschemas: Registry[Json] = REGISTRY
        return metaschemas.resolver().lookup(reference)


def _draft_of(schema: Json, *, default: _Draft) -> _Draft:
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(declared, str):
        return default
    return next((draft for name, draft in _DRAFTS.items() if name in declared), DRAFT202012)


def _identifier(schema: Json, draft: _Draft) -> str | None:
    keyword = "id" if draft is DRAFT4 else "$id"
    if isinstance(schema, dict) and isinstance(schema.get(keyword), str):
        return (draft.id_of(schema) or "").rstrip("#")
    return None


class _Step(NamedTuple):
    parent: int
    key: str | int


class Pointers:
    """This finds the JSON Pointer to each object and list of a document, for refusals to name."""

    def __init__(self, root: Json) -> None:
        self._steps: dict[int, _Step] = {}
        self._known = {id(root): ""}
        stack = [root] if isinstance(root, dict | list) else []
        while stack:
            parent = stack.pop()
            for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
                if isinstance(child, (dict, list)):
                    self._steps[id(child)] = _Step(id(parent), key)
                    stack.append(child)

    def to(self, node: int) -> str:
        """Return the node's pointer. A node of a metaschema has that of the root."""
        if node not in self._steps:
            return ""
        if node not in self._known:
            parent, key = self._steps[node]
            pointer = self.to(parent) + pointer_step(key)
            if len(pointer) > _MAX_POINTER_LENGTH:
                half = _MAX_POINTER_LENGTH // 2
                pointer = f"{pointer[:half]}…{pointer[-half:]}"
            self._known[node] = pointer
        return self._known[node]

    def is_property(self, node: int) -> bool:
        """Return whether the node is the schema of a property."""
        # A property may itself be named "properties", so those steps count in pairs.
        count = 0
        step = self._steps.get(node)
        while step and (step := self._steps.get(step.parent)) and step.key == "properties":
            count += 1
        return count % 2 == 1
