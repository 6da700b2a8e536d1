"""An *intent* is what a schema's author meant beyond what the schema says.

An author who lists `properties` rarely wants other keys. But another branch of an `allOf` may list
more, so an object cannot be closed as it is read. The reader only notes the intent, which stays
with a shape through intersections and unions. `narrowing` applies it once all the schemas for the
value have been intersected.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.compiler.schema import keywords
from vllm_structured_plugin.compiler.schema.read.subschema import Subschema
from vllm_structured_plugin.compiler.schema.terms import Array, Object, Shape, Term

_CONSTANTS = ("const", "enum")
_ON_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_ON_OTHER_ITEMS = ("unevaluatedItems", "contains")
# Most schemas have none of these, and then only their type can be meant.
_ON_CONTENTS = frozenset(
    (
        *keywords.DESCRIBING_KEYS,
        *keywords.DESCRIBING_ITEMS,
        *_ON_OTHER_KEYS,
        *_ON_OTHER_ITEMS,
        *keywords.DEPENDENCIES,
        "discriminator",
    )
)


class Intent(NamedTuple):
    """This holds what a shape's schemas say about it, besides which values are valid."""

    is_typed: bool = False  # one of them names its type
    implies_other_type: bool = False  # one names no type, and describes only values of another
    lists: bool = False  # one lists keys, or the items of a tuple
    allows_others: bool = False  # one says what else there may be
    names: tuple[str, ...] = ()  # keys that count as listed, though the shape may lack them
    patterns: tuple[Term, ...] = ()  # likewise
    orders: tuple[tuple[str, ...], ...] = ()  # the keys of each `properties`, outermost first
    discriminators: tuple[str, ...] = ()

    @property
    def is_unintended_type(self) -> bool:
        """Return True for a string, say, under a schema that has only `properties`."""
        return self.implies_other_type and not self.is_typed

    @property
    def closes(self) -> bool:
        return self.lists and not self.allows_others

    def join(self, other: Intent) -> Intent:
        if other == NO_INTENT:
            return self
        if self in (NO_INTENT, other):
            return other
        return Intent(
            is_typed=self.is_typed or other.is_typed,
            implies_other_type=self.implies_other_type or other.implies_other_type,
            lists=self.lists or other.lists,
            allows_others=self.allows_others or other.allows_others,
            names=tuple(dict.fromkeys(self.names + other.names)),
            patterns=tuple(dict.fromkeys(self.patterns + other.patterns)),
            orders=tuple(dict.fromkeys(self.orders + other.orders)),
            discriminators=tuple(dict.fromkeys(self.discriminators + other.discriminators)),
        )


NO_INTENT = Intent()
_TYPED = Intent(is_typed=True)
_CONSTANT = Intent(is_typed=True, allows_others=True)


@dataclass(eq=False)
class Intended(Term):
    """This has the same values as `term`, and an intent for each type of them."""

    term: Term
    on_object: Intent = NO_INTENT
    on_array: Intent = NO_INTENT
    on_scalar: Intent = NO_INTENT

    def on(self, shape: Shape) -> Intent:
        if isinstance(shape, Object):
            return self.on_object
        return self.on_array if isinstance(shape, Array) else self.on_scalar


def typed(term: Term) -> Term:
    """Return the term, as if a `type` had named its scalars."""
    return Intended(term, on_scalar=_TYPED)


def listing(term: Term, names: tuple[str, ...]) -> Term:
    """Return the term, with these keys counted as listed."""
    return Intended(term, on_object=Intent(names=names))


def attach(term: Term, schema: Subschema, style: JsonStyle, *, is_root: bool) -> Term:
    """Return the term of one schema object, with its intent."""
    is_plain = not schema.is_partial and _ON_CONTENTS.isdisjoint(schema.location.schema)
    if is_plain and style.intended and not style.closed_objects:
        if schema.has_any(_CONSTANTS):
            return Intended(term, _CONSTANT, _CONSTANT, _TYPED)
        return Intended(term, _TYPED, _TYPED, _TYPED) if "type" in schema.keywords else term

    written = schema.location.schema.get("properties")
    if "properties" not in schema.keywords and isinstance(written, dict):
        term = listing(term, tuple(written))  # an old draft ignores them beside a `$ref`

    on_object = _on_keys(schema, style, is_root=is_root)
    if not style.intended:  # only vLLM's flag for closed objects is set
        return Intended(term, on_object)

    is_constant = schema.has_any(_CONSTANTS)
    is_typed = is_constant or "type" in schema.keywords
    describes_keys = schema.has_any(keywords.DESCRIBING_KEYS)
    describes_items = schema.has_any(keywords.DESCRIBING_ITEMS)
    implies_type = not is_typed and (describes_keys or describes_items)

    declared = tuple(schema.keywords.get("properties", ()))
    on_object = on_object._replace(
        is_typed=is_typed,
        implies_other_type=implies_type and not describes_keys,
        orders=(declared,) if len(declared) > 1 else (),
        discriminators=_discriminators(schema),
    )
    items = schema.item_schemas()
    speaks_of_other_items = items.rest is not None or schema.has_any(_ON_OTHER_ITEMS)
    on_array = Intent(
        is_typed=is_typed,
        implies_other_type=implies_type and not describes_items,
        lists=bool(items.prefix),
        allows_others=schema.is_partial or is_constant or speaks_of_other_items,
    )
    on_scalar = Intent(is_typed=is_typed, implies_other_type=implies_type)
    return Intended(term, on_object, on_array, on_scalar)


def _on_keys(schema: Subschema, style: JsonStyle, *, is_root: bool) -> Intent:
    """Return which keys the schema lists, and whether those are all."""
    lists = schema.has_any(keywords.DESCRIBING_KEYS)
    if style.closed_objects:  # one schema is enough to close it, whatever the others say
        lists = lists and "additionalProperties" not in schema.keywords
        allows_others = False
    else:
        allows_others = (
            schema.is_partial or schema.has_any(_CONSTANTS) or schema.has_any(_ON_OTHER_KEYS)
        )
        if style.is_arguments and not is_root:
            # Many tools declare a free dictionary with empty `properties`, and `{}` is no use.
            lists = any(schema.keywords.get(keyword) for keyword in keywords.DESCRIBING_KEYS)
    return Intent(
        lists=lists,
        allows_others=allows_others,
        names=_dependent_names(schema),
        patterns=tuple(schema.key_patterns()),
    )


def _dependent_names(schema: Subschema) -> tuple[str, ...]:
    names = []
    for keyword in keywords.DEPENDENCIES:
        for name, needs in schema.keywords.get(keyword, {}).items():
            names.append(name)
            if isinstance(needs, list):
                names.extend(needs)
    return tuple(names)


def _discriminators(schema: Subschema) -> tuple[str, ...]:
    """OpenAPI 3 names the property in an object, and Swagger 2 names it directly."""
    discriminator = schema.location.schema.get("discriminator")
    if isinstance(discriminator, dict):
        discriminator = discriminator.get("propertyName")
    return (discriminator,) if isinstance(discriminator, str) else ()
