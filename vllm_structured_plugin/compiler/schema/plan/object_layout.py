"""Lay an object shape out as forms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import conditions, objects, strings
from vllm_structured_plugin.compiler.schema.algebra.conditions import Option
from vllm_structured_plugin.compiler.schema.algebra.expansion import Algebra
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.logic import all_of, both, negate
from vllm_structured_plugin.compiler.schema.plan import examples
from vllm_structured_plugin.compiler.schema.plan.forms import Branch, Extra, Member, ObjectForm
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Term
from vllm_structured_plugin.program.instructions import REGISTER_BITS

_ANY_MEMBER = terms.Rule(keys=ANYTHING, value=ANYTHING)
_NO_MEMBER = terms.Rule(keys=ANYTHING, value=NOTHING)  # as in every closed object
_FEW_PATTERNS = 6
_MAX_OVERLAPS = 10  # pairs of patterns that one key may match
FEW_KEYS = 64  # an output could use up so many
_NEEDS_TWO_UNNAMED_WITNESSES = (
    "has branches that differ only in properties that they do not name. "
    'Use "anyOf", or give each branch a required property of its own.'
)
_TOO_MANY_OPEN_CONDITIONS = (
    "has too many conditions whose keys are far apart. "
    'In "properties", put the keys of each condition next to each other.'
)


class _Case(NamedTuple):
    """A case is one way to provide a shape's witnesses."""

    shape: terms.Object  # it requires the named members that are witnesses
    unnamed_witness: terms.Rule | None


def forms(shape: terms.Object, algebra: Algebra) -> Iterator[ObjectForm]:
    if shape.conditions and not _can_keep_conditions(shape):
        choices = ([Option(branch) for branch in one.branches] for one in shape.conditions)
        with blamed(shape.conditions[0].origin):
            plain = conditions.multiplied([Option(replace(shape, conditions=()))], choices, algebra)
        yield from (form for option in plain for form in forms(option.shape, algebra))
        return
    names = dict.fromkeys((*shape.names, *_keys_to_name(shape, algebra)))
    if len(names) > len(shape.fields):
        shape = replace(shape, fields=objects.fields_for(shape, names, algebra))

    key_classes = [] if shape.order else _key_classes(shape.rules, _ANY_MEMBER, algebra)
    is_map = any(keys.values is not None for keys, _ in key_classes)

    for case, unnamed_witness in _witness_cases(shape, algebra):
        required = frozenset(case.required)
        members = tuple(Member(name, case.by_name[name], name in required) for name in names)
        extras = _extras(case, _ANY_MEMBER, algebra)
        last: tuple[Extra, ...] = ()
        if unnamed_witness is not None:
            last = _extras(case, unnamed_witness, algebra)
            if not last:
                continue
        yield ObjectForm(
            members,
            case.required,
            extras,
            last,
            case.min_properties,
            case.max_properties,
            is_map,
            conditions=_conditions(shape.conditions, members),
        )


def _can_keep_conditions(shape: terms.Object) -> bool:
    """The register cannot count members while it has a bit for each branch."""
    if shape.witnesses or shape.min_properties > len(shape.required):
        return False
    names = [name for condition in shape.conditions for name in _names_of(condition)]
    return shape.max_properties is None and len(set(names)) == len(names)


def _names_of(condition: terms.Condition) -> set[str]:
    return {name for branch in condition.branches for name in branch.names}


def _conditions(
    given: tuple[terms.Condition, ...], members: tuple[Member, ...]
) -> tuple[tuple[Branch, ...], ...]:
    if not given:
        return ()
    positions = {member.name: index for index, member in enumerate(members)}
    spans = {
        one: sorted(map(positions.__getitem__, _names_of(one))) for one in given if _names_of(one)
    }
    busy_until = dict.fromkeys(range(REGISTER_BITS), -1)  # the position of a member, for each bit
    laid_out = []
    for condition, span in sorted(spans.items(), key=itemgetter(1)):
        free = [bit for bit, position in busy_until.items() if position < span[0]]
        if len(free) < len(condition.branches):
            with blamed(condition.origin):
                raise refusal("unsupported", _TOO_MANY_OPEN_CONDITIONS)
        branches = []
        for branch, bit in zip(condition.branches, free, strict=False):
            busy_until[bit] = span[-1]
            branches.append(Branch(tuple(_within(branch, members[index]) for index in span), bit))
        laid_out.append(tuple(branches))
    return tuple(laid_out)


def _within(branch: terms.Object, member: Member) -> Member:
    value = both(member.value, branch.by_name.get(member.name, ANYTHING))
    return Member(member.name, value, member.required or member.name in branch.required)


