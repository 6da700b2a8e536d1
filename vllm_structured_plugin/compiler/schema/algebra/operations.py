"""Set operations on shapes of any type. Each is handed on to the file for that type."""

from __future__ import annotations

from collections.abc import Iterable

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import arrays, numbers, objects, strings
from vllm_structured_plugin.compiler.schema.algebra.objects import Judge
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, blamed
from vllm_structured_plugin.compiler.schema.terms import Shape

_WHOLE_TYPE = {type(shape): shape for shape in terms.EVERY_SHAPE}


def intersect(left: Shape, right: Shape, judge: Judge) -> Shape | None:
    """None if the two plainly share no value."""
    if type(left) is not type(right):
        return None
    spend(2)
    whole_type = _WHOLE_TYPE[type(left)]
    shape: Shape
    if left is whole_type or left == whole_type:
        shape = right
    elif right is whole_type or right == whole_type:
        shape = left
    elif isinstance(left, terms.Boolean) and isinstance(right, terms.Boolean):
        shape = terms.Boolean(tuple(value for value in left.values if value in right.values))
    elif isinstance(left, terms.Number) and isinstance(right, terms.Number):
        shape = numbers.intersect(left, right)
    elif isinstance(left, terms.String) and isinstance(right, terms.String):
        with blamed(left.origin or right.origin):
            shape = strings.intersect(left, right)
    elif isinstance(left, terms.Array) and isinstance(right, terms.Array):
        shape = arrays.intersect(left, right)
    else:
        assert isinstance(left, terms.Object) and isinstance(right, terms.Object)
        shape = objects.intersect(left, right, judge)
    return None if is_empty(shape, judge) else shape


def subtract(shape: Shape, other: Shape, origin: Origin | None, judge: Judge) -> list[Shape]:
    """The values of `shape` that are not in `other`. `origin` is the keyword that negates."""
    pieces = (intersect(shape, piece, judge) for piece in _complement(other, shape, origin))
    return [piece for piece in pieces if piece is not None]


def is_empty(shape: Shape, judge: Judge) -> bool:
    """True is certain. After False, `pruning` may still find that an array or object is empty."""
    if isinstance(shape, terms.Boolean):
        return not shape.values
    if isinstance(shape, terms.Number):
        return numbers.is_empty(shape)
    if isinstance(shape, terms.String):
        if not shape.tests:  # then nothing can be refused
            return strings.is_empty(shape)
        with blamed(shape.origin):
            return strings.is_empty(shape)
    if isinstance(shape, terms.Array):
        return arrays.is_empty(shape, judge.is_void)
    if isinstance(shape, terms.Object):
        return objects.is_empty(shape, judge)
    return False


def _complement(shape: Shape, within: Shape, origin: Origin | None) -> Iterable[Shape]:
    """Shapes that together hold every other value of the same type, at least those `within`."""
    if isinstance(shape, terms.Boolean):
        return [terms.Boolean(tuple(value for value in (True, False) if value not in shape.values))]
    if isinstance(shape, terms.Number):
        return numbers.complement(shape)
    if isinstance(shape, terms.String):
        return strings.complement(shape)
    if isinstance(shape, terms.Array):
        assert isinstance(within, terms.Array)
        return arrays.complement(shape, within, origin)
    if isinstance(shape, terms.Object):
        return objects.complement(shape, origin)
    return []  # there is only one null
