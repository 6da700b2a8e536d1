"""Dispatch each set operation on shapes to the module for their type."""

from __future__ import annotations

from collections.abc import Iterable

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import arrays, numbers, objects, strings
from vllm_structured_plugin.compiler.schema.algebra.objects import Oracle
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, blamed
from vllm_structured_plugin.compiler.schema.terms import Shape

_WHOLE_TYPE = {type(shape): shape for shape in terms.EVERY_SHAPE}


def intersect(left: Shape, right: Shape, oracle: Oracle) -> Shape | None:
    """Return the intersection, or None if it is plainly empty."""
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
        if objects.differ_in_a_required_key(left, right, oracle):
            return None
        shape = objects.intersect(left, right, oracle)
    return None if is_empty(shape, oracle) else shape


def subtract(shape: Shape, other: Shape, origin: Origin | None, oracle: Oracle) -> list[Shape]:
    """Return the values of `shape` that are not in `other`. `origin` is the negating keyword."""
    pieces = (intersect(shape, piece, oracle) for piece in _complement(other, shape, origin))
    return [piece for piece in pieces if piece is not None]


def is_empty(shape: Shape, oracle: Oracle) -> bool:
    """Return True if the shape is plainly empty. `pruning` finds more empty arrays and objects."""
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
        return arrays.is_empty(shape, oracle.is_unsatisfiable)
    if isinstance(shape, terms.Object):
        return objects.is_empty(shape, oracle)
    return False


def constants(shapes: Iterable[Shape]) -> frozenset[Shape] | None:
    """Return a shape for each value, if the shapes list all of theirs and those are scalars."""
    found: list[Shape] = []
    for shape in shapes:
        match shape:
            case terms.String(values=tuple(texts)):
                found += (terms.String(values=(text,)) for text in texts)
            case terms.Boolean(values):
                found += (terms.Boolean((value,)) for value in values)
            case terms.Number(terms.Bound(value, False) as low, high) if low == high:
                found.append(terms.Number(low, low, is_integer=value.denominator == 1))
            case terms.Null():
                found.append(shape)
            case _:
                return None
    spend(len(found) // 4)
    return frozenset(found)


def _complement(shape: Shape, within: Shape, origin: Origin | None) -> Iterable[Shape]:
    """Return shapes that hold every other value of the same type, at least those `within`."""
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