def _keys_to_name(shape: terms.Object, algebra: Algebra) -> Iterator[str]:
    """Yield the keys that the schema lists, and those of a kind that could run out too soon."""
    for keys, _ in _key_classes(shape.rules, _ANY_MEMBER, algebra):
        if keys.values is not None:
            yield from keys.values
        elif shape.min_properties > 1:
            with blamed(shape.origin):
                yield from _all_if_fewer(keys, shape.min_properties + len(shape.names))
    for witness in shape.witnesses:
        for keys, _ in _key_classes(shape.rules, terms.Rule(witness.keys, witness.value), algebra):
            with blamed(witness.origin):
                yield from keys.values or _all_if_fewer(keys, FEW_KEYS)


def _all_if_fewer(keys: terms.String, count: int) -> list[str]:
    texts = examples.texts(keys, count)
    return texts if len(texts) < count else []


def _witness_cases(shape: terms.Object, algebra: Algebra) -> list[_Case]:
    """Decide for each witness whether it is a named member, or the one unnamed one."""
    if not shape.witnesses:
        return [_Case(shape, unnamed_witness=None)]
    cases = [_Case(replace(shape, witnesses=()), unnamed_witness=None)]
    for witness in shape.witnesses:
        can_be_unnamed = bool(_extras(shape, terms.Rule(witness.keys, witness.value), algebra))
        extended: list[_Case] = []
        with blamed(witness.origin):
            for case in cases:
                extended += _with_witness(case, witness, algebra, can_be_unnamed=can_be_unnamed)
        cases = list(dict.fromkeys(extended))
    return cases


def _with_witness(
    case: _Case, witness: terms.Witness, algebra: Algebra, *, can_be_unnamed: bool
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
        wanted = terms.Rule(witness.keys, witness.value)
        if case.unnamed_witness not in (None, wanted):
            raise refusal("unsupported", _NEEDS_TWO_UNNAMED_WITNESSES)
        cases.append(_Case(case.shape, wanted))
    return cases


def _extras(shape: terms.Object, within: terms.Rule, algebra: Algebra) -> tuple[Extra, ...]:
    """Return the unnamed members that the shape allows and whose key and value are `within`."""
    extras = []
    for keys, value in _key_classes(shape.rules, within, algebra):
        with blamed(keys.origin):
            unnamed_keys = strings.intersect(keys, strings.other_than(tuple(shape.by_name)))
            if not strings.is_empty(unnamed_keys):
                extras.append(Extra(unnamed_keys, value))
    return tuple(extras)


def _key_classes(
    rules: tuple[terms.Rule, ...], within: terms.Rule, algebra: Algebra
) -> list[Extra]:
    """Split the keys by which of the rules apply to them."""
    if _NO_MEMBER in rules:
        return []
    classes = {within: 0}  # each with the number of patterns that it matches
    is_crowded = sum(map(_is_pattern, rules)) > _FEW_PATTERNS
    for rule in sorted(rules, key=lambda rule: isinstance(rule.keys, terms.Not)):
        is_pattern = _is_pattern(rule)
        # With many patterns, a key may match only a few, or the classes would be all their sets.
        overlaps = sum(count > 1 for count in classes.values())
        max_count = 1 + (overlaps < _MAX_OVERLAPS) if is_crowded else len(rules)
        halves = {}
        for (keys, value), count in classes.items():
            if isinstance(rule.keys, terms.Not) and _is_plainly_in(keys, rule.keys.term, algebra):
                halves[terms.Rule(keys, value)] = count
                continue
            if not is_pattern or count < max_count:
                inside = terms.Rule(both(keys, rule.keys), both(value, rule.value))
                halves[inside] = count + is_pattern
            halves[terms.Rule(all_of((keys, negate(rule.keys))), value)] = count
        classes = {
            half: count
            for half, count in halves.items()
            if not algebra.is_unsatisfiable(half.value) and _strings_of(half.keys, algebra)
        }
    return [Extra(key, value) for keys, value in classes for key in _strings_of(keys, algebra)]


def _is_pattern(rule: terms.Rule) -> bool:
    return rule.keys is not ANYTHING and not isinstance(rule.keys, terms.Not)


def _is_plainly_in(keys: Term, patterns: Term, algebra: Algebra) -> bool:
    """Return whether all the keys are known to match one of the patterns, with no automaton."""
    alone = _strings_of(patterns, algebra)
    return all(
        any(terms.String(tests=(test,)) in alone for test in shape.tests)
        for shape in _strings_of(keys, algebra)
    )


def _strings_of(term: Term, algebra: Algebra) -> list[terms.String]:
    return [shape for shape in algebra.expand(term) if isinstance(shape, terms.String)]
