"""Find the branches of a `oneOf` that may share a value with a shape, without trying each.

Branches are indexed by their constants: their own, or those of the property that tells them apart.
So thousands of such branches take linear time.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby
from typing import TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.intent import Intended
from vllm_structured_plugin.compiler.schema.terms import Shape, Term

_Constants: TypeAlias = tuple[Hashable, ...]  # every value is one of these
_MAX_DEPTH = 16  # terms within a term in which constants are looked for; references may be cyclic


class Overlaps:
    def __init__(self, branches: list[list[Shape]]) -> None:
        """Each branch lies within the union of its shapes."""
        self._known_constants: dict[Term, _Constants | None] = {}
        objects = [
            shape for shapes in branches for shape in shapes if isinstance(shape, terms.Object)
        ]
        self._discriminator = self._best_discriminator(objects)
        # Each of these lists branches, in their order.
        self._of_type: defaultdict[type, list[int]] = defaultdict(list)
        self._without_constants: defaultdict[type, list[int]] = defaultdict(list)
        self._with_constant: defaultdict[tuple[type, Hashable], list[int]] = defaultdict(list)
        self._may_omit_discriminator: list[int] = []
        for branch, shapes in enumerate(branches):
            for shape in shapes:
                self._add(branch, shape)

    def of(self, shape: Shape) -> Iterator[int]:
        """Yield the branches that may overlap the shape, in order. Often the first few suffice."""
        kind = type(shape)
        constants = self._discriminating_constants(shape)
        if constants is None:
            lists = [self._of_type[kind]]
        else:
            spend(len(constants) // 4)
            lists = [self._with_constant.get((kind, constant), []) for constant in constants]
            lists.append(self._without_constants[kind])
            if self._may_omit(shape):
                lists.append(self._may_omit_discriminator)
        lists = [branches for branches in lists if branches]
        merged = lists[0] if len(lists) == 1 else heapq.merge(*lists)
        return (branch for branch, _ in groupby(merged))

    def _add(self, branch: int, shape: Shape) -> None:
        kind = type(shape)
        self._of_type[kind].append(branch)
        constants = self._discriminating_constants(shape)
        if constants is None:
            self._without_constants[kind].append(branch)
            return
        spend(1 + len(constants) // 4)
        for constant in constants:
            self._with_constant[kind, constant].append(branch)
        if self._may_omit(shape):
            self._may_omit_discriminator.append(branch)

    def _may_omit(self, shape: Shape) -> bool:
        return isinstance(shape, terms.Object) and self._discriminator not in shape.required

    def _discriminating_constants(self, shape: Shape) -> _Constants | None:
        if not isinstance(shape, terms.Object):
            return _of_scalar(shape)
        if self._discriminator is None or self._discriminator not in shape.by_name:
            return None
        return self._constants(shape.by_name[self._discriminator])

    def _best_discriminator(self, objects: list[terms.Object]) -> str | None:
        """Return the property whose constants differ among the most objects."""
        if len(objects) < 2:
            return None
        seen: defaultdict[str, set[_Constants]] = defaultdict(set)
        is_required: set[str] = set()
        for shape in objects:
            spend(len(shape.fields) // 4)
            is_required.update(shape.required)
            for name, value in shape.fields:
                if constants := self._constants(value):
                    seen[name].add(constants)
        return max(seen, key=lambda name: (len(seen[name]), name in is_required), default=None)

    def _constants(self, term: Term, depth: int = 0) -> _Constants | None:
        """Return the term's values if it plainly lists them, and otherwise None."""
        if term not in self._known_constants:
            self._known_constants[term] = None
            if depth < _MAX_DEPTH:
                self._known_constants[term] = self._find_constants(term, depth + 1)
        return self._known_constants[term]

    def _find_constants(self, term: Term, depth: int) -> _Constants | None:
        if isinstance(term, terms.Shapes):
            return _joined(map(_of_scalar, term.shapes))
        if isinstance(term, Intended):
            return self._constants(term.term, depth)
        if isinstance(term, terms.Approximation):
            return self._constants(term.over, depth)
        if isinstance(term, terms.Deferred):
            with blamed(term.origin):
                return self._constants(term.term, depth)
        if isinstance(term, terms.AnyOf):
            return _joined(self._constants(part, depth) for part in term.parts)
        if isinstance(term, terms.AllOf):
            listed = (self._constants(part, depth) for part in term.parts)
            return min((found for found in listed if found is not None), key=len, default=None)
        return None


def _of_scalar(shape: Shape) -> _Constants | None:
    """Return a scalar's constants. To Python true is 1, which at worst adds a false overlap."""
    if isinstance(shape, terms.String | terms.Boolean):
        return shape.values
    if isinstance(shape, terms.Number) and shape.low and shape.low == shape.high:
        return (shape.low.value,)
    return (None,) if isinstance(shape, terms.Null) else None


def _joined(groups: Iterable[_Constants | None]) -> _Constants | None:
    constants: list[Hashable] = []
    for group in groups:
        if group is None:
            return None
        constants += group
    spend(len(constants) // 4)
    return tuple(constants)
