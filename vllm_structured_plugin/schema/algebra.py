"""Expands a term into a union of shapes, by intersection, union and complement."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vllm_structured_plugin.constraint import Change
from vllm_structured_plugin.errors import over_limit, refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema import arrays, numbers, objects, strings
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.intent import narrowings
from vllm_structured_plugin.schema.keywords import REFERENCES
from vllm_structured_plugin.schema.terms import (
    EVERY_SHAPE,
    NO_INTENT,
    UNKNOWN,
    AllOf,
    AnyOf,
    Array,
    Boolean,
    Deferred,
    Intended,
    Intent,
    Not,
    Number,
    Object,
    Origin,
    Shape,
    Shapes,
    String,
    Term,
    negate,
)

# Every alternative stays alive while an output is matched, so their number bounds a mask's cost.
MOST_ALTERNATIVES = 2048


class _Candidate(NamedTuple):
    """A shape, less some terms. They are subtracted last, when most have become disjoint."""

    shape: Shape
    minus: tuple[tuple[Term, Origin | None], ...] = ()
    intent: Intent = NO_INTENT

    @property
    def is_stray(self) -> bool:
        return self.intent.is_stray and not self.intent.is_typed


class Expansion(NamedTuple):
    shapes: tuple[Shape, ...]
    changes: frozenset[Change] = frozenset()
    overlaps: frozenset[Origin] = frozenset()  # each `oneOf` that took something from a branch


class _CycleError(Exception):
    """A term was needed in order to expand that same term."""


class Algebra:
    def __init__(self, max_reference_depth: int, *, must_close: bool = False) -> None:
        """With `must_close`, an object is closed even if that leaves it no instance."""
        self._must_close = must_close
        self._max_depth = max_reference_depth
        self._depth = 0
        self._expanded: dict[Term, tuple[Shape, ...]] = {}
        self._meant: dict[Term, Expansion] = {}
        self._candidates_of: dict[Term, list[_Candidate]] = {}
        self._open: set[tuple[str, Term]] = set()
        self._last_reference: Origin | None = None

    def expand(self, term: Term) -> tuple[Shape, ...]:
        """The shapes whose union is the term. Those that are plainly empty are left out."""
        with self._refusing_cycles():
            return self._expand(term)

    def as_meant(self, term: Term) -> Expansion:
        """The part of the term that its author meant."""
        with self._refusing_cycles():
            return self._as_meant(term)

    def at_widest(self, term: Term) -> Expansion:
        """The term with no narrowing that can be left out."""
        shapes: list[Shape] = []
        with self._refusing_cycles():
            for shape, minus, intent in self._candidates(term):
                options = list(narrowings(shape, intent, self, must_close=self._must_close))
                shapes += self._resolve([_Candidate(options[-1][0], minus)])
        return Expansion(tuple(dict.fromkeys(shapes)))

    def is_void(self, term: Term) -> bool:
        """Whether the term is proven to have no instance."""
        try:
            # What was meant can be far cheaper to expand, and is empty only if the term is.
            if self._as_meant(term).shapes:
                return False
            return not (self._must_close and self._expand(term))
        except _CycleError:
            return False

    def allows_text(self, term: Term, text: str) -> bool:
        shapes = (shape for shape in self._expand(term) if isinstance(shape, String))
        return any(strings.filter_allowed(shape, (text,)) for shape in shapes)

    def _expand(self, term: Term) -> tuple[Shape, ...]:
        if term not in self._expanded:
            with self._opened("expand", term):
                self._expanded[term] = self._resolve(self._candidates(term))
        return self._expanded[term]

    def _as_meant(self, term: Term) -> Expansion:
        if term not in self._meant:
            with self._opened("mean", term):
                self._meant[term] = self._find_meant(term)
        return self._meant[term]

    def _find_meant(self, term: Term) -> Expansion:
        candidates = self._candidates(term)
        if all(candidate.intent == NO_INTENT for candidate in candidates):
            return Expansion(self._expand(term))
        strays = [candidate for candidate in candidates if candidate.is_stray]
        meant = self._narrow(c for c in candidates if not c.is_stray)
        if not meant.shapes:
            return self._narrow(strays)
        return meant._replace(changes=meant.changes | {Change.IMPLIED_TYPE}) if strays else meant

    def _narrow(self, candidates: Iterable[_Candidate]) -> Expansion:
        """Only the shape is narrowed. What is subtracted from it stays as the standard reads it."""
        shapes: list[Shape] = []
        changes: set[Change] = set()
        overlaps: set[Origin] = set()
        for shape, minus, intent in candidates:
            for narrow, changed in narrowings(shape, intent, self, must_close=self._must_close):
                if changed and self._is_empty(narrow):
                    continue
                pieces = self._resolve([_Candidate(narrow, minus)])
                if not pieces or (pieces != (narrow,) and not isinstance(narrow, Object)):
                    overlaps.update(o for _, o in minus if o and o.keyword == "oneOf")
                if pieces:
                    shapes += pieces
                    changes |= changed
                    break
        return Expansion(tuple(dict.fromkeys(shapes)), frozenset(changes), frozenset(overlaps))

    def _resolve(self, candidates: Iterable[_Candidate]) -> tuple[Shape, ...]:
        found: list[Shape] = []
        for shape, minus, _ in candidates:
            shapes = [shape]
            for term, origin in minus:
                with blamed(origin):
                    shapes = self._subtract_from_each(shapes, term, origin)
            found.extend(shapes)
        return tuple(dict.fromkeys(found))

    def _candidates(self, term: Term) -> list[_Candidate]:
        if term not in self._candidates_of:
            with self._opened("candidates", term):
                self._candidates_of[term] = self._find_candidates(term)
        return self._candidates_of[term]

    def _find_candidates(self, term: Term) -> list[_Candidate]:
        if term is UNKNOWN:
            return [_Candidate(shape) for shape in EVERY_SHAPE]
        if isinstance(term, Shapes):
            return [_Candidate(shape) for shape in term.shapes if not self._is_empty(shape)]
        if isinstance(term, Not):
            return [_Candidate(shape, ((term.term, None),)) for shape in EVERY_SHAPE]
        if isinstance(term, AnyOf):
            union = (found for part in term.parts for found in self._candidates(part))
            return list(dict.fromkeys(union))
        if isinstance(term, AllOf):
            product = [_Candidate(shape) for shape in EVERY_SHAPE]
            for part in term.parts:
                product = self._product(product, self._candidates(part))
            return product
        if isinstance(term, Intended):
            return [
                _Candidate(shape, minus, term.on(shape).join(intent))
                for shape, minus, intent in self._candidates(term.term)
            ]
        assert isinstance(term, Deferred)
        with self._entered(term.origin):
            return [
                _Candidate(shape, tuple((t, origin or term.origin) for t, origin in minus), intent)
                for shape, minus, intent in self._candidates(term.term)
            ]

    def _product(self, lefts: list[_Candidate], rights: list[_Candidate]) -> list[_Candidate]:
        product: dict[_Candidate, None] = {}
        for left in lefts:
            for right in rights:
                if shape := self._intersect(left.shape, right.shape):
                    minus = tuple(dict.fromkeys(left.minus + right.minus))
                    product[_Candidate(shape, minus, left.intent.join(right.intent))] = None
            _check_width(len(product) - max(len(lefts), len(rights)))
        return list(product)

    def _subtract_from_each(
        self, shapes: list[Shape], term: Term, origin: Origin | None
    ) -> list[Shape]:
        rest = dict.fromkeys(s for shape in shapes for s in self._subtract(shape, term, origin))
        _check_width(len(rest))
        return list(rest)

    def _subtract(self, shape: Shape, term: Term, origin: Origin | None) -> list[Shape]:
        if isinstance(term, Not):
            product = self._product([_Candidate(shape)], self._candidates(term.term))
            return list(self._resolve(product))
        if isinstance(term, Intended):
            return self._subtract(shape, term.term, origin)
        overlaps = (self._intersect(shape, other.shape) for other in self._candidates(term))
        if term is UNKNOWN or not any(overlaps):
            return [shape]
        if isinstance(term, Deferred):
            with self._opened("subtract", term):
                return self._subtract(shape, term.term, origin)
        if isinstance(term, AllOf):
            rest = [s for part in term.parts for s in self._subtract(shape, part, origin)]
            return [shape] if shape in rest else rest
        rest = [shape]
        if isinstance(term, AnyOf):
            for part in term.parts:
                rest = self._subtract_from_each(rest, part, origin)
            return rest
        assert isinstance(term, Shapes)
        for other in term.shapes:
            rest = [s for kept in rest for s in self._subtract_shape(kept, other, origin)]
        return rest

    def _subtract_shape(self, shape: Shape, other: Shape, origin: Origin | None) -> list[Shape]:
        if not self._intersect(shape, other):
            return [shape]
        pieces = (self._intersect(shape, piece) for piece in _complement(other, shape, origin))
        return [piece for piece in pieces if piece]

    def _intersect(self, left: Any, right: Any) -> Shape | None:
        if type(left) is not type(right):
            return None
        spend(2)
        shape: Shape
        if left in EVERY_SHAPE:
            shape = right
        elif right in EVERY_SHAPE:
            shape = left
        elif isinstance(left, Boolean):
            shape = Boolean(tuple(value for value in left.values if value in right.values))
        elif isinstance(left, Number):
            shape = numbers.intersect(left, right)
        elif isinstance(left, String):
            with blamed(left.origin or right.origin):
                shape = strings.intersect(left, right)
        elif isinstance(left, Array):
            shape = arrays.intersect(left, right)
        else:
            shape = objects.intersect(left, right, self)
        return None if self._is_empty(shape) else shape

    def _is_empty(self, shape: Shape) -> bool:
        if isinstance(shape, Boolean):
            return not shape.values
        if isinstance(shape, Number):
            return numbers.is_empty(shape)
        if isinstance(shape, String):
            with blamed(shape.origin):
                return strings.is_empty(shape)
        if isinstance(shape, Array):
            return arrays.is_empty(shape, self.is_void)
        return isinstance(shape, Object) and objects.is_empty(shape, self)

    def refuses_text(self, term: Term, text: str) -> bool:
        """Not quite the opposite of `allows_text`: where regex dialects disagree, neither holds."""
        return self.allows_text(negate(term), text)

    @contextmanager
    def _refusing_cycles(self) -> Iterator[None]:
        try:
            yield
        except _CycleError:
            with blamed(self._last_reference):
                reason = "leads back to itself before any value is read. Break the cycle."
                raise refusal("unsatisfiable", reason) from None

    @contextmanager
    def _opened(self, task: str, term: Term) -> Iterator[None]:
        if (task, term) in self._open:
            raise _CycleError
        self._open.add((task, term))
        try:
            yield
        finally:
            self._open.remove((task, term))

    @contextmanager
    def _entered(self, origin: Origin | None) -> Iterator[None]:
        is_reference = origin is not None and origin.keyword in REFERENCES
        self._depth += is_reference
        try:
            with blamed(origin):
                if is_reference:
                    self._last_reference = origin
                if self._depth > self._max_depth:
                    what = "is part of too long a chain of references"
                    raise over_limit(what, "max_reference_depth", self._max_depth)
                yield
        finally:
            self._depth -= is_reference


def _complement(shape: Shape, within: Shape, origin: Origin | None) -> Iterable[Shape]:
    """Shapes that together hold every other value of the same type, at least those `within`."""
    if isinstance(shape, Boolean):
        return [Boolean(tuple(value for value in (True, False) if value not in shape.values))]
    if isinstance(shape, Number):
        return numbers.complement(shape)
    if isinstance(shape, String):
        return strings.complement(shape)
    if isinstance(shape, Array):
        assert isinstance(within, Array)
        return arrays.complement(shape, within)
    return objects.complement(shape, origin) if isinstance(shape, Object) else []


def _check_width(alternatives: int) -> None:
    if alternatives > MOST_ALTERNATIVES:
        reason = (
            f"expands to more than {MOST_ALTERNATIVES:,} alternatives. Give the branches a "
            'required "const" property that tells them apart, or combine fewer conditions.'
        )
        raise refusal("unsupported", reason)
