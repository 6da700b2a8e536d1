"""Expand a term into a union of shapes, by intersection, union and complement.

It works one level deep: the children of the shapes stay terms. There are two steps.

1. A term becomes *candidates*: `AnyOf` is a union, and `AllOf` the product of its parts. A `Not` is
   only noted on each candidate, since a complement is many shapes and products multiply them.
   So are the small choices of an `AllOf` that has many, which `conditions` applies first of all.
2. The noted terms are subtracted from each candidate. By then most are disjoint from it, as the
   branches of a `oneOf` with a discriminator are. `overlaps` skips those without a test.

The intended reading narrows each candidate between the two steps. It also subtracts less where a
branch of a `oneOf` could never be chosen: see `_shadowed`.

Some terms are known only by an under- and an over-approximation: see `Approximation`. The algebra
that makes a plan uses the under-approximation, and asks its opposite for the over-approximation of
whatever it subtracts. Under a second negation they swap back.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import (
    conditions,
    operations,
    recursion,
    strings,
)
from vllm_structured_plugin.compiler.schema.algebra.conditions import Option
from vllm_structured_plugin.compiler.schema.algebra.narrowing import Narrowing, narrowings
from vllm_structured_plugin.compiler.schema.algebra.overlaps import Overlaps
from vllm_structured_plugin.compiler.schema.diagnostics import blame
from vllm_structured_plugin.compiler.schema.diagnostics.blame import KeywordError, Origin, blamed
from vllm_structured_plugin.compiler.schema.intent import NO_INTENT, Intended, Intent
from vllm_structured_plugin.compiler.schema.logic import negate
from vllm_structured_plugin.compiler.schema.terms import Shape, Term

_Result = TypeVar("_Result")
# For each `oneOf`, this has the indices of some branches.
_Shadowed: TypeAlias = dict[terms.Branches, frozenset[int]]

_MAX_NOTED_WIDTH = 8  # the most objects in a choice that is noted, and not multiplied
_MIN_NOTED_PARTS = 5  # of an `AllOf`; fewer are always multiplied


class _Exclusion(NamedTuple):
    term: Term
    origin: Origin | None  # the nearest keyword around the negation


class _Candidate(NamedTuple):
    """A candidate has the values of a shape that are in none of the excluded terms."""

    shape: Shape
    exclusions: tuple[_Exclusion, ...] = ()
    intent: Intent = NO_INTENT
    choices: tuple[_Exclusion, ...] = ()  # terms that its values must also be in

    def inside(self, origin: Origin) -> _Candidate:
        """Blame that keyword for each exclusion and choice that has no origin yet."""
        if not (self.exclusions or self.choices):
            return self
        exclusions, choices = (
            tuple(_Exclusion(term, nearer or origin) for term, nearer in noted)
            for noted in (self.exclusions, self.choices)
        )
        return _Candidate(self.shape, exclusions, self.intent, choices)

    def without(self, term: Term) -> _Candidate:
        exclusion = _Exclusion(term, origin=None)
        if exclusion in self.exclusions:
            return self
        return self._replace(exclusions=(*self.exclusions, exclusion))


_EVERY_CANDIDATE = [_Candidate(shape) for shape in terms.EVERY_SHAPE]
_TYPE_ORDER = {type(shape): index for index, shape in enumerate(terms.EVERY_SHAPE)}


class Expansion(NamedTuple):
    shapes: tuple[Shape, ...]
    changes: frozenset[Change] = frozenset()
    overlaps: frozenset[Origin] = frozenset()  # each `oneOf` that took something from a branch


class Algebra:
    """An algebra caches its results, so it must live exactly as long as one reader."""

    def __init__(
        self, max_reference_depth: int, *, must_close: bool = False, opposite: Algebra | None = None
    ) -> None:
        """With `must_close`, an object is closed even if that leaves it no instance."""
        self._must_close = must_close
        self._guard = recursion.RecursionGuard(max_reference_depth)
        self._known_candidates: dict[Term, list[_Candidate]] = {}
        self._known_literal: dict[Term, tuple[Shape, ...]] = {}
        self._known_intended: dict[Term, Expansion] = {}
        self._known_constants: dict[Term, frozenset[Shape] | None] = {}
        self._known_shadowed: dict[Term, _Shadowed] = {}
        self._known_overlaps: dict[terms.Branches, Overlaps] = {}
        self._failures: dict[recursion.Work, KeywordError] = {}
        self.problems_found: blame.Problems = {}  # if there are any, no result holds
        self._over_approximates = opposite is not None
        self._opposite: Algebra = opposite or Algebra(max_reference_depth, opposite=self)
        self._opposite.problems_found = self.problems_found

    def note_problem(self, error: KeywordError) -> None:
        """Note the problem and go on, so that one attempt finds many. A limit stops all work."""
        if error.problem.category == "limit":
            raise error
        self.problems_found.setdefault(error.origin, error.problem)

    def expand(self, term: Term) -> tuple[Shape, ...]:
        """Return the shapes whose union is the term, without those that are plainly empty."""
        try:
            return self._expand(term)
        except recursion.CycleError:
            self._guard.refuse_cycle()

    def as_intended(self, term: Term) -> Expansion:
        """Return the part of the term that its author meant."""
        try:
            return self._as_intended(term)
        except recursion.CycleError:
            self._guard.refuse_cycle()

    def unnarrowed(self, term: Term) -> Expansion:
        """Expand the term without any narrowing that is optional."""
        shapes: list[Shape] = []
        try:
            for shape, exclusions, intent, _ in self._chosen(term, narrows=self._must_close):
                *_, widest = narrowings(shape, intent, self, must_close=self._must_close)
                shapes += self._resolve([_Candidate(widest.shape, exclusions)])
        except recursion.CycleError:
            self._guard.refuse_cycle()
        return Expansion(_distinct(shapes))

    # What the operations on shapes ask about their children: see `objects.Oracle`.

    def is_unsatisfiable(self, term: Term) -> bool:
        try:
            # The intended reading can be far cheaper to expand, and is empty only if the term is.
            if self._as_intended(term).shapes:
                return False
            if self._must_close:  # the exception: closing may have taken every instance
                return not self._expand(term)
        except recursion.CycleError:
            return False
        except KeywordError as error:
            self.note_problem(error)
            return False
        return True

    def allows_text(self, term: Term, text: str) -> bool:
        shapes = (shape for shape in self._expand(term) if isinstance(shape, terms.String))
        return any(strings.filter_allowed(shape, (text,)) for shape in shapes)

    def refuses_text(self, term: Term, text: str) -> bool:
        return self.allows_text(negate(term), text)

    # Step 1: from a term to its candidates.

    def _candidates(self, term: Term) -> list[_Candidate]:
        """Return the term's candidates, in a shared list that must not be changed."""
        return self._once("candidates", term, self._known_candidates, self._find_candidates)

    def _once(
        self,
        task: recursion.Task,
        term: Term,
        known: dict[Term, _Result],
        find: Callable[[Term], _Result],
    ) -> _Result:
        """Do the task once for each term, and cache its result or its failure."""
        result = known.get(term)
        if result is not None:
            return result
        work = (task, term)
        if work in self._failures:
            raise self._failures[work].with_traceback(None)
        self._guard.begin(work)
        try:
            result = known[term] = find(term)
        except KeywordError as error:
            self._failures[work] = error
            raise
        finally:
            self._guard.end(work)
        return result

    def _candidates_of_each(self, parts: Iterable[Term]) -> list[list[_Candidate]]:
        """Return each term's candidates. After a problem, still search the rest for theirs."""
        found = []
        failure = None
        for term in parts:
            try:
                found.append(self._candidates(term))
            except KeywordError as error:
                self.note_problem(error)
                failure = error
        if failure:
            raise failure
        return found

    def _find_candidates(self, term: Term) -> list[_Candidate]:
        if isinstance(term, terms.Deferred):
            return self._of_deferred(term)
        if isinstance(term, Intended):
            return [
                _Candidate(shape, exclusions, term.on(shape).join(intent), choices)
                for shape, exclusions, intent, choices in self._candidates(term.term)
            ]
        if isinstance(term, terms.Approximation):
            return self._candidates(self._approximate(term))
        if isinstance(term, terms.Shapes):
            return [
                _Candidate(shape) for shape in term.shapes if not operations.is_empty(shape, self)
            ]
        if isinstance(term, terms.AllOf):
            return self._of_all(term.parts)
        if isinstance(term, terms.AnyOf):
            return list(dict.fromkeys(chain.from_iterable(self._candidates_of_each(term.parts))))
        if isinstance(term, terms.Not):
            exclusions = (_Exclusion(term.term, origin=None),)
            return [_Candidate(shape, exclusions) for shape in terms.EVERY_SHAPE]
        if isinstance(term, terms.AnyOther):
            every = term.branches.terms
            spend(len(every))
            return self._candidates(terms.AnyOf(every[: term.own] + every[term.own + 1 :]))
        assert term is terms.UNKNOWN
        return _EVERY_CANDIDATE

    def _approximate(self, term: terms.Approximation) -> Term:
        return term.over if self._over_approximates else term.under

    def _of_deferred(self, term: terms.Deferred) -> list[_Candidate]:
        if term.origin is None:
            return self._candidates(term.term)
        with blamed(term.origin):
            self._guard.enter(term.origin)
            try:
                return [found.inside(term.origin) for found in self._candidates(term.term)]
            finally:
                self._guard.leave(term.origin)

    def _of_all(self, parts: tuple[Term, ...]) -> list[_Candidate]:
        product = _EVERY_CANDIDATE
        positive = [part for part in parts if not isinstance(part, terms.Not)]
        each = dict(zip(positive, self._candidates_of_each(positive), strict=True))
        noted = _to_be_noted(each)
        for part in parts:
            if part in noted:
                continue
            if isinstance(part, terms.Not):  # these first two cases are products too, done quicker
                spend(len(product))
                product = [candidate.without(part.term) for candidate in product]
            elif product is _EVERY_CANDIDATE:
                product = sorted(each[part], key=lambda found: _TYPE_ORDER[type(found.shape)])
                spend(len(product))
            else:
                with blamed(part.origin if isinstance(part, terms.Deferred) else None):
                    product = self._product(product, each[part])
        if not noted:
            return product
        choices = tuple(_Exclusion(part, origin=None) for part in noted)
        return [found._replace(choices=found.choices + choices) for found in product]

    def _product(self, lefts: list[_Candidate], rights: list[_Candidate]) -> list[_Candidate]:
        product: dict[_Candidate, None] = {}
        for left in lefts:
            for right in rights:
                if left.exclusions and _are_sibling_branches(left, right):
                    spend(1)
                    continue
                shape = operations.intersect(left.shape, right.shape, self)
                if shape is not None:
                    exclusions = tuple(dict.fromkeys(left.exclusions + right.exclusions))
                    intent = left.intent.join(right.intent)
                    choices = left.choices + right.choices
                    product[_Candidate(shape, exclusions, intent, choices)] = None
            # Only growth counts: a long `anyOf` or `enum` is as wide as its author made it.
            conditions.check_width(len(product) - max(len(lefts), len(rights)))
        return list(product)

    def _chosen(self, term: Term, *, narrows: bool = False) -> list[_Candidate]:
        """Return the term's candidates, with the choices that were noted on them applied."""
        candidates = self._candidates(term)
        if not any(found.choices for found in candidates):
            return candidates
        return [found for one in candidates for found in self._choose(one, narrows=narrows)]

    def _choose(self, candidate: _Candidate, *, narrows: bool) -> list[_Candidate]:
        shape, exclusions, intent, noted = candidate
        if not noted:
            return [candidate]
        origin = noted[0].origin
        with blamed(origin):
            choices = [self._options(term, type(shape)) for term, _ in dict.fromkeys(noted)]
            if not isinstance(shape, terms.Object):
                start = [candidate._replace(choices=())]
                return reduce(self._product, choices, start)
            chooser = conditions.Chooser(self, self._constants, origin, narrows=narrows)
            options = chooser.apply(Option(shape, intent), list(map(_as_options, choices)))
        return [_Candidate(shape, exclusions, intent) for shape, intent in options]

    def _options(self, choice: Term, kind: type[Shape]) -> list[_Candidate]:
        """Return a choice's candidates of one type, with their exclusions subtracted."""
        return [
            _Candidate(shape, intent=found.intent)
            for found in self._candidates(choice)
            if isinstance(found.shape, kind)
            for shape in self._resolve([found])
        ]

    def _constants(self, term: Term) -> frozenset[Shape] | None:
        if term not in self._known_constants:
            shapes = self._expand(term)
            is_exact = shapes == self._opposite._expand(term)
            self._known_constants[term] = operations.constants(shapes) if is_exact else None
        return self._known_constants[term]

    # Between the steps: narrowing.

    def _as_intended(self, term: Term) -> Expansion:
        return self._once("narrow", term, self._known_intended, self._find_intended)

    def _find_intended(self, term: Term) -> Expansion:
        if all(
            found.intent == NO_INTENT
            and not (found.choices or _one_of_exclusions(found.exclusions))
            for found in self._candidates(term)
        ):
            return Expansion(self._expand(term))
        candidates = self._chosen(term, narrows=True)
        unintended = [found for found in candidates if found.intent.is_unintended_type]
        others = [found for found in candidates if not found.intent.is_unintended_type]
        intended = self._narrow(others)
        if not intended.shapes:
            return self._narrow(unintended)
        if unintended:
            return intended._replace(changes=intended.changes | {Change.IMPLIED_TYPE})
        return intended

    def _narrow(self, candidates: list[_Candidate]) -> Expansion:
        """Take the narrowest version of each candidate that has an instance.

        Only the shape is narrowed. What is subtracted from it stays as the standard reads it.
        """
        shapes: list[Shape] = []
        changes: set[Change] = set()
        overlaps: set[Origin] = set()
        shadowed: _Shadowed | None = None  # found only if a subtraction takes anything
        for shape, exclusions, intent, _ in candidates:
            if not exclusions and not isinstance(shape, (terms.Object, terms.Array)):
                shapes.append(shape)
                continue
            for narrowed in self._narrowings(shape, intent):
                pieces = self._resolve([_Candidate(narrowed.shape, exclusions)])
                intended = exclusions
                if pieces != (narrowed.shape,) and _one_of_exclusions(exclusions):
                    shadowed = self._shadowed(candidates) if shadowed is None else shadowed
                    intended = _without_shadowed(exclusions, shadowed)
                if intended != exclusions:
                    changes.add(Change.OVERLAP)
                    pieces = self._resolve([_Candidate(narrowed.shape, intended)])
                if _needs_caution(narrowed.shape, pieces):
                    overlaps.update(_one_of_origins(intended))
                if pieces:
                    shapes += pieces
                    changes |= narrowed.changes
                    break
        return Expansion(_distinct(shapes), frozenset(changes), frozenset(overlaps))

    def _narrowings(self, shape: Shape, intent: Intent) -> Iterator[Narrowing]:
        for narrowed in narrowings(shape, intent, self, must_close=self._must_close):
            if not (narrowed.changes and operations.is_empty(narrowed.shape, self)):
                yield narrowed

    def _shadowed(self, candidates: list[_Candidate]) -> _Shadowed:
        """Find the `oneOf` branches that can never be chosen, where the author meant `anyOf`.

        A branch must be shadowed both here and in the schema that has the `oneOf`. An enclosing
        schema may list keys that give the branch a value, or may itself have taken its values away.
        """
        shadowed = {}
        for branches, here in self._without_values(candidates).items():
            assert branches.parent is not None
            in_parent = self._once(
                "shadowed", branches.parent, self._known_shadowed, self._find_shadowed
            )
            shadowed[branches] = here & in_parent.get(branches, frozenset())
        return shadowed

    def _find_shadowed(self, parent: Term) -> _Shadowed:
        candidates = self._chosen(parent, narrows=True)
        intended = [found for found in candidates if not found.intent.is_unintended_type]
        return self._without_values(intended or candidates)

    def _without_values(self, candidates: list[_Candidate]) -> _Shadowed:
        """Find the branches that the others leave no value made of the branch's listed keys."""
        has_value: defaultdict[terms.Branches, dict[int, bool]] = defaultdict(dict)
        for shape, exclusions, intent, _ in candidates:
            closing = (
                intent._replace(allows_others=False) if isinstance(shape, terms.Object) else intent
            )
            narrowed = next(self._narrowings(shape, closing), None)
            for exclusion in _one_of_exclusions(exclusions) if narrowed else ():
                assert narrowed and isinstance(exclusion.term, terms.AnyOther)
                branches, own = exclusion.term.branches, exclusion.term.own
                if not has_value[branches].get(own):
                    pieces = self._resolve([_Candidate(narrowed.shape, (exclusion,))])
                    has_value[branches][own] = bool(pieces)
        return {
            branches: frozenset(index for index, is_left in by_index.items() if not is_left)
            for branches, by_index in has_value.items()
            if not all(by_index.values())
        }

    # Step 2: from candidates to shapes.

    def _expand(self, term: Term) -> tuple[Shape, ...]:
        return self._once("expand", term, self._known_literal, self._find_literal)

    def _find_literal(self, term: Term) -> tuple[Shape, ...]:
        return self._resolve(self._chosen(term))

    def _resolve(self, candidates: Iterable[_Candidate]) -> tuple[Shape, ...]:
        """Subtract each candidate's exclusions from its shape."""
        found: list[Shape] = []
        for candidate in candidates:
            shapes = [candidate.shape]
            for term, origin in candidate.exclusions:
                with blamed(origin):
                    shapes = self._subtract_from_each(shapes, term, origin)
            found.extend(shapes)
        return _distinct(found)

    def _subtract_from_each(
        self, shapes: list[Shape], term: Term, origin: Origin | None
    ) -> list[Shape]:
        pieces = _distinct(
            [piece for shape in shapes for piece in self._subtract(shape, term, origin)]
        )
        conditions.check_width(len(pieces))
        return list(pieces)

    def _subtract(self, shape: Shape, term: Term, origin: Origin | None) -> list[Shape]:
        """Return the values of the shape that are not in the term, as shapes that may overlap."""
        if isinstance(term, terms.Not):
            product = self._product([_Candidate(shape)], self._chosen(term.term))
            return list(self._resolve(product))
        if isinstance(term, Intended):
            return self._subtract(shape, term.term, origin)
        if isinstance(term, terms.Approximation):
            return self._subtract(shape, self._opposite._approximate(term), origin)
        if term is terms.UNKNOWN:
            return [shape]
        if isinstance(term, terms.AnyOther):
            return self._subtract_others(shape, term, origin)
        subtracted = self._opposite._candidates(term)
        if not any(self._may_overlap(shape, other.shape) for other in subtracted):
            return [shape]
        if isinstance(term, terms.Deferred):
            self._guard.begin(("subtract", term))
            try:
                return self._subtract(shape, term.term, origin)
            finally:
                self._guard.end(("subtract", term))
        if isinstance(term, terms.AllOf):  # it is enough to fail one part
            pieces = [piece for part in term.parts for piece in self._subtract(shape, part, origin)]
            return [shape] if shape in pieces else pieces
        pieces = [shape]
        if isinstance(term, terms.AnyOf):
            for part in term.parts:
                pieces = self._subtract_from_each(pieces, part, origin)
            return pieces
        assert isinstance(term, terms.Shapes)
        for other in term.shapes:
            pieces = [piece for kept in pieces for piece in self._minus(kept, other, origin)]
        return pieces

    def _minus(self, shape: Shape, other: Shape, origin: Origin | None) -> list[Shape]:
        if not self._may_overlap(shape, other):
            return [shape]
        return operations.subtract(shape, other, origin, self)

    def _may_overlap(self, shape: Shape, subtracted: Shape) -> bool:
        return operations.intersect(shape, subtracted, self._opposite) is not None

    def _subtract_others(
        self, shape: Shape, term: terms.AnyOther, origin: Origin | None
    ) -> list[Shape]:
        branches = term.branches
        if branches not in self._known_overlaps:
            each = self._opposite._candidates_of_each(branches.terms)
            shapes = [[candidate.shape for candidate in candidates] for candidates in each]
            self._known_overlaps[branches] = Overlaps(shapes)
        pieces = [shape]
        for index in self._known_overlaps[branches].of(shape):
            if index != term.own and index not in term.ignored:
                spend(1)
                pieces = self._subtract_from_each(pieces, branches.terms[index], origin)
            if not pieces:
                break
        return pieces


