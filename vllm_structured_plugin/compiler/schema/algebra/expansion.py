"""Expands a term into a union of shapes, by intersection, union and complement.

It works one level deep: the children of the shapes stay terms. There are two steps.

1. A term becomes *candidates*: `AnyOf` is a union, and `AllOf` the product of its parts. A `Not` is
   only noted on each candidate, since a complement is many shapes and products multiply them.
2. The noted terms are subtracted from each candidate. By then most are disjoint from it, as the
   branches of a `oneOf` with a discriminator are. `overlaps` spares even a look at those.

The intended reading narrows each candidate between the two steps. It also subtracts less where a
branch of a `oneOf` could never be chosen: see `_slips`.

Some terms are known only between two bounds: see `Leaning`. So an algebra leans one way. The one
that makes a plan finds the values that are *surely* in a term, and whatever it subtracts, it asks
its opposite for all that is *possibly* in that. Under a second negation they swap back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import operations, recursion, strings
from vllm_structured_plugin.compiler.schema.algebra.narrowing import Narrowing, narrowings
from vllm_structured_plugin.compiler.schema.algebra.overlaps import Overlaps
from vllm_structured_plugin.compiler.schema.diagnostics import blame
from vllm_structured_plugin.compiler.schema.diagnostics.blame import KeywordError, Origin, blamed
from vllm_structured_plugin.compiler.schema.intent import NO_INTENT, Intended, Intent
from vllm_structured_plugin.compiler.schema.logic import negate
from vllm_structured_plugin.compiler.schema.terms import Shape, Term

_Result = TypeVar("_Result")
_Slips: TypeAlias = dict[
    terms.Branches, frozenset[int]
]  # of each `oneOf`, the indices of some branches

# Every alternative stays alive while an output is matched, so their number bounds a mask's cost.
MAX_ALTERNATIVES = 2048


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

    def without(self, term: Term) -> _Candidate:
        exclusion = _Exclusion(term, origin=None)
        if exclusion in self.exclusions:
            return self
        return _Candidate(self.shape, (*self.exclusions, exclusion), self.intent)


_EVERY_CANDIDATE = [_Candidate(shape) for shape in terms.EVERY_SHAPE]
_TYPE_ORDER = {type(shape): index for index, shape in enumerate(terms.EVERY_SHAPE)}


class Expansion(NamedTuple):
    shapes: tuple[Shape, ...]
    changes: frozenset[Change] = frozenset()
    overlaps: frozenset[Origin] = frozenset()  # each `oneOf` that took something from a branch


class Algebra:
    """Remembers its results, so it lives as long as one reader does."""

    def __init__(
        self, max_reference_depth: int, *, must_close: bool = False, opposite: Algebra | None = None
    ) -> None:
        """With `must_close`, an object is closed even if that leaves it no instance."""
        self._must_close = must_close
        self._guard = recursion.RecursionGuard(max_reference_depth)
        self._known_candidates: dict[Term, list[_Candidate]] = {}
        self._known_literal: dict[Term, tuple[Shape, ...]] = {}
        self._known_meant: dict[Term, Expansion] = {}
        self._known_slips: dict[Term, _Slips] = {}
        self._known_overlaps: dict[terms.Branches, Overlaps] = {}
        self._failures: dict[recursion.Work, KeywordError] = {}
        self.passed_over: blame.Problems = {}  # if there are any, no result holds
        self._is_wide = opposite is not None
        self._opposite: Algebra = opposite or Algebra(max_reference_depth, opposite=self)
        self._opposite.passed_over = self.passed_over

    def pass_over(self, error: KeywordError) -> None:
        """Note the problem and go on, so that one attempt finds many. A limit stops all work."""
        if error.problem.category == "limit":
            raise error
        self.passed_over.setdefault(error.origin, error.problem)

    def expand(self, term: Term) -> tuple[Shape, ...]:
        """The shapes whose union is the term. Those that are plainly empty are left out."""
        try:
            return self._expand(term)
        except recursion.CycleError:
            self._guard.refuse_cycle()

    def as_meant(self, term: Term) -> Expansion:
        """The part of the term that its author meant."""
        try:
            return self._as_meant(term)
        except recursion.CycleError:
            self._guard.refuse_cycle()

    def at_widest(self, term: Term) -> Expansion:
        """The term with no narrowing that can be left out."""
        shapes: list[Shape] = []
        try:
            for shape, exclusions, intent in self._candidates(term):
                *_, widest = narrowings(shape, intent, self, must_close=self._must_close)
                shapes += self._resolve([_Candidate(widest.shape, exclusions)])
        except recursion.CycleError:
            self._guard.refuse_cycle()
        return Expansion(_distinct(shapes))

    # What the operations on shapes ask about their children: see `objects.Judge`.

    def is_void(self, term: Term) -> bool:
        try:
            # What was meant can be far cheaper to expand, and is empty only if the term is.
            if self._as_meant(term).shapes:
                return False
            if self._must_close:  # the exception: closing may have taken every instance
                return not self._expand(term)
        except recursion.CycleError:
            return False
        except KeywordError as error:
            self.pass_over(error)
            return False
        return True

    def allows_text(self, term: Term, text: str) -> bool:
        shapes = (shape for shape in self._expand(term) if isinstance(shape, terms.String))
        return any(strings.filter_allowed(shape, (text,)) for shape in shapes)

    def refuses_text(self, term: Term, text: str) -> bool:
        return self.allows_text(negate(term), text)

    # Step 1: from a term to its candidates.

    def _candidates(self, term: Term) -> list[_Candidate]:
        """The list is shared, and must not be changed."""
        return self._once("candidates", term, self._known_candidates, self._find_candidates)

    def _once(
        self,
        task: recursion.Task,
        term: Term,
        known: dict[Term, _Result],
        find: Callable[[Term], _Result],
    ) -> _Result:
        """Each task is done once for a term, whether it succeeds or fails."""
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
        """If one term has a problem, the others are still searched for theirs."""
        found = []
        failure = None
        for term in parts:
            try:
                found.append(self._candidates(term))
            except KeywordError as error:
                self.pass_over(error)
                failure = error
        if failure:
            raise failure
        return found

    def _find_candidates(self, term: Term) -> list[_Candidate]:
        if isinstance(term, terms.Deferred):
            return self._of_deferred(term)
        if isinstance(term, Intended):
            return [
                _Candidate(shape, exclusions, term.on(shape).join(intent))
                for shape, exclusions, intent in self._candidates(term.term)
            ]
        if isinstance(term, terms.Leaning):
            return self._candidates(self._side_of(term))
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

    def _side_of(self, term: terms.Leaning) -> Term:
        return term.wide if self._is_wide else term.narrow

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
        each = iter(
            self._candidates_of_each(part for part in parts if not isinstance(part, terms.Not))
        )
        for part in parts:
            if isinstance(part, terms.Not):  # these first two cases are products too, done quicker
                spend(len(product))
                product = [candidate.without(part.term) for candidate in product]
            elif product is _EVERY_CANDIDATE:
                product = sorted(next(each), key=lambda found: _TYPE_ORDER[type(found.shape)])
                spend(len(product))
            else:
                with blamed(part.origin if isinstance(part, terms.Deferred) else None):
                    product = self._product(product, next(each))
        return product

    def _product(self, lefts: list[_Candidate], rights: list[_Candidate]) -> list[_Candidate]:
        product: dict[_Candidate, None] = {}
        for left in lefts:
            for right in rights:
                if left.exclusions and _are_rivals(left, right):
                    spend(1)
                    continue
                shape = operations.intersect(left.shape, right.shape, self)
                if shape is not None:
                    exclusions = tuple(dict.fromkeys(left.exclusions + right.exclusions))
                    product[_Candidate(shape, exclusions, left.intent.join(right.intent))] = None
            # Only growth counts: a long `anyOf` or `enum` is as wide as its author made it.
            _check_width(len(product) - max(len(lefts), len(rights)))
        return list(product)

    # Between the steps: narrowing.

    def _as_meant(self, term: Term) -> Expansion:
        return self._once("narrow", term, self._known_meant, self._find_meant)

    def _find_meant(self, term: Term) -> Expansion:
        candidates = self._candidates(term)
        if all(found.intent == NO_INTENT and not _rivals(found.exclusions) for found in candidates):
            return Expansion(self._expand(term))
        unmeant = [found for found in candidates if found.intent.is_unmeant_type]
        meant = self._narrow([found for found in candidates if not found.intent.is_unmeant_type])
        if not meant.shapes:
            return self._narrow(unmeant)
        if unmeant:
            return meant._replace(changes=meant.changes | {Change.IMPLIED_TYPE})
        return meant

    def _narrow(self, candidates: list[_Candidate]) -> Expansion:
        """Take of each candidate the narrowest version that has an instance.

        Only the shape is narrowed. What is subtracted from it stays as the standard reads it.
        """
        shapes: list[Shape] = []
        changes: set[Change] = set()
        overlaps: set[Origin] = set()
        slips: _Slips | None = None  # found only if a subtraction takes anything
        for shape, exclusions, intent in candidates:
            if not exclusions and not isinstance(shape, (terms.Object, terms.Array)):
                shapes.append(shape)
                continue
            for narrowed in self._narrowings(shape, intent):
                pieces = self._resolve([_Candidate(narrowed.shape, exclusions)])
                meant = exclusions
                if pieces != (narrowed.shape,) and _rivals(exclusions):
                    slips = self._slips(candidates) if slips is None else slips
                    meant = _without_slips(exclusions, slips)
                if meant != exclusions:
                    changes.add(Change.OVERLAP)
                    pieces = self._resolve([_Candidate(narrowed.shape, meant)])
                if _calls_for_caution(narrowed.shape, pieces):
                    overlaps.update(_one_of_origins(meant))
                if pieces:
                    shapes += pieces
                    changes |= narrowed.changes
                    break
        return Expansion(_distinct(shapes), frozenset(changes), frozenset(overlaps))

    def _narrowings(self, shape: Shape, intent: Intent) -> Iterator[Narrowing]:
        for narrowed in narrowings(shape, intent, self, must_close=self._must_close):
            if not (narrowed.changes and operations.is_empty(narrowed.shape, self)):
                yield narrowed

    def _slips(self, candidates: list[_Candidate]) -> _Slips:
        """Nobody writes a branch that can never be chosen, so its author meant `anyOf`.

        It must be so both here and in the schema that has the `oneOf`. What is around that may
        list keys that give the branch a value, or may only have taken its values away.
        """
        slips = {}
        for branches, here in self._without_values(candidates).items():
            assert branches.holder is not None
            in_holder = self._once("slips", branches.holder, self._known_slips, self._find_slips)
            slips[branches] = here & in_holder.get(branches, frozenset())
        return slips

    def _find_slips(self, holder: Term) -> _Slips:
        candidates = self._candidates(holder)
        meant = [found for found in candidates if not found.intent.is_unmeant_type]
        return self._without_values(meant or candidates)

    def _without_values(self, candidates: list[_Candidate]) -> _Slips:
        """The branches to which the others leave no value that is made of its listed keys."""
        has_value: defaultdict[terms.Branches, dict[int, bool]] = defaultdict(dict)
        for shape, exclusions, intent in candidates:
            closing = (
                intent._replace(allows_others=False) if isinstance(shape, terms.Object) else intent
            )
            narrowed = next(self._narrowings(shape, closing), None)
            for exclusion in _rivals(exclusions) if narrowed else ():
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
        return self._resolve(self._candidates(term))

    def _resolve(self, candidates: Iterable[_Candidate]) -> tuple[Shape, ...]:
        """What is left of the candidates when their exclusions are subtracted."""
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
        _check_width(len(pieces))
        return list(pieces)

    def _subtract(self, shape: Shape, term: Term, origin: Origin | None) -> list[Shape]:
        """The values of the shape that are not in the term, as shapes that may overlap."""
        if isinstance(term, terms.Not):
            product = self._product([_Candidate(shape)], self._candidates(term.term))
            return list(self._resolve(product))
        if isinstance(term, Intended):
            return self._subtract(shape, term.term, origin)
        if isinstance(term, terms.Leaning):
            return self._subtract(shape, self._opposite._side_of(term), origin)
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
            pieces = [piece for kept in pieces for piece in self._less(kept, other, origin)]
        return pieces

    def _less(self, shape: Shape, other: Shape, origin: Origin | None) -> list[Shape]:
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
            if index != term.own and index not in term.spared:
                spend(1)
                pieces = self._subtract_from_each(pieces, branches.terms[index], origin)
            if not pieces:
                break
        return pieces


def _without_slips(exclusions: tuple[_Exclusion, ...], slips: _Slips) -> tuple[_Exclusion, ...]:
    """Less the overlaps in which either branch is a slip."""
    meant = []
    for exclusion in exclusions:
        term = exclusion.term
        if not isinstance(term, terms.AnyOther) or not (spared := slips.get(term.branches)):
            meant.append(exclusion)
        elif term.own not in spared:
            meant.append(exclusion._replace(term=terms.AnyOther(term.branches, term.own, spared)))
    return tuple(meant)


def _rivals(exclusions: tuple[_Exclusion, ...]) -> list[_Exclusion]:
    """Those that come from a `oneOf` that is read as it was meant."""
    return [
        exclusion
        for exclusion in exclusions
        if isinstance(exclusion.term, terms.AnyOther) and exclusion.term.branches.holder
    ]


def _are_rivals(left: _Candidate, right: _Candidate) -> bool:
    """Whether they come from different branches of one `oneOf`, and so share no value."""
    return any(
        one.branches is other.branches and one.own != other.own
        for other, _ in right.exclusions
        if isinstance(other, terms.AnyOther)
        for one, _ in left.exclusions
        if isinstance(one, terms.AnyOther)
    )


def _distinct(shapes: list[Shape]) -> tuple[Shape, ...]:
    """Most terms have one shape, which is then spared its hash."""
    return tuple(dict.fromkeys(shapes) if len(shapes) > 1 else shapes)


def _calls_for_caution(shape: Shape, pieces: tuple[Shape, ...]) -> bool:
    """Whether subtracting took all of an object, or any part of a shape of another type."""
    if isinstance(shape, terms.Object):
        return not pieces
    return pieces != (shape,)


def _one_of_origins(exclusions: Iterable[_Exclusion]) -> list[Origin]:
    return [origin for _, origin in exclusions if origin and origin.keyword == "oneOf"]


def _check_width(alternatives: int) -> None:
    if alternatives > MAX_ALTERNATIVES:
        reason = (
            f"expands to more than {MAX_ALTERNATIVES:,} alternatives. Give the branches a "
            'required "const" property that tells them apart, or combine fewer conditions.'
        )
        raise refusal("unsupported", reason)
