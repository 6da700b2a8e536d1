"""Build terms with and, or and not, simplifying where that is free.

Combinations are interned: the same parts give the same object. A recursive schema therefore comes
back to a term that has been expanded before, which is how its expansion ends.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar
from weakref import WeakValueDictionary

from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Shape, Term

_Content = TypeVar("_Content", bound=Hashable)

_interned: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def one_of_shapes(*shapes: Shape) -> Term:
    # This is not interned, since refusals must tell equal shapes at different locations apart.
    return terms.Shapes(shapes) if shapes else NOTHING


def if_same_type(shape: Shape) -> Term:
    """Return a term that also lets all values of other types pass, as most keywords do."""
    shapes = (shape if type(other) is type(shape) else other for other in terms.EVERY_SHAPE)
    return terms.Shapes(tuple(shapes))


def negate(term: Term) -> Term:
    if term is ANYTHING:
        return NOTHING
    if term is NOTHING:
        return ANYTHING
    if isinstance(term, terms.Not):
        return term.term
    return _intern(terms.Not, term)


def all_of(operands: Iterable[Term]) -> Term:
    parts = _flattened(terms.AllOf, operands)
    if NOTHING in parts:
        return NOTHING
    for part in parts:
        if isinstance(part, terms.Not) and part.term in parts:
            return NOTHING
    return _combined(terms.AllOf, tuple(parts), if_empty=ANYTHING)


def any_of(operands: Iterable[Term]) -> Term:
    parts = _flattened(terms.AnyOf, operands)
    if ANYTHING in parts:
        return ANYTHING
    return _combined(terms.AnyOf, tuple(parts), if_empty=NOTHING)


def both(left: Term, right: Term) -> Term:
    """Return `all_of` two terms, with fast paths for the commonest cases."""
    if left is ANYTHING or left is right:
        return right
    if right is ANYTHING:
        return left
    return all_of((left, right))


def _flattened(kind: type[terms.AllOf | terms.AnyOf], operands: Iterable[Term]) -> dict[Term, None]:
    """Return an ordered set of the terms, with those of that kind replaced by their parts."""
    parts: dict[Term, None] = {}
    for term in operands:
        if isinstance(term, kind):
            parts.update(dict.fromkeys(term.parts))
        else:
            parts[term] = None
    return parts


def _combined(
    kind: type[terms.AllOf | terms.AnyOf], parts: tuple[Term, ...], *, if_empty: Term
) -> Term:
    if len(parts) > 1:
        return _intern(kind, parts)
    return parts[0] if parts else if_empty


def _intern(kind: Callable[[_Content], Term], content: _Content) -> Term:
    return _interned.setdefault((kind, content), kind(content))