def _without_shadowed(
    exclusions: tuple[_Exclusion, ...], shadowed: _Shadowed
) -> tuple[_Exclusion, ...]:
    """Remove the exclusions between two branches of which either is shadowed."""
    intended = []
    for exclusion in exclusions:
        term = exclusion.term
        if not isinstance(term, terms.AnyOther) or not (ignored := shadowed.get(term.branches)):
            intended.append(exclusion)
        elif term.own not in ignored:
            others = terms.AnyOther(term.branches, term.own, ignored)
            intended.append(exclusion._replace(term=others))
    return tuple(intended)


def _one_of_exclusions(exclusions: tuple[_Exclusion, ...]) -> list[_Exclusion]:
    """Return the exclusions that come from a `oneOf` in the intended reading."""
    return [
        exclusion
        for exclusion in exclusions
        if isinstance(exclusion.term, terms.AnyOther) and exclusion.term.branches.parent
    ]


def _are_sibling_branches(left: _Candidate, right: _Candidate) -> bool:
    """Return whether they come from different branches of one `oneOf`, and so are disjoint."""
    return any(
        one.branches is other.branches and one.own != other.own
        for other, _ in right.exclusions
        if isinstance(other, terms.AnyOther)
        for one, _ in left.exclusions
        if isinstance(one, terms.AnyOther)
    )


