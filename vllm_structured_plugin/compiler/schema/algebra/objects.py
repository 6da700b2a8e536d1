"""Intersect and complement object shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.logic import all_of, both, negate
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Term


class Oracle(Protocol):
    """An oracle answers what operations on shapes ask about terms. The algebra is one."""

    def is_unsatisfiable(self, term: Term) -> bool:
        """Return whether the term is proven to have no instance."""

    def allows_text(self, term: Term, text: str) -> bool:
        """Return whether the string is in the term, as the oracle approximates that term."""

    def refuses_text(self, term: Term, text: str) -> bool:
        """Return whether it is in the negation. Where regex dialects disagree, neither holds."""


def value_of(shape: terms.Object, name: str, oracle: Oracle) -> Term:
    """Return the term for that key's value: its field, or else every rule that may apply."""
    if name in shape.by_name:
        return shape.by_name[name]
    if not shape.rules:
        return ANYTHING
    return all_of(
        rule.value
        for rule in shape.rules
        if rule.keys is ANYTHING or not oracle.refuses_text(rule.keys, name)
    )


def fields_for(
    shape: terms.Object, names: Iterable[str], oracle: Oracle
) -> tuple[terms.Field, ...]:
    return tuple(terms.Field(name, value_of(shape, name, oracle)) for name in names)


def having(name: str, value: Term) -> terms.Object:
    return terms.Object(fields=(terms.Field(name, value),), required=(name,))


def differ_in_a_required_key(left: terms.Object, right: terms.Object, oracle: Oracle) -> bool:
    """Most branches of a union do, and to see that is far less work than to intersect them."""
    return any(
        oracle.is_unsatisfiable(both(value_of(left, name, oracle), value_of(right, name, oracle)))
        for name in (*left.required, *right.required)
    )


def intersect(left: terms.Object, right: terms.Object, oracle: Oracle) -> terms.Object:
    names = left.by_name | right.by_name
    spend(len(names) // 4)
    return terms.Object(
        fields=tuple(
            terms.Field(name, both(value_of(left, name, oracle), value_of(right, name, oracle)))
            for name in names
        ),
        rules=tuple(dict.fromkeys(left.rules + right.rules)),
        required=tuple(dict.fromkeys(left.required + right.required)),
        order=tuple(dict.fromkeys(left.order + right.order)),
        min_properties=max(left.min_properties, right.min_properties),
        max_properties=terms.tighter(left.max_properties, right.max_properties),
        witnesses=tuple(dict.fromkeys(left.witnesses + right.witnesses)),
        conditions=left.conditions + right.conditions,
        origin=left.origin if left.min_properties >= right.min_properties else right.origin,
    )


def complement(shape: terms.Object, origin: Origin | None) -> Iterator[terms.Object]:
    """Yield one shape for each way to fail. `origin` is the keyword that negates."""
    assert not shape.witnesses  # only shapes as read from a schema are negated
    for name in shape.required:  # it is missing, or has another value
        value = shape.by_name.get(name, ANYTHING)
        yield terms.Object(fields=(terms.Field(name, negate(value)),))
    for name, value in shape.fields:
        if name not in shape.required:
            yield having(name, negate(value))
    for keys, value in shape.rules:
        yield terms.Object(
            witnesses=(terms.Witness(keys, negate(value), tuple(shape.by_name), origin),)
        )
    if shape.min_properties:
        yield terms.Object(max_properties=shape.min_properties - 1)
    if shape.max_properties is not None:
        yield terms.Object(min_properties=shape.max_properties + 1, origin=origin)


def is_empty(shape: terms.Object, oracle: Oracle) -> bool:
    needed = max(shape.min_properties, len(shape.required))
    if shape.max_properties is not None and needed > shape.max_properties:
        return True
    if any(oracle.is_unsatisfiable(value_of(shape, name, oracle)) for name in shape.required):
        return True
    return any(
        not _may_be_unnamed(shape, witness, oracle) and not named_witnesses(shape, witness, oracle)
        for witness in shape.witnesses
    )


def named_witnesses(shape: terms.Object, witness: terms.Witness, oracle: Oracle) -> list[str]:
    """Return the keys that the shape mentions and that could be the witness."""
    return [
        name
        for name in shape.names
        if name not in witness.other_than
        and oracle.allows_text(witness.keys, name)
        and not oracle.is_unsatisfiable(both(value_of(shape, name, oracle), witness.value))
    ]


def _may_be_unnamed(shape: terms.Object, witness: terms.Witness, oracle: Oracle) -> bool:
    """Return False only if the rules that plainly cover the witness's keys rule it out."""
    values = (rule.value for rule in shape.rules if rule.keys in (ANYTHING, witness.keys))
    return not oracle.is_unsatisfiable(all_of((*values, witness.value)))
