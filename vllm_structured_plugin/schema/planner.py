"""From a schema to its plan: read, expand, lay out, and prune what can never be written."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import metered, spend
from vllm_structured_plugin.regular.graph import Graph
from vllm_structured_plugin.schema import cautions, contradictions
from vllm_structured_plugin.schema.algebra import Algebra, Expansion
from vllm_structured_plugin.schema.blame import KeywordError
from vllm_structured_plugin.schema.document import Document
from vllm_structured_plugin.schema.forms import Form, ListForm, ObjectForm, Plan, SetForm
from vllm_structured_plugin.schema.layout import Layout
from vllm_structured_plugin.schema.reader import Reader
from vllm_structured_plugin.schema.terms import Origin, Term

_HURRIED_ATTEMPTS = 8  # each takes as long as the first, and may find only one more problem


def plan(schema: Any, style: JsonStyle, limits: Options) -> Plan:
    """Each keyword that cannot be enforced is set aside and the schema is read again without it.
    That finds every problem for a refusal, and is also what `relax` asks for."""
    if not isinstance(schema, dict | bool):
        raise RefusalError(Problem("invalid", "a schema must be an object, true or false.", ""))
    document = Document(schema)
    relaxes = style.relax or style.is_forgiven
    problems: dict[Origin, Problem] = {}
    fatal: tuple[Problem, ...] = ()
    found = None
    attempts = range(_HURRIED_ATTEMPTS) if style.is_hurried and style.is_forgiven else count()
    for _ in attempts:
        try:
            with metered(limits.max_expanded_size):
                found = _Attempt(document, problems, style, limits).plan()
            if found:
                break
        except KeywordError as error:
            is_stuck = error.origin in problems
            problems[error.origin] = error.problem
            if is_stuck or (error.problem.category == "limit" and not relaxes):
                break
        except RefusalError as error:
            fatal = (replace(error.problems[0], pointer=error.problems[0].pointer or ""),)
            break
    located = [
        replace(problem, pointer=document.pointer(origin.node), keyword=origin.keyword)
        for origin, problem in problems.items()
    ]
    has_mistakes = any(problem.category not in ("unsupported", "limit") for problem in located)
    may_drop = style.is_forgiven or (style.relax and not has_mistakes)
    if found is None or (located and not may_drop):
        raise RefusalError(*located, *fatal)
    return replace(found, dropped=tuple(located))


class _Attempt:
    """One reading of the schema, without the keywords that have a problem."""

    def __init__(
        self, document: Document, problems: dict[Origin, Problem], style: JsonStyle, limits: Options
    ) -> None:
        self._document = document
        self._problems = problems
        self._style = style
        self._limits = limits
        self._reader = Reader(document, problems, style, limits.max_choices)
        self._algebra = Algebra(limits.max_reference_depth, must_close=style.closed_objects)
        self._layout = Layout(self._algebra, problems)
        self._forms: dict[Term, list[Form]] = {}
        self._changes: dict[Term, frozenset[Change]] = {}
        self._overlaps: set[Origin] = set()
        self._users: dict[Term, list[Term]] = {}

    def plan(self) -> Plan | None:
        """None if it has set more keywords aside, and another attempt is due."""
        root = self._reader.term(self._document.root)
        self._users[root] = []
        self._lay_out(root, self._algebra.as_meant(root))
        writable = self._writable()
        # Where what was meant has no instance, the standard's reading holds: innermost first.
        for term in [term for term in reversed(self._forms) if self._changes[term]]:
            if term not in writable:
                self._lay_out(term, self._algebra.at_widest(term))
                writable = self._writable()
        if root not in writable:
            self._resolve_contradiction()
            return None
        forms = {
            term: [kept for form in options if (kept := _pruned(form, writable))]
            for term, options in self._forms.items()
        }
        changes = frozenset(self._reader.changes).union(*self._changes.values())
        written = (form for options in forms.values() for form in options)
        found = cautions.find(self._document, written, self._overlaps)
        return Plan(root, forms, changes=changes, cautions=found)

    def _lay_out(self, first: Term, expansion: Expansion) -> None:
        """The term, and every term below it that is new."""
        queue = [first]
        for term in queue:
            if term is not first:
                expansion = self._algebra.as_meant(term)
            shapes, self._changes[term], overlaps = expansion
            self._overlaps |= overlaps
            forms = self._forms[term] = self._layout.forms(shapes)
            for child in dict.fromkeys(child for form in forms for child in _children(form)):
                spend(4)
                if child not in self._users:
                    queue.append(child)
                self._users.setdefault(child, []).append(term)

    def _writable(self) -> set[Term]:
        """A term can be written if one of its forms needs only terms that can."""
        spend(len(self._forms) // 4)
        writable: set[Term] = set()
        waiting = dict.fromkeys(reversed(self._forms))
        while waiting:
            retry: dict[Term, None] = {}
            for term in waiting:
                retry.pop(term, None)
                if term not in writable and any(_pruned(f, writable) for f in self._forms[term]):
                    writable.add(term)
                    retry.update(dict.fromkeys(self._users[term]))
            waiting = retry
        return writable

    def _resolve_contradiction(self) -> None:
        place = contradictions.innermost(self._document, self._reader, self._algebra)

        def is_void_without(dropped: dict[Origin, Problem]) -> bool:
            other = _Attempt(self._document, self._problems | dropped, self._style, self._limits)
            return other._algebra.is_void(other._reader.term(place))

        dropped = {}
        if self._style.is_forgiven:
            dropped = contradictions.to_drop(self._reader, place, is_void_without)
        if dropped.keys() <= self._problems.keys():
            raise RefusalError(contradictions.explain(self._document, self._reader, place))
        self._problems.update(dropped)


def _children(form: Form) -> Iterator[Term]:
    if isinstance(form, ListForm):
        yield from (item for edges in form.items.edges for item, _ in edges)
    elif isinstance(form, ObjectForm):
        yield from (member.value for member in form.members)
        yield from (extra.value for extra in form.extras + form.last)


def _pruned(form: Form, writable: Container[Term]) -> Form | None:
    """The form without the parts that cannot be written, or None if it needs one of them."""
    if isinstance(form, SetForm):
        return form if form.shortest <= form.longest else None
    if isinstance(form, ListForm):
        edges = [[edge for edge in row if edge[0] in writable] for row in form.items.edges]
        items = Graph(edges, form.items.accepting)
        return ListForm(items.trimmed(), form.shape) if items.has_path(form.shape.longest) else None
    if not isinstance(form, ObjectForm):
        return form
    if any(member.required and member.value not in writable for member in form.members):
        return None
    members = tuple(member for member in form.members if member.value in writable)
    extras = tuple(extra for extra in form.extras if extra.value in writable)
    last = tuple(extra for extra in form.last if extra.value in writable)
    needed = max(form.fewest, sum(member.required for member in members) + bool(last))
    if (form.last and not last) or needed > len(members) + bool(extras or last):
        return None
    if form.most is not None and needed > form.most:
        return None
    return replace(form, members=members, extras=extras, last=last)
