"""Read `unevaluatedProperties` and `unevaluatedItems` as a union over the branches that hold.

These keywords apply to the keys or items that no other keyword has *evaluated*, and which those
are depends on the branches that the value fits. So each combination of branches is a *case*, in
which the keyword is a plain `additionalProperties` or `items`.

Many choices have too many combinations. If their branches only name keys, each such key gets a
condition of its own instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema.logic import all_of, any_of, both, if_same_type, negate
from vllm_structured_plugin.compiler.schema.read.document import Location
from vllm_structured_plugin.compiler.schema.read.subschema import Subschema
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Array, Field, Object, Rule, Term

if TYPE_CHECKING:  # the reader imports this module
    from vllm_structured_plugin.compiler.schema.read.reader import Reader


class _Case(NamedTuple):
    """Where `condition` holds, this much of the value has been evaluated."""

    condition: Term = ANYTHING
    names: tuple[str, ...] = ()  # these keys of an object
    prefix: int = 0  # this many first items of an array
    matched: tuple[Term, ...] = ()  # the keys or items that are in one of these terms

    @property
    def evaluates_something(self) -> bool:
        return bool(self.names or self.prefix or self.matched)

    def join(self, other: _Case) -> _Case:
        spend(8)
        return _Case(
            condition=both(self.condition, other.condition),
            names=tuple(dict.fromkeys(self.names + other.names)),
            prefix=max(self.prefix, other.prefix),
            matched=self.matched + other.matched,
        )


_ALL_EVALUATED = _Case(matched=(ANYTHING,))
_FEW_CHOICES = 3


def term(reader: Reader, location: Location, keyword: str) -> Term:
    schema = reader.subschema(location)
    rest = schema.read(schema.keywords[keyword])

    def shape_in(case: _Case) -> Object | Array:
        if keyword == "unevaluatedItems":
            return Array(prefix=(ANYTHING,) * case.prefix, rest=any_of((*case.matched, rest)))
        return Object(
            fields=tuple(Field(name, ANYTHING) for name in case.names),
            rules=(Rule(keys=negate(any_of(case.matched)), value=rest),),
        )

    parts = list(_parts(reader, location, keyword, ancestors=()))
    choices = {choice for choice, part in parts if choice and part.evaluates_something}
    if len(choices) > _FEW_CHOICES and not any(part.matched or part.prefix for _, part in parts):
        conditions: dict[str, list[Term]] = {}
        for _, part in parts:
            for name in part.names:
                conditions.setdefault(name, []).append(part.condition)
        by_key = (
            any_of((if_same_type(Object(fields=(Field(name, rest),))), *evaluated))
            for name, evaluated in conditions.items()
        )
        return all_of((if_same_type(shape_in(_Case(names=tuple(conditions)))), *by_key))

    cases = _cases(reader, location, keyword, ancestors=())
    return any_of(both(case.condition, if_same_type(shape_in(case))) for case in cases)


def _parts(
    reader: Reader, location: Location, keyword: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[Term | None, _Case]]:
    """Yield what each subschema evaluates by itself, with the outermost choice that it lies in."""
    spend(1)
    schema = reader.subschema(location)
    if location.node in ancestors:
        raise refusal("unsatisfiable", "depends on a reference that leads back to itself.")
    if ancestors and keyword in schema.keywords:
        yield None, _ALL_EVALUATED
        return
    yield None, _evaluated_by(schema, keyword)
    for choice in reader.choices(schema):
        whole = choice.term
        for branch in choice.branches:
            for inner in branch.locations:
                for outermost, part in _parts(reader, inner, keyword, (*ancestors, location.node)):
                    if len(choice.branches) == 1:  # it holds whenever the schema does
                        yield outermost, part
                    else:
                        yield whole, part._replace(condition=both(branch.term, part.condition))


def _cases(
    reader: Reader, location: Location, keyword: str, ancestors: tuple[int, ...]
) -> list[_Case]:
    """Return the location's cases. `ancestors` are the nodes through which it was reached."""
    schema = reader.subschema(location)
    if ancestors and keyword in schema.keywords:  # an inner one has evaluated all that was left
        return [_ALL_EVALUATED]
    cases = [_evaluated_by(schema, keyword)]
    for choice in reader.choices(schema):
        options = []
        for branches in choice.combinations():
            joined = [_Case(condition=all_of(branch.term for branch in branches))]
            for branch in branches:
                for inner in branch.locations:
                    inner_cases = _cases(reader, inner, keyword, (*ancestors, location.node))
                    joined = _product(joined, inner_cases)
            options.extend(joined)
        if any(option.evaluates_something for option in options):
            cases = _product(cases, options)
    return cases


def _product(lefts: list[_Case], rights: list[_Case]) -> list[_Case]:
    return [left.join(right) for left in lefts for right in rights]


def _evaluated_by(schema: Subschema, keyword: str) -> _Case:
    """Return what the schema's own keywords evaluate, apart from its branches."""
    if schema.is_partial:  # what was dropped might have evaluated anything
        return _ALL_EVALUATED
    if keyword == "unevaluatedProperties":
        if "additionalProperties" in schema.keywords:
            return _ALL_EVALUATED
        names = tuple(schema.keywords.get("properties", ()))
        return _Case(names=names, matched=tuple(schema.key_patterns()))
    items = schema.item_schemas()
    if items.rest is not None:
        return _ALL_EVALUATED
    matched = (schema.read(schema.keywords["contains"]),) if "contains" in schema.keywords else ()
    return _Case(prefix=len(items.prefix), matched=matched)
