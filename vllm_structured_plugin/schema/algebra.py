"""Expands a term into a union of shapes, by intersection, union and complement.

It works one level deep: the children of the shapes stay terms. There are two steps.

1. A term becomes *candidates*: `AnyOf` is a union, and `AllOf` the product of its parts. A `Not` is
   only noted on each candidate, since a complement is many shapes and products multiply them.
2. The noted terms are subtracted from each candidate. By then most are disjoint from it, as the
   branches of a `oneOf` with a discriminator are, and cost nothing.

The intended reading narrows each candidate between the two steps.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from vllm_structured_plugin.constraint import Change
from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.schema import operations, strings
from vllm_structured_plugin.schema.blame import Origin, blamed
from vllm_structured_plugin.schema.intent import NO_INTENT, Intended, Intent
from vllm_structured_plugin.schema.logic import negate
from vllm_structured_plugin.schema.narrowing import narrowings
from vllm_structured_plugin.schema.recursion import CycleError, RecursionGuard
from vllm_structured_plugin.schema.terms import (
    EVERY_SHAPE,
    UNKNOWN,
    AllOf,
    AnyOf,
    Deferred,
    Not,
    Object,
    Shape,
    Shapes,
    String,
    Term,
)

# Every alternative stays alive while an output is matched, so their number bounds a mask's cost.
MOST_ALTERNATIVES = 2048


class _Exclusion(NamedTuple):
    term: Term
    origin: Origin | None  # the nearest keyword around the negation


class _Candidate(NamedTuple):
    """The values of a shape that are in none of the excluded terms."""

    shape: Shape
    exclusions: tuple[_Exclusion, ...] = ()
    intent: Intent = NO_INTENT

    def inside(self, origin: Origin) -> _Candidate:
        """The same, with that keyword to blame for the exclusions that have none yet."""
        if not self.exclusions:
            return self
        exclusions = tuple(_Exclusion(term, nearer or origin) for term, nearer in self.exclusions)
        return _Candidate(self.shape, exclusions, self.intent)


_EVERY_CANDIDATE = [_Candidate(shape) for shape in EVERY_SHAPE]


class Expansion(NamedTuple):
    shapes: tuple[Shape, ...]
    changes: frozenset[Change] = frozenset()
    overlaps: frozenset[Origin] = frozenset()  # each `oneOf` that took something from a branch


class Algebra:
    """Remembers its results, so it lives as long as one reader does."""

    def __init__(self, max_reference_depth: int, *, must_close: bool = False) -> None:
        """With `must_close`, an object is closed even if that leaves it no instance."""
        self._must_close = must_close
        self._guard = RecursionGuard(max_reference_depth)
        self._known_candidates: dict[Term, list[_Candidate]] = {}
        self._known_literal: dict[Term, tuple[Shape, ...]] = {}
        self._known_meant: dict[Term, Expansion] = {}

    def expand(self, term: Term) -> tuple[Shape, ...]:
        """The shapes whose union is the term. Those that are plainly empty are left out."""
        with self._guard.refusing_cycles():
            return self._expand(term)

    def as_meant(self, term: Term) -> Expansion:
        """The part of the term that its author meant."""
        with self._guard.refusing_cycles():
            return self._as_meant(term)

    def at_widest(self, term: Term) -> Expansion:
        """The term with no narrowing that can be left out."""
        shapes: list[Shape] = []
        with self._guard.refusing_cycles():
            for shape, exclusions, intent in self._candidates(term):
                *_, widest = narrowings(shape, intent, self, must_close=self._must_close)
                shapes += self._resolve([_Candidate(widest.shape, exclusions)])
        return Expansion(tuple(dict.fromkeys(shapes)))

    # What the operations on shapes ask about their children: see `objects.Judge`.

    def is_void(self, term: Term) -> bool:
        try:
            # What was meant can be far cheaper to expand, and is empty only if the term is.
            if self._as_meant(term).shapes:
                return False
            if self._must_close:  # the exception: closing may have taken every instance
                return not self._expand(term)
        except CycleError:
            return False
        return True

    def allows_text(self, term: Term, text: str) -> bool:
        shapes = (shape for shape in self._expand(term) if isinstance(shape, String))
        return any(strings.filter_allowed(shape, (text,)) for shape in shapes)

    def refuses_text(self, term: Term, text: str) -> bool:
        return self.allows_text(negate(term), text)

    # Step 1: from a term to its candidates.

    def _candidates(self, term: Term) -> list[_Candidate]:
        """The list is shared, and must not be changed."""
        if term not in self._known_candidates:
            with self._guard.working_on("candidates", term):
                self._known_candidates[term] = self._find_candidates(term)
        return self._known_candidates[term]

    def _find_candidates(self, term: Term) -> list[_Candidate]:
        if term is UNKNOWN:
            return _EVERY_CANDIDATE
        if isinstance(term, Shapes):
            possible = (shape for shape in term.shapes if not operations.is_empty(shape, self))
            return [_Candidate(shape) for shape in possible]
        if isinstance(term, Not):
            exclusions = (_Exclusion(term.term, origin=None),)
            return [_Candidate(shape, exclusions) for shape in EVERY_SHAPE]
        if isinstance(term, AnyOf):
            union = (found for part in term.parts for found in self._candidates(part))
            return list(dict.fromkeys(union))
        if isinstance(term, AllOf):
            product = _EVERY_CANDIDATE
            for part in term.parts:
                product = self._product(product, self._candidates(part))
            return product
        if isinstance(term, Intended):
            return [
                _Candidate(shape, exclusions, term.on(shape).join(intent))
                for shape, exclusions, intent in self._candidates(term.term)
            ]
        assert isinstance(term, Deferred)
        if term.origin is None:
            return self._candidates(term.term)
        with self._guard.inside_keyword(term.origin):
            return [candidate.inside(term.origin) for candidate in self._candidates(term.term)]

    def _product(self, lefts: list[_Candidate], rights: list[_Candidate]) -> list[_Candidate]:
        product: dict[_Candidate, None] = {}
        for left in lefts:
            for right in rights:
                shape = operations.intersect(left.shape, right.shape, self)
                if shape is not None:
                    exclusions = tuple(dict.fromkeys(left.exclusions + right.exclusions))
                    product[_Candidate(shape, exclusions, left.intent.join(right.intent))] = None
            # Only growth counts: a long `anyOf` or `enum` is as wide as its author made it.
            _check_width(len(product) - max(len(lefts), len(rights)))
        return list(product)

    # Between the steps: narrowing.

    def _as_meant(self, term: Term) -> Expansion:
        if term not in self._known_meant:
            with self._guard.working_on("narrow", term):
                self._known_meant[term] = self._find_meant(term)
        return self._known_meant[term]

    def _find_meant(self, term: Term) -> Expansion:
        candidates = self._candidates(term)
        if all(candidate.intent == NO_INTENT for candidate in candidates):
            return Expansion(self._expand(term))
        unmeant = [found for found in candidates if found.intent.is_unmeant_type]
        meant = self._narrow(found for found in candidates if not found.intent.is_unmeant_type)
        if not meant.shapes:
            return self._narrow(unmeant)
        if unmeant:
            return meant._replace(changes=meant.changes | {Change.IMPLIED_TYPE})
        return meant

    def _narrow(self, candidates: Iterable[_Candidate]) -> Expansion:
        """Take of each candidate the narrowest version that has an instance.

        Only the shape is narrowed. What is subtracted from it stays as the standard reads it.
        """
        shapes: list[Shape] = []
        changes: set[Change] = set()
        overlaps: set[Origin] = set()
        for shape, exclusions, intent in candidates:
            for narrowed in narrowings(shape, intent, self, must_close=self._must_close):
                if narrowed.changes and operations.is_empty(narrowed.shape, self):
                    continue
                pieces = self._resolve([_Candidate(narrowed.shape, exclusions)])
                if _calls_for_caution(narrowed.shape, pieces):
                    overlaps.update(_one_of_origins(exclusions))
                if pieces:
                    shapes += pieces
                    changes |= narrowed.changes
                    break
        return Expansion(tuple(dict.fromkeys(shapes)), frozenset(changes), frozenset(overlaps))

    # Step 2: from candidates to shapes.

    def _expand(self, term: Term) -> tuple[Shape, ...]:
        if term not in self._known_literal:
            with self._guard.working_on("expand", term):
                self._known_literal[term] = self._resolve(self._candidates(term))
        return self._known_literal[term]

    def _resolve(self, candidates: Iterable[_Candidate]) -> tuple[Shape, ...]:
        """What is left of the candidates when their exclusions are subtracted."""
        found: list[Shape] = []
        for candidate in candidates:
            shapes = [candidate.shape]
            for term, origin in candidate.exclusions:
                with blamed(origin):
                    shapes = self._subtract_from_each(shapes, term, origin)
            found.extend(shapes)
        return tuple(dict.fromkeys(found))

    def _subtract_from_each(
        self, shapes: list[Shape], term: Term, origin: Origin | None
    ) -> list[Shape]:
        pieces = dict.fromkeys(
            piece for shape in shapes for piece in self._subtract(shape, term, origin)
        )
        _check_width(len(pieces))
        return list(pieces)

    def _subtract(self, shape: Shape, term: Term, origin: Origin | None) -> list[Shape]:
        """The values of the shape that are not in the term, as shapes that may overlap."""
        if isinstance(term, Not):
            product = self._product([_Candidate(shape)], self._candidates(term.term))
            return list(self._resolve(product))
        if isinstance(term, Intended):
            return self._subtract(shape, term.term, origin)
        if term is UNKNOWN:
            return [shape]
        others = self._candidates(term)
        if not any(operations.intersect(shape, other.shape, self) for other in others):
            return [shape]
        if isinstance(term, Deferred):
            with self._guard.working_on("subtract", term):
                return self._subtract(shape, term.term, origin)
        if isinstance(term, AllOf):  # it is enough to fail one part
            pieces = [piece for part in term.parts for piece in self._subtract(shape, part, origin)]
            return [shape] if shape in pieces else pieces
        pieces = [shape]
        if isinstance(term, AnyOf):
            for part in term.parts:
                pieces = self._subtract_from_each(pieces, part, origin)
            return pieces
        assert isinstance(term, Shapes)
        for other in term.shapes:
            pieces = [
                piece for kept in pieces for piece in operations.subtract(kept, other, origin, self)
            ]
        return pieces


def _calls_for_caution(shape: Shape, pieces: tuple[Shape, ...]) -> bool:
    """Whether subtracting took all of an object, or any part of a shape of another type."""
    if isinstance(shape, Object):
        return not pieces
    return pieces != (shape,)


def _one_of_origins(exclusions: Iterable[_Exclusion]) -> list[Origin]:
    return [origin for _, origin in exclusions if origin and origin.keyword == "oneOf"]


def _check_width(alternatives: int) -> None:
    if alternatives > MOST_ALTERNATIVES:
        reason = (
            f"expands to more than {MOST_ALTERNATIVES:,} alternatives. Give the branches a "
            'required "const" property that tells them apart, or combine fewer conditions.'
        )
        raise refusal("unsupported", reason)
