"""Lays an object shape out as forms.

A program remembers which named keys it has written, but not what an unnamed key was. So unnamed
keys may repeat, and a parser keeps the last. An object can therefore rely on only one of them: to
reach its `minProperties`, or to be a witness.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema import objects, strings
from vllm_structured_plugin.schema.algebra import Algebra
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.forms import Extra, Member, ObjectForm
from vllm_structured_plugin.schema.logic import all_of, both, negate
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    NOTHING,
    Object,
    Rule,
    String,
    Term,
    Witness,
)

_ANY_MEMBER = Rule(keys=ANYTHING, value=ANYTHING)
_NO_MEMBER = Rule(keys=ANYTHING, value=NOTHING)  # as in every closed object
_NEEDS_TWO_UNNAMED_KEYS = (
    "needs two or more keys that the schema does not name, and those cannot be kept distinct. "
    'List the keys under "required", or set "additionalProperties" to false.'
)
_NEEDS_TWO_UNNAMED_WITNESSES = (
    "has branches that differ only in properties that they do not name. "
    'Use "anyOf", or give each branch a required property of its own.'
)


class _Case(NamedTuple):
    """One way to provide a shape's witnesses."""

    shape: Object  # it requires the named members that are witnesses
    unnamed_witness: Rule | None


def forms(shape: Object, algebra: Algebra) -> Iterator[ObjectForm]:
    # Keys from a finite set are as good as named, and named keys cannot repeat.
    classes = _key_classes(shape.rules, _ANY_MEMBER, algebra)
    listed = (name for extra in classes for name in extra.key.values or ())
    names = dict.fromkeys((*shape.names, *listed))
    if len(names) > len(shape.fields):
        shape = replace(shape, fields=objects.fields_for(shape, names, algebra))

    for case, unnamed_witness in _witness_cases(shape, algebra):
        required = frozenset(case.required)
        members = tuple(Member(name, case.by_name[name], name in required) for name in names)
        extras = _extras(case, _ANY_MEMBER, algebra)
        last: tuple[Extra, ...] = ()
        if unnamed_witness is not None:
            last = _extras(case, unnamed_witness, algebra)
            if not last:
                continue
        if extras and case.fewest > len(required) + 1:
            with blamed(case.origin):
                raise refusal("unsupported", _NEEDS_TWO_UNNAMED_KEYS)
        yield ObjectForm(members, case.required, extras, last, case.fewest, case.most)


def _witness_cases(shape: Object, algebra: Algebra) -> list[_Case]:
    """Decide for each witness whether it is a named member, or the one unnamed one."""
    if not shape.witnesses:
        return [_Case(shape, unnamed_witness=None)]
    cases = [_Case(replace(shape, witnesses=()), unnamed_witness=None)]
    for witness in shape.witnesses:
        can_be_unnamed = bool(_extras(shape, Rule(witness.keys, witness.value), algebra))
        extended: list[_Case] = []
        with blamed(witness.origin):
            for case in cases:
                extended += _with_witness(case, witness, algebra, can_be_unnamed=can_be_unnamed)
        cases = list(dict.fromkeys(extended))
    return cases


def _with_witness(
    case: _Case, witness: Witness, algebra: Algebra, *, can_be_unnamed: bool
) -> list[_Case]:
    named = [
        objects.intersect(case.shape, objects.having(name, witness.value), algebra)
        for name in objects.named_witnesses(case.shape, witness, algebra)
    ]
    spend(50 * len(named))
    if case.shape in named:  # it already requires such a member
        return [case]
    cases = [_Case(shape, case.unnamed_witness) for shape in named]
    if can_be_unnamed:
        wanted = Rule(witness.keys, witness.value)
        if case.unnamed_witness not in (None, wanted):
            raise refusal("unsupported", _NEEDS_TWO_UNNAMED_WITNESSES)
        cases.append(_Case(case.shape, wanted))
    return cases


def _extras(shape: Object, within: Rule, algebra: Algebra) -> tuple[Extra, ...]:
    """The unnamed members that the shape allows, of those with a key and a value in `within`."""
    extras = []
    for keys, value in _key_classes(shape.rules, within, algebra):
        with blamed(keys.origin):
            unnamed_keys = strings.intersect(keys, strings.other_than(tuple(shape.by_name)))
            if not strings.is_empty(unnamed_keys):
                extras.append(Extra(unnamed_keys, value))
    return tuple(extras)


def _key_classes(rules: tuple[Rule, ...], within: Rule, algebra: Algebra) -> list[Extra]:
    """Split the keys by which of the rules apply to them."""
    if _NO_MEMBER in rules:
        return []
    classes = [within]
    for rule in rules:
        halves = []
        for keys, value in classes:
            halves.append(Rule(both(keys, rule.keys), both(value, rule.value)))
            halves.append(Rule(all_of((keys, negate(rule.keys))), value))
        classes = [
            half
            for half in halves
            if not algebra.is_void(half.value) and _strings_of(half.keys, algebra)
        ]
    return [Extra(key, value) for keys, value in classes for key in _strings_of(keys, algebra)]


def _strings_of(term: Term, algebra: Algebra) -> list[String]:
    return [shape for shape in algebra.expand(term) if isinstance(shape, String)]
