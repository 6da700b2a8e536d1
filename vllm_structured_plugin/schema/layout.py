"""Lays shapes out as forms, which say in what order their parts are written."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

from vllm_structured_plugin.errors import Problem, refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema import arrays, numbers, numerals, objects, strings
from vllm_structured_plugin.schema.algebra import Algebra
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.forms import (
    Extra,
    Form,
    ListForm,
    Literals,
    Member,
    ObjectForm,
    SetForm,
)
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    Array,
    Boolean,
    Null,
    Number,
    Object,
    Origin,
    Rule,
    Shape,
    String,
    TextTest,
    all_of,
    both,
    negate,
    tighter,
)

MOST_UNIQUE_ITEMS = 62  # one bit each, in a thread's register
_NOT_FINITE = Problem(
    "unsupported",
    f"is enforced only where all items come from one set of up to {MOST_UNIQUE_ITEMS} plain values "
    '(enum, const, boolean, a small integer range) and there is no "contains". Remove it, or list '
    "the allowed items.",
)
_UNCOUNTABLE = (
    "needs two or more keys that the schema does not name, and those cannot be kept distinct. "
    'List the keys under "required", or set "additionalProperties" to false.'
)


class Layout:
    def __init__(self, algebra: Algebra, problems: dict[Origin, Problem]) -> None:
        self._algebra = algebra
        self._problems = problems

    def forms(self, shapes: Iterable[Shape]) -> list[Form]:
        forms: list[Form] = []
        literals: list[str] = []
        for shape in shapes:
            if isinstance(shape, Array):
                forms.append(self._array(shape))
            elif isinstance(shape, Object):
                forms.extend(self._objects(shape))
            elif (texts := _spellings(shape, at_most=_most_listed(shape))) is not None:
                literals.extend(texts)
                if isinstance(shape, Number) and not shape.whole:
                    double = float(texts[0])  # also as json.dumps writes it: 1.0, 1e-05
                    if math.isfinite(double) and numbers.exact(double) == Fraction(texts[0]):
                        literals.append(repr(double))
            else:
                assert isinstance(shape, String | Number)
                _check_spelling(shape)
                forms.append(shape)
        return [*forms, Literals(tuple(dict.fromkeys(literals)))] if literals else forms

    def _array(self, shape: Array) -> Form:
        if shape.unique and tighter(shape.longest, 2) == 2:
            shapes = self._algebra.expand(shape.rest)
            groups = [_spellings(item, MOST_UNIQUE_ITEMS) for item in shapes]
            texts = tuple(dict.fromkeys(text for group in groups for text in group or ()))
            if not (shape.prefix or shape.contains or None in groups or texts[MOST_UNIQUE_ITEMS:]):
                return SetForm(texts, shape.shortest, tighter(shape.longest, len(texts)) or 0)
            if shapes or len(shape.prefix) > 1:
                self._problems[shape.unique] = _NOT_FINITE
        return ListForm(arrays.sequences(shape), shape)

    def _objects(self, shape: Object) -> Iterator[ObjectForm]:
        algebra = self._algebra
        # Keys from a finite set are as good as named, and named keys cannot repeat.
        listed = (name for key, _ in self._classes(shape.rules) for name in key.values or ())
        names = dict.fromkeys((*shape.names, *listed))
        shape = replace(
            shape, fields=tuple((n, objects.value_of(shape, n, algebra)) for n in names)
        )
        for settled, unnamed in self._settle_witnesses(shape):
            required = frozenset(settled.required)
            members = tuple(Member(n, settled.by_name[n], n in required) for n in names)
            extras = self._extras(settled, Rule(ANYTHING, ANYTHING))
            last = self._extras(settled, unnamed[0]) if unnamed else ()
            if unnamed and not last:
                continue
            if extras and settled.fewest > len(required) + 1:
                with blamed(settled.origin):
                    raise refusal("unsupported", _UNCOUNTABLE)
            yield ObjectForm(members, settled.required, extras, last, settled.fewest, settled.most)

    def _settle_witnesses(self, shape: Object) -> list[tuple[Object, tuple[Rule, ...]]]:
        """Decide for each witness whether it is a named member, or the one unnamed one."""
        algebra = self._algebra
        cases: list[tuple[Object, tuple[Rule, ...]]] = [(replace(shape, witnesses=()), ())]
        for witness in shape.witnesses:
            wanted = Rule(witness.keys, witness.value)
            can_be_unnamed = bool(self._extras(shape, wanted))
            settled = []
            with blamed(witness.origin):
                for case, unnamed in cases:
                    names = objects.named_witnesses(case, witness, algebra)
                    named = [
                        objects.intersect(case, objects.having(name, witness.value), algebra)
                        for name in names
                    ]
                    spend(50 * len(named))
                    if case in named:
                        settled.append((case, unnamed))
                        continue
                    settled.extend((option, unnamed) for option in named)
                    if can_be_unnamed and unnamed not in ((), (wanted,)):
                        reason = (
                            "has branches that differ only in properties that they do not name. "
                            'Use "anyOf", or give each branch a required property of its own.'
                        )
                        raise refusal("unsupported", reason)
                    if can_be_unnamed:
                        settled.append((case, (wanted,)))
            cases = list(dict.fromkeys(settled))
        return cases

    def _extras(self, shape: Object, within: Rule) -> tuple[Extra, ...]:
        names = tuple(shape.by_name)
        unnamed = String(tests=(TextTest("among", names, wanted=False),) if names else ())
        extras = []
        for key, value in self._classes(shape.rules, within):
            with blamed(key.origin):
                key = strings.intersect(key, unnamed)
                if not strings.is_empty(key):
                    extras.append(Extra(key, value))
        return tuple(extras)

    def _classes(self, rules: tuple[Rule, ...], within: Rule | None = None) -> list[Extra]:
        """Split all keys by which of the rules apply to them."""
        classes = [within or Rule(ANYTHING, ANYTHING)]
        for rule in rules:
            halves = (
                half
                for keys, value in classes
                for half in (
                    Rule(both(keys, rule.keys), both(value, rule.value)),
                    Rule(all_of((keys, negate(rule.keys))), value),
                )
            )
            classes = [h for h in halves if not self._algebra.is_void(h.value) and self._keys(h)]
        return [Extra(key, rule.value) for rule in classes for key in self._keys(rule)]

    def _keys(self, rule: Rule) -> list[String]:
        return [shape for shape in self._algebra.expand(rule.keys) if isinstance(shape, String)]


def _most_listed(shape: Shape) -> int:
    """A few multiples of a large step are cheaper to list than to recognise."""
    return 4096 if isinstance(shape, Number) and shape.whole and (shape.step or 0) > 100 else 1


def _spellings(shape: Shape, at_most: int) -> list[str] | None:
    """The shape's values as JSON, if they are few or were listed."""
    if isinstance(shape, Null):
        return ["null"]
    if isinstance(shape, Boolean | String) and shape.values is not None:
        return [json.dumps(value, ensure_ascii=False) for value in shape.values]
    if isinstance(shape, Number) and (values := numbers.members(shape, at_most)) is not None:
        return [numerals.spell(value) for value in values]
    return None


def _check_spelling(shape: String | Number) -> None:
    """Build the automaton now, while a refusal can still name its keyword."""
    with blamed(shape.origin):
        texts = strings.language(shape) if isinstance(shape, String) else numerals.language(shape)
        if not texts.dfa.has_path(texts.longest):
            reason = "allows only numbers that a double cannot hold. Widen the range."
            raise refusal("unsupported", reason)