def _distinct(shapes: list[Shape]) -> tuple[Shape, ...]:
    """Remove duplicates. Most terms have one shape, which then need not be hashed."""
    return tuple(dict.fromkeys(shapes) if len(shapes) > 1 else shapes)


def _needs_caution(shape: Shape, pieces: tuple[Shape, ...]) -> bool:
    """Return whether subtracting took all of an object, or any part of another type's shape."""
    if isinstance(shape, terms.Object):
        return not pieces
    return pieces != (shape,)


def _one_of_origins(exclusions: Iterable[_Exclusion]) -> list[Origin]:
    return [origin for _, origin in exclusions if origin and origin.keyword == "oneOf"]


def _to_be_noted(each: Mapping[Term, list[_Candidate]]) -> dict[Term, int]:
    """Return the small choices among an `AllOf`'s parts, if their product would be wide."""
    widths = {}
    for part, candidates in each.items() if len(each) >= _MIN_NOTED_PARTS else ():
        width = sum(isinstance(found.shape, terms.Object) for found in candidates)
        if 1 < width <= _MAX_NOTED_WIDTH and not any(found.choices for found in candidates):
            widths[part] = width
    return widths if math.prod(widths.values()) > conditions.FEW_ALTERNATIVES else {}


def _as_options(candidates: list[_Candidate]) -> list[Option]:
    shapes = ((found.shape, found.intent) for found in candidates)
    return [Option(shape, intent) for shape, intent in shapes if isinstance(shape, terms.Object)]
