"""Apply many choices to an object, such as those of `if` and `dependentRequired`.

Their product would have a shape for each combination. So choices that share no key stay apart, as
the object's `conditions`. And where many test one key, each value of that key is a case of its own,
in which most of them are decided.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex.graph import breadth_first
from vllm_structured_plugin.compiler.schema import logic, terms
from vllm_structured_plugin.compiler.schema.algebra import objects, operations
from vllm_structured_plugin.compiler.schema.algebra.objects import Oracle
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.intent import NO_INTENT, Intent
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Object, Shape, Term

# Every alternative stays alive while an output is matched, so their number bounds a mask's cost.
MAX_ALTERNATIVES = 2048
# So many are multiplied out, since an object with conditions must have its keys in their order.
FEW_ALTERNATIVES = 256

_MAX_BRANCHES = 8  # of a condition; each takes a bit of the register
_MIN_TESTS = 3  # of one key, for its values to become cases


class Option(NamedTuple):
    shape: Object
    intent: Intent = NO_INTENT


Choice: TypeAlias = Sequence[Option]
# For each key that has been split into cases: a value that stands for this case, or None for any
# that no choice lists.
_Cases: TypeAlias = Mapping[str, Shape | None]


def check_width(alternatives: int) -> None:
    if alternatives > MAX_ALTERNATIVES:
        reason = (
            f"expands to more than {MAX_ALTERNATIVES:,} alternatives. Give the branches a "
            'required "const" property that tells them apart, or combine fewer conditions.'
        )
        raise refusal("unsupported", reason)


def multiplied(options: Choice, choices: Iterable[Choice], oracle: Oracle) -> list[Option]:
    product = list(options)
    for choice in choices:
        pairs = ((left, right) for left in product for right in choice)
        found: dict[Option, None] = {}
        for left, right in pairs:
            shape = operations.intersect(left.shape, right.shape, oracle)
            if isinstance(shape, Object):
                found[Option(shape, left.intent.join(right.intent))] = None
                check_width(len(found))
        product = list(found)
    return product


class Chooser:
    def __init__(
        self,
        oracle: Oracle,
        constants: Callable[[Term], frozenset[Shape] | None],
        origin: Origin | None,
        *,
        narrows: bool,
    ) -> None:
        """`constants` lists a term's values, if it is a `const` or an `enum` of scalars."""
        self._oracle = oracle
        self._constants = constants
        self._origin = origin
        self._narrows = narrows

    def apply(self, base: Option, choices: Sequence[Choice]) -> list[Option]:
        on_named_keys = [_merged(choice) for choice in choices if _is_on_named_keys(choice)]
        others = [choice for choice in choices if not _is_on_named_keys(choice)]
        bases = multiplied([base], others, self._oracle)
        return [found for one in bases for found in self._applied(one, on_named_keys, {})]

    def _applied(self, base: Option, choices: Sequence[Choice], cases: _Cases) -> list[Option]:
        while True:
            spend(len(choices) // 4)
            left = [self._undecided(choice, base.shape, cases) for choice in choices]
            choices = [choice for choice in left if len(choice) > 1]
            if len(choices) == len(left):
                break
            decided = dict.fromkeys(choice for choice in left if len(choice) <= 1)
            bases = multiplied([base], decided, self._oracle)
            if not bases:
                return []
            (base,) = bases
        groups = [self._of_group(base, group, cases) for group in _by_shared_keys(choices)]
        if math.prod(map(len, groups)) <= FEW_ALTERNATIVES:
            return multiplied([base], groups, self._oracle)
        base = self._with_conditions(base, [group for group in groups if _is_condition(group)])
        others = (group for group in groups if not _is_condition(group))
        return multiplied([base], others, self._oracle)

    def _undecided(self, choice: Choice, base: Object, cases: _Cases) -> tuple[Option, ...]:
        """Return the options that may still hold, without what the base already ensures."""
        options = []
        for shape, intent in choice:
            fields = []
            for name, value in shape.fields:
                holds = self._holds(value, cases[name]) if name in cases else None
                if base.by_name.get(name) is NOTHING:
                    holds = name not in shape.required
                elif value is NOTHING and name in base.required:
                    holds = False
                if holds is False:
                    break
                if holds is None:
                    fields.append(terms.Field(name, value))
            else:
                required = tuple(name for name in shape.required if name not in base.required)
                if not any(base.by_name.get(name) is NOTHING for name in required):
                    order = tuple(name for name in shape.order if name not in cases)
                    options.append(Option(Object(tuple(fields), (), required, order), intent))
        return tuple(options)

    def _holds(self, term: Term, value: Shape | None) -> bool | None:
        """Return whether the term has the value of a case, or None if that is not plain."""
        if term is ANYTHING:
            return True
        listed = self._constants(_tested(term))
        return None if listed is None else (value in listed) != isinstance(term, terms.Not)

    def _of_group(self, base: Option, group: Sequence[Choice], cases: _Cases) -> list[Option]:
        """Return the ways to satisfy choices that share keys."""
        tests = Counter(name for choice in group for name in _names(choice))
        shape = base.shape
        # The base's rules would also bind its other keys, so only their effect on these is kept.
        named = [field for field in shape.fields if field.name in tests]
        others = [name for name in tests if shape.rules and name not in shape.by_name]
        ruled = objects.fields_for(shape, others, self._oracle)
        start = Object(
            fields=(*named, *(field for field in ruled if field.value is not ANYTHING)),
            required=tuple(name for name in shape.required if name in tests),
        )
        own = [Option(start, base.intent)]
        key = max(tests, key=lambda name: 0 if name in cases else tests[name], default=None)
        if key is None or key in cases or tests[key] < _MIN_TESTS:
            return multiplied(own, group, self._oracle)
        options: list[Option] = []
        for case, value in self._cases(key, group):
            for narrowed in multiplied(own, [[Option(case)]], self._oracle):
                options += self._applied(narrowed, group, {**cases, key: value})
            check_width(len(options))
        return options

    def _cases(self, key: str, group: Sequence[Choice]) -> Iterator[tuple[Object, Shape | None]]:
        """Yield one case for the values that pass the same tests, and one for a missing key."""
        values = (shape.by_name.get(key, ANYTHING) for choice in group for shape, _ in choice)
        passed: dict[Shape, list[int]] = {}
        for index, term in enumerate(dict.fromkeys(map(_tested, values))):
            for value in sorted(self._constants(term) or (), key=repr):
                passed.setdefault(value, []).append(index)
        alike: dict[tuple[int, ...], list[Shape]] = {}
        for value, indices in passed.items():
            alike.setdefault(tuple(indices), []).append(value)
        for shapes in alike.values():
            yield objects.having(key, logic.one_of_shapes(*shapes)), shapes[0]
        texts = tuple(
            text for one in passed if isinstance(one, terms.String) for text in one.values or ()
        )
        scalars = (value for value in passed if not isinstance(value, terms.String))
        listed = logic.one_of_shapes(*[terms.String(values=texts)] * bool(texts), *scalars)
        yield objects.having(key, logic.negate(listed)), None
        yield Object(fields=(terms.Field(key, NOTHING),)), None

    def _with_conditions(self, base: Option, choices: Sequence[Choice]) -> Option:
        shape, intent = base
        listed = {*shape.names, *intent.names}
        conditions = []
        for choice in choices:
            branches = []
            for branch, own in choice:
                # In a closed object, a key that only another branch lists cannot come.
                unlisted = _names(choice).keys() - listed - {*branch.names, *own.names}
                if self._narrows and intent.closes:
                    absent = (terms.Field(name, NOTHING) for name in sorted(unlisted))
                    branch = replace(branch, fields=(*branch.fields, *absent))
                branches.append(branch)
            conditions.append(terms.Condition(tuple(branches), self._origin))
        names = dict.fromkeys(shape.by_name)
        for choice in choices:
            names |= _names(choice)
        fields = objects.fields_for(shape, names, self._oracle)
        return Option(replace(shape, fields=fields, conditions=tuple(conditions)), intent)


def _tested(term: Term) -> Term:
    return term.term if isinstance(term, terms.Not) else term


def _names(choice: Choice) -> dict[str, None]:
    return {name: None for option in choice for name in option.shape.names}


def _is_on_named_keys(choice: Choice) -> bool:
    return not any(
        shape.rules
        or shape.witnesses
        or shape.conditions
        or shape.min_properties
        or shape.max_properties is not None
        for shape, _ in choice
    )


def _is_condition(choice: Choice) -> bool:
    return 1 < len(choice) <= _MAX_BRANCHES and not any(shape.conditions for shape, _ in choice)


def _merged(choice: Choice) -> Choice:
    """Merge the options that are about one and the same key, as "it is missing, or is not 1"."""
    options: dict[object, Option] = {}
    for option in choice:
        key = option.shape.names if len(option.shape.names) == 1 else option
        if (earlier := options.get(key)) and earlier != option:
            shapes = earlier.shape, option.shape
            (name,) = option.shape.names
            value = logic.any_of(shape.by_name.get(name, ANYTHING) for shape in shapes)
            required = (name,) if all(shape.required for shape in shapes) else ()
            merged = Object((terms.Field(name, value),), required=required)
            option = Option(merged, earlier.intent.join(option.intent))
        options[key] = option
    return list(options.values())


def _by_shared_keys(choices: Sequence[Choice]) -> Iterator[list[Choice]]:
    links: dict[int | str, list[int | str]] = {}  # between the choices' indices and their keys
    for index, choice in enumerate(choices):
        links[index] = list(_names(choice))
        for name in links[index]:
            links.setdefault(name, []).append(index)
    seen: set[int | str] = set()
    for index in range(len(choices)):
        if index not in seen:
            start: list[int | str] = [index]
            reached = breadth_first(start, links.__getitem__)
            seen.update(reached)
            yield [choices[one] for one in sorted(one for one in reached if isinstance(one, int))]
