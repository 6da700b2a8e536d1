"""What a schema's author meant beyond what it says, and the narrower shapes that follow from it.

An intent rides along with a shape through intersections and unions, and is applied once all that
the schema asks of a value has met. What is negated is always taken literally. So a shape only ever
loses instances, and nothing invalid gets in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.schema import objects
from vllm_structured_plugin.schema.assertions import Assertions
from vllm_structured_plugin.schema.keywords import DEPENDENCIES
from vllm_structured_plugin.schema.terms import (
    NOTHING,
    Array,
    Intended,
    Intent,
    Object,
    Rule,
    Shape,
    Term,
    any_of,
    negate,
    tighter,
)

_CONSTANTS = frozenset(("const", "enum"))
_LISTS_KEYS = frozenset(("properties", "patternProperties"))
_OTHER_KEYS = frozenset(("additionalProperties", "unevaluatedProperties", "propertyNames"))
_DESCRIBES_ITEMS = frozenset(("items", "prefixItems"))
_OTHER_ITEMS = frozenset(("unevaluatedItems", "contains"))

Narrowing = tuple[Shape, frozenset[Change]]


def attach(
    term: Term, own: Assertions, style: JsonStyle, discriminator: object, *, is_root: bool
) -> Term:
    """The term of one schema object, with its intent."""
    keywords = own.keywords.keys()
    is_constant = not keywords.isdisjoint(_CONSTANTS)
    lists_keys = not keywords.isdisjoint(_LISTS_KEYS)
    on_object = Intent(names=_dependent_names(own), patterns=tuple(own.key_patterns()))
    if style.closed_objects:  # one schema is enough to close it, whatever the others say
        on_object = on_object._replace(lists=lists_keys and "additionalProperties" not in keywords)
    else:
        other_keys = own.is_partial or is_constant or not keywords.isdisjoint(_OTHER_KEYS)
        on_object = on_object._replace(lists=lists_keys, allows_others=other_keys)
        # This is how many tools declare a free dictionary; an argument that is `{}` is no use.
        if style.is_arguments and not is_root and not any(map(own.keywords.get, _LISTS_KEYS)):
            on_object = on_object._replace(lists=False)
    if not style.intended:
        return Intended(term, on_object, Intent(), Intent())

    is_typed = is_constant or "type" in keywords
    describes_items = not keywords.isdisjoint(_DESCRIBES_ITEMS)
    is_stray = not is_typed and (lists_keys or describes_items)
    declared = tuple(own.keywords.get("properties", ()))
    on_object = on_object._replace(
        is_typed=is_typed,
        is_stray=is_stray and not lists_keys,
        orders=(declared,) if len(declared) > 1 else (),
        discriminators=_discriminators(discriminator),
    )
    prefix, rest = own.tuple_items()
    other_items = rest is not None or not keywords.isdisjoint(_OTHER_ITEMS)
    on_array = Intent(
        is_typed=is_typed,
        is_stray=is_stray and not describes_items,
        lists=bool(prefix),
        allows_others=own.is_partial or is_constant or other_items,
    )
    return Intended(term, on_object, on_array, Intent(is_typed=is_typed, is_stray=is_stray))


def typed(term: Term) -> Term:
    """The term, as if a `type` had named its scalars."""
    return Intended(term, Intent(), Intent(), Intent(is_typed=True))


def listing(term: Term, names: tuple[str, ...]) -> Term:
    """The term, with these keys counted as listed."""
    return Intended(term, Intent(names=names), Intent(), Intent())


def narrowings(
    shape: Shape, intent: Intent, judge: objects.Judge, *, must_close: bool
) -> Iterator[Narrowing]:
    """The shape as it was meant, and then wider ones, in case that leaves no instance."""
    closes = intent.lists and not intent.allows_others
    if isinstance(shape, Array) and closes:
        longest = tighter(shape.longest, len(shape.prefix))
        if longest != shape.longest:
            yield replace(shape, longest=longest), frozenset({Change.CLOSED})
    if not isinstance(shape, Object):
        yield shape, frozenset()
        return
    if intent.orders:
        shape = replace(shape, order=_ordered(shape.order, intent.orders))
    if closes:
        closed = _closed(shape, intent, judge)
        if must_close or _has_enough_keys(closed, intent, judge):
            yield from _discriminated(closed, intent, frozenset({Change.CLOSED}))
    if not (closes and must_close):
        yield from _discriminated(shape, intent, frozenset())


def _dependent_names(own: Assertions) -> tuple[str, ...]:
    names = []
    for keyword in DEPENDENCIES:
        for name, needs in own.keywords.get(keyword, {}).items():
            names += [name, *needs] if isinstance(needs, list) else [name]
    return tuple(names)


def _discriminators(discriminator: object) -> tuple[str, ...]:
    """OpenAPI 3 names the property in an object, and Swagger 2 names it directly."""
    if isinstance(discriminator, dict):
        discriminator = discriminator.get("propertyName")
    return (discriminator,) if isinstance(discriminator, str) else ()


def _ordered(names: tuple[str, ...], orders: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Each `properties` orders its own keys, and the outermost has the last word."""
    for order in reversed(orders):
        own, replacements = frozenset(order), iter(order)
        names = tuple(next(replacements) if name in own else name for name in names)
    return names


def _closed(shape: Object, intent: Intent, judge: objects.Judge) -> Object:
    names = dict.fromkeys((*shape.names, *intent.names, *intent.discriminators))
    return replace(
        shape,
        fields=tuple((name, objects.value_of(shape, name, judge)) for name in names),
        rules=(*shape.rules, Rule(negate(any_of(intent.patterns)), NOTHING)),
    )


def _has_enough_keys(closed: Object, intent: Intent, judge: objects.Judge) -> bool:
    if intent.patterns or closed.fewest <= len(closed.required):
        return True
    return sum(not judge.is_void(value) for _, value in closed.fields) >= closed.fewest


def _discriminated(
    shape: Object, intent: Intent, changes: frozenset[Change]
) -> Iterator[Narrowing]:
    required = tuple(dict.fromkeys((*shape.required, *intent.discriminators)))
    if required != shape.required:
        yield replace(shape, required=required), changes | {Change.DISCRIMINATOR}
    yield shape, changes
