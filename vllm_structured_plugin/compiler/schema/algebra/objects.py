"""Set operations on object shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.logic import all_of, both, negate
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Term


class Judge(Protocol):
    """The questions about terms that operations on shapes ask of the algebra."""

    def is_void(self, term: Term) -> bool:
        """Whether the term is proven to have no instance."""

    def allows_text(self, term: Term, text: str) -> bool:
        """Whether that string is an instance of the term, on the side that the judge leans to."""

    def refuses_text(self, term: Term, text: str) -> bool:
        """Not quite the opposite of `allows_text`: where regex dialects disagree, neither holds."""


def value_of(shape: terms.Object, name: str, judge: Judge) -> Term:
    """What the shape allows under that key: its field, or else every rule that may apply."""
    if name in shape.by_name:
        return shape.by_name[name]
    if not shape.rules:
        return ANYTHING
    return all_of(
        rule.value
        for rule in shape.rules
        if rule.keys is ANYTHING or not judge.refuses_text(rule.keys, name)
    )


def fields_for(shape: terms.Object, names: Iterable[str], judge: Judge) -> tuple[terms.Field, ...]:
    return tuple(terms.Field(name, value_of(shape, name, judge)) for name in names)


def having(name: str, value: Term) -> terms.Object:
    return terms.Object(fields=(terms.Field(name, value),), required=(name,))


def intersect(left: terms.Object, right: terms.Object, judge: Judge) -> terms.Object:
    names = left.by_name | right.by_name
    spend(len(names) // 4)
    return terms.Object(
        fields=tuple(
            terms.Field(name, both(value_of(left, name, judge), value_of(right, name, judge)))
            for name in names
        ),
        rules=tuple(dict.fromkeys(left.rules + right.rules)),
        required=tuple(dict.fromkeys(left.required + right.required)),
        order=tuple(dict.fromkeys(left.order + right.order)),
        fewest=max(left.fewest, right.fewest),
        most=terms.tighter(left.most, right.most),
        witnesses=tuple(dict.fromkeys(left.witnesses + right.witnesses)),
        origin=left.origin if left.fewest >= right.fewest else right.origin,
    )


def complement(shape: terms.Object, origin: Origin | None) -> Iterator[terms.Object]:
    """One shape for each way to fail. `origin` is the keyword that negates."""
    assert not shape.witnesses  # only shapes as read from a schema are negated
    for name in shape.required:
        yield terms.Object(fields=(terms.Field(name, NOTHING),))
    for name, value in shape.fields:
        yield having(name, negate(value))
    for keys, value in shape.rules:
        yield terms.Object(
            witnesses=(terms.Witness(keys, negate(value), tuple(shape.by_name), origin),)
        )
    if shape.fewest:
        yield terms.Object(most=shape.fewest - 1)
    if shape.most is not None:
        yield terms.Object(fewest=shape.most + 1, origin=origin)


def is_empty(shape: terms.Object, judge: Judge) -> bool:
    if shape.most is not None and max(shape.fewest, len(shape.required)) > shape.most:
        return True
    if any(judge.is_void(value_of(shape, name, judge)) for name in shape.required):
        return True
    return any(
        not _may_be_unnamed(shape, witness, judge) and not named_witnesses(shape, witness, judge)
        for witness in shape.witnesses
    )


def named_witnesses(shape: terms.Object, witness: terms.Witness, judge: Judge) -> list[str]:
    """The keys, of those that the shape mentions, that could be the witness."""
    return [
        name
        for name in shape.names
        if name not in witness.other_than
        and judge.allows_text(witness.keys, name)
        and not judge.is_void(both(value_of(shape, name, judge), witness.value))
    ]


def _may_be_unnamed(shape: terms.Object, witness: terms.Witness, judge: Judge) -> bool:
    """False is certain: it looks only at the rules that plainly cover the witness's keys."""
    values = (rule.value for rule in shape.rules if rule.keys in (ANYTHING, witness.keys))
    return not judge.is_void(all_of((*values, witness.value)))
