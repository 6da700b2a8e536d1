"""Turn shapes into forms, which say in what order their parts are written."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import arrays, numbers, strings
from vllm_structured_plugin.compiler.schema.algebra.expansion import Algebra
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.lexical import multiples, numerals
from vllm_structured_plugin.compiler.schema.plan import examples, object_layout
from vllm_structured_plugin.compiler.schema.plan.forms import Form, ListForm, Literals, SetForm
from vllm_structured_plugin.compiler.schema.terms import Shape
from vllm_structured_plugin.program.instructions import REGISTER_BITS

_MAX_UNIQUE_ITEMS = REGISTER_BITS  # a thread's register has one bit for each
# To recognise multiples takes a state for each remainder, so those of a large step are listed.
_LARGE_STEP = 100
_MAX_LISTED_MULTIPLES = 4096


def forms(shapes: Iterable[Shape], algebra: Algebra) -> list[Form]:
    """Return the forms of the shapes. All their literals share one form."""
    found: list[Form] = []
    literals: list[str] = []
    for shape in shapes:
        if isinstance(shape, terms.Array):
            found.append(_array(shape, algebra))
        elif isinstance(shape, terms.Object):
            found.extend(object_layout.forms(shape, algebra))
        elif (texts := _literals(shape)) is not None:
            literals.extend(texts)
        else:
            assert isinstance(shape, terms.String | terms.Number)
            _check_automaton(shape)
            found.append(shape)
    if literals:
        found.append(Literals(tuple(dict.fromkeys(literals))))
    return found


def _array(shape: terms.Array, algebra: Algebra) -> Form:
    if shape.unique and shape.may_have_two_items and not shape.prefix and not shape.contains:
        texts = _small_set(algebra.as_intended(shape.rest).shapes)
        if texts is not None:
            limit = len(texts) if shape.max_length is None else shape.max_length
            return SetForm(texts, shape.min_length, min(limit, len(texts)))
    return ListForm(arrays.sequences(shape), shape)


def _small_set(shapes: Iterable[Shape]) -> tuple[str, ...] | None:
    """Return one spelling of each value of the shapes, if a SetForm can hold them all."""
    groups = [_spellings(shape, _MAX_UNIQUE_ITEMS) for shape in shapes]
    texts: dict[str, None] = {}
    for group in groups:
        if group is None:
            return None
        texts.update(dict.fromkeys(group))
    return tuple(texts) if len(texts) <= _MAX_UNIQUE_ITEMS else None


def _literals(shape: Shape) -> list[str] | None:
    """Return the texts of a shape that is better listed than recognised by an automaton."""
    if isinstance(shape, terms.Number) and multiples.is_beyond_register(shape):
        return examples.numerals_of(shape, _MAX_LISTED_MULTIPLES)
    if isinstance(shape, terms.Number) and shape.is_integer:
        has_large_step = shape.step is not None and shape.step > _LARGE_STEP
        return _spellings(shape, _MAX_LISTED_MULTIPLES if has_large_step else 1)
    texts = _spellings(shape, max_numbers=1)
    if isinstance(shape, terms.Number) and texts:
        (text,) = texts
        double = float(text)
        if math.isfinite(double) and numbers.exact(double) == Fraction(text):
            return [text, repr(double)]  # also as json.dumps writes it: 1.0, 1e-05
    return texts


def _spellings(shape: Shape, max_numbers: int) -> list[str] | None:
    """Return the shape's values as JSON, if they are few or were listed."""
    if isinstance(shape, terms.Null):
        return ["null"]
    if isinstance(shape, terms.Boolean | terms.String) and shape.values is not None:
        return list(map(examples.as_json, shape.values))
    if isinstance(shape, terms.Number):
        values = numbers.members(shape, max_numbers)
        if values is not None:
            return [numerals.spell(value) for value in values]
    return None


def _check_automaton(shape: terms.String | terms.Number) -> None:
    """Build the automaton now, while a refusal can name its keyword. `emit` finds it cached."""
    if isinstance(shape, terms.String) and not shape.tests and not shape.min_length:
        return
    with blamed(shape.origin):
        if isinstance(shape, terms.String):
            if strings.expression(shape) is None:
                strings.language(shape)
        elif not _has_numerals(shape):
            reason = "allows only numbers that a double cannot hold. Widen the range."
            raise refusal("unsupported", reason)


def _has_numerals(shape: terms.Number) -> bool:
    if multiples.is_large(shape):
        return any(multiples.patterns(numerals.for_integers(shape)))
    return not numerals.language(shape).is_empty()
