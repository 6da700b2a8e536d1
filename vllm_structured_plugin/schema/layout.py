"""The *layout*: turns shapes into forms, which say in what order their parts are written.

A shape can ask for more than an automaton can check as it reads, such as that no two items are
equal. This is where that is refused.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from fractions import Fraction

from vllm_structured_plugin.errors import Problem, refusal
from vllm_structured_plugin.program.instructions import REGISTER_BITS
from vllm_structured_plugin.schema import arrays, numbers, numerals, object_layout, strings
from vllm_structured_plugin.schema.algebra import Algebra
from vllm_structured_plugin.schema.blame import Problems, blamed
from vllm_structured_plugin.schema.forms import Form, ListForm, Literals, SetForm
from vllm_structured_plugin.schema.terms import Array, Boolean, Null, Number, Object, Shape, String

_MOST_UNIQUE_ITEMS = REGISTER_BITS  # a thread's register has one bit for each
_CANNOT_KEEP_UNIQUE = Problem(
    "unsupported",
    f"is enforced only where all items come from one set of up to {_MOST_UNIQUE_ITEMS} plain "
    'values (enum, const, boolean, a small integer range) and there is no "contains". Remove it, '
    "or list the allowed items.",
)
# To recognise multiples takes a state for each remainder, so those of a large step are listed.
_LARGE_STEP = 100
_MOST_LISTED_MULTIPLES = 4096
_as_json = json.JSONEncoder(ensure_ascii=False).encode  # `dumps` would make one for each value


class Layout:
    def __init__(self, algebra: Algebra, problems: Problems) -> None:
        self._algebra = algebra
        self._problems = problems

    def forms(self, shapes: Iterable[Shape]) -> list[Form]:
        """The literals of all the shapes share one form."""
        forms: list[Form] = []
        literals: list[str] = []
        for shape in shapes:
            if isinstance(shape, Array):
                forms.append(self._array(shape))
            elif isinstance(shape, Object):
                forms.extend(object_layout.forms(shape, self._algebra))
            elif (texts := _literals(shape)) is not None:
                literals.extend(texts)
            else:
                assert isinstance(shape, String | Number)
                _check_automaton(shape)
                forms.append(shape)
        if literals:
            forms.append(Literals(tuple(dict.fromkeys(literals))))
        return forms

    def _array(self, shape: Array) -> Form:
        if shape.unique and shape.may_have_two_items:
            items = self._algebra.expand(shape.rest)
            texts = _small_set(items)
            if texts is not None and not shape.prefix and not shape.contains:
                longest = len(texts) if shape.longest is None else min(shape.longest, len(texts))
                return SetForm(texts, shape.shortest, longest)
            if items or len(shape.prefix) > 1:  # otherwise there is never a second item
                # A list is the form without `uniqueItems`, so no other attempt is needed.
                self._problems[shape.unique] = _CANNOT_KEEP_UNIQUE
        return ListForm(arrays.sequences(shape), shape)


def _small_set(shapes: Iterable[Shape]) -> tuple[str, ...] | None:
    """One spelling of each value of the shapes, if a SetForm can hold them all."""
    groups = [_spellings(shape, _MOST_UNIQUE_ITEMS) for shape in shapes]
    texts: dict[str, None] = {}
    for group in groups:
        if group is None:
            return None
        texts.update(dict.fromkeys(group))
    return tuple(texts) if len(texts) <= _MOST_UNIQUE_ITEMS else None


def _literals(shape: Shape) -> list[str] | None:
    """The texts of a shape that is better listed than recognised by an automaton."""
    if isinstance(shape, Number) and shape.whole:
        has_large_step = shape.step is not None and shape.step > _LARGE_STEP
        return _spellings(shape, _MOST_LISTED_MULTIPLES if has_large_step else 1)
    texts = _spellings(shape, most_numbers=1)
    if isinstance(shape, Number) and texts:
        (text,) = texts
        double = float(text)
        if math.isfinite(double) and numbers.exact(double) == Fraction(text):
            return [text, repr(double)]  # also as json.dumps writes it: 1.0, 1e-05
    return texts


def _spellings(shape: Shape, most_numbers: int) -> list[str] | None:
    """The shape's values as JSON, if they are few or were listed."""
    if isinstance(shape, Null):
        return ["null"]
    if isinstance(shape, Boolean | String) and shape.values is not None:
        return list(map(_as_json, shape.values))
    if isinstance(shape, Number):
        values = numbers.members(shape, most_numbers)
        if values is not None:
            return [numerals.spell(value) for value in values]
    return None


def _check_automaton(shape: String | Number) -> None:
    """Build it here, where a refusal can still name its keyword. `codegen` finds it cached."""
    if isinstance(shape, String) and not shape.tests and not shape.shortest:
        return
    with blamed(shape.origin):
        if isinstance(shape, String):
            if strings.expression(shape) is None:
                strings.language(shape)
        elif numerals.language(shape).is_empty():
            reason = "allows only numbers that a double cannot hold. Widen the range."
            raise refusal("unsupported", reason)
