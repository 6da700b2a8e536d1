"""Turn a schema into its plan: read, expand, lay out, and prune what can never be written.

One pass through those steps is an *attempt*. A keyword that cannot be enforced fails the attempt,
which goes on only to find more such keywords, and the next attempt drops them all. That finds every
problem for a refusal to list, and is also what `relax` asks for.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import TypeVar

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Change, JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import metered, spend
from vllm_structured_plugin.compiler.schema.algebra.expansion import Algebra, Expansion
from vllm_structured_plugin.compiler.schema.diagnostics import cautions, contradictions
from vllm_structured_plugin.compiler.schema.diagnostics.blame import KeywordError, Origin, Problems
from vllm_structured_plugin.compiler.schema.keywords import is_schema
from vllm_structured_plugin.compiler.schema.plan import cardinality, layout, pruning, repeats
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.read.document import Document
from vllm_structured_plugin.compiler.schema.read.reader import Reader
from vllm_structured_plugin.compiler.schema.terms import Term

_Result = TypeVar("_Result")

_REDUCED_ATTEMPTS = 8  # each takes as long as the first, and may find only one more problem


def plan(schema: Json, style: JsonStyle, limits: Limits, use: Callable[[Plan], _Result]) -> _Result:
    """Return what `use` makes of the plan. It may blame a keyword too, such as a large pattern.

    Raise RefusalError, unless the style lets it drop each keyword that has a problem.
    """
    if not is_schema(schema):
        raise RefusalError(Problem("invalid", "a schema must be an object, true or false.", ""))
    document = Document(schema)
    problems: Problems = {}
    tries_again = (style.relax or style.is_best_effort) and not style.has_reduced_limits
    while True:
        found = _plan(document, problems, style, limits)
        try:
            return use(found)
        except KeywordError as error:
            was_dropped_already = error.origin in problems
            problems[error.origin] = error.problem
            if was_dropped_already or not tries_again:
                raise RefusalError(*_located(document, problems)) from None


def _plan(document: Document, problems: Problems, style: JsonStyle, limits: Limits) -> Plan:
    try:
        found = _attempt_until_planned(document, problems, style, limits)
    except RefusalError as error:  # no keyword is to blame, so none can be dropped
        fatal = error.problems[0]
        fatal = replace(fatal, pointer=fatal.pointer or "")
        raise RefusalError(*_located(document, problems), fatal) from None
    dropped = _located(document, problems)
    has_mistakes = any(problem.category not in ("unsupported", "limit") for problem in dropped)
    may_drop = style.is_best_effort or (style.relax and not has_mistakes)
    if found is None or (dropped and not may_drop):
        raise RefusalError(*dropped)
    return replace(found, dropped=dropped)


def _attempt_until_planned(
    document: Document, problems: Problems, style: JsonStyle, limits: Limits
) -> Plan | None:
    """Make attempts and add to `problems`. Return None if there is no use in another."""
    relaxes = style.relax or style.is_best_effort
    is_reduced = style.has_reduced_limits and style.is_best_effort
    for _ in range(_REDUCED_ATTEMPTS) if is_reduced else count():
        attempt = _Attempt(document, problems, style, limits)
        try:
            with metered(limits.max_expanded_size):
                found = attempt.plan()
        except KeywordError as error:
            failed = attempt.problems_found or {error.origin: error.problem}
        except RefusalError:
            if not attempt.problems_found:
                raise
            failed = attempt.problems_found
        else:
            if found is not None:
                return found
            failed = attempt.problems_found
        were_dropped_already = bool(failed) and failed.keys() <= problems.keys()
        problems.update(failed)
        if were_dropped_already:
            return None
        if not relaxes and any(problem.category == "limit" for problem in failed.values()):
            return None  # it is refused in any case, and each further attempt may be as slow
    return None


def _located(document: Document, problems: Problems) -> tuple[Problem, ...]:
    return tuple(
        replace(problem, pointer=document.pointers.to(origin.node), keyword=origin.keyword)
        for origin, problem in problems.items()
    )


class _Attempt:
    """An attempt reads the schema once, without the keywords that have a problem."""

    def __init__(
        self, document: Document, problems: Problems, style: JsonStyle, limits: Limits
    ) -> None:
        self._document = document
        self._problems = problems
        self._style = style
        self._limits = limits
        self._reader = Reader(document, problems, style, limits.max_choices)
        self._algebra = Algebra(limits.max_reference_depth, must_close=style.closed_objects)
        self.problems_found = self._algebra.problems_found
        self._forms: dict[Term, list[Form]] = {}
        self._changes: dict[Term, frozenset[Change]] = {}
        self._overlaps: set[Origin] = set()
        self._parents: dict[Term, list[Term]] = {}  # has every term that has been met

    def plan(self) -> Plan | None:
        """Return the plan, or None if it found problems or dropped keywords and must be redone."""
        root = self._reader.term(self._document.root)
        self._parents[root] = []
        self._lay_out_from(root, self._algebra.as_intended(root))
        if self.problems_found:
            return None
        writable = pruning.writable_terms(self._forms, self._parents)

        # Where what was meant has no instance, the standard's reading holds: innermost first.
        narrowed = [term for term in reversed(self._forms) if self._changes[term]]
        for term in narrowed:
            if term not in writable:
                self._lay_out_from(term, self._algebra.unnarrowed(term))
                if self.problems_found:
                    return None
                writable = pruning.writable_terms(self._forms, self._parents)
        if root not in writable:
            self._drop_or_refuse_contradiction()
            return None

        forms = {term: pruning.prune(options, writable) for term, options in self._forms.items()}
        for options in forms.values():
            options[:] = [cardinality.with_reserve(form, forms, self._algebra) for form in options]
        if self.problems_found:
            return None
        if self._style.intended:
            forms = repeats.loosened(forms)
        changes = frozenset(self._reader.changes).union(*self._changes.values())
        every_form = (form for options in forms.values() for form in options)
        found = cautions.find(self._document, every_form, self._overlaps)
        return Plan(root, forms, changes=changes, cautions=found)

    def _lay_out_from(self, top: Term, expansion: Expansion) -> None:
        """Lay out the term as given, and every new term below it as it was meant."""
        queue = self._lay_out(top, expansion)
        for term in queue:  # breadth first: the queue grows as it is read
            try:
                queue.extend(self._lay_out(term, self._algebra.as_intended(term)))
            except KeywordError as error:
                self._algebra.note_problem(error)

    def _lay_out(self, term: Term, expansion: Expansion) -> list[Term]:
        """Lay out one term, and return its children that had not been met before."""
        self._changes[term] = expansion.changes
        self._overlaps |= expansion.overlaps
        forms = layout.forms(expansion.shapes, self._algebra)
        self._forms[term] = forms
        new_children = []
        for child in dict.fromkeys(child for form in forms for child in pruning.children(form)):
            spend(4)
            if child not in self._parents:
                new_children.append(child)
            self._parents.setdefault(child, []).append(term)
        return new_children

    def _drop_or_refuse_contradiction(self) -> None:
        location = contradictions.innermost(self._document, self._reader, self._algebra)
        schema = self._reader.subschema(location)

        def is_unsatisfiable_without(dropped: Problems) -> bool:
            trial = _Attempt(self._document, self._problems | dropped, self._style, self._limits)
            return trial._algebra.is_unsatisfiable(trial._reader.term(location))

        dropped: Problems = {}
        if self._style.is_best_effort:
            dropped = contradictions.to_drop(schema, is_unsatisfiable_without)
        if dropped.keys() <= self._problems.keys():  # another attempt would end the same way
            raise RefusalError(contradictions.explain(self._document, schema))
        self._problems.update(dropped)
