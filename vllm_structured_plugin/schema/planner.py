"""From a schema to its plan: read, expand, lay out, and prune what can never be written."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import metered, spend
from vllm_structured_plugin.regular.graph import Graph
from vllm_structured_plugin.schema.algebra import Algebra
from vllm_structured_plugin.schema.blame import KeywordError
from vllm_structured_plugin.schema.document import Document
from vllm_structured_plugin.schema.forms import Form, ListForm, ObjectForm, Plan, SetForm
from vllm_structured_plugin.schema.layout import Layout
from vllm_structured_plugin.schema.reader import Reader
from vllm_structured_plugin.schema.terms import Origin, Term


def plan(schema: Any, style: JsonStyle, limits: Options) -> Plan:
    """Each keyword that cannot be enforced is set aside and the schema is read again without it.
    That finds every problem for a refusal, and is also what `relax` asks for."""
    if not isinstance(schema, dict | bool):
        raise RefusalError(Problem("invalid", "a schema must be an object, true or false.", ""))
    document = Document(schema)
    problems: dict[Origin, Problem] = {}
    fatal: tuple[Problem, ...] = ()
    while True:
        try:
            with metered(limits.max_expanded_size):
                found = _attempt(document, problems, style, limits)
            break
        except KeywordError as error:
            stuck = error.origin in problems or (
                error.problem.category == "limit" and not style.relax
            )
            problems[error.origin] = error.problem
            if stuck:
                found = None
                break
        except RefusalError as error:
            found, fatal = (
                None,
                (replace(error.problems[0], pointer=error.problems[0].pointer or ""),),
            )
            break
    located = [
        replace(problem, pointer=document.pointer(origin.node), keyword=origin.keyword)
        for origin, problem in problems.items()
    ]
    droppable = all(problem.category in ("unsupported", "limit") for problem in located)
    if found is None or (located and not (style.relax and droppable)):
        raise RefusalError(*located, *fatal)
    return replace(found, dropped=tuple(located))


def _attempt(
    document: Document, problems: dict[Origin, Problem], style: JsonStyle, limits: Options
) -> Plan:
    reader = Reader(
        document, problems, closed_objects=style.closed_objects, max_choices=limits.max_choices
    )
    algebra = Algebra(limits.max_reference_depth)
    layout = Layout(algebra, problems)
    root = reader.term(document.root)
    forms: dict[Term, list[Form]] = {}
    users: dict[Term, list[Term]] = {root: []}
    queue = [root]
    for term in queue:
        forms[term] = layout.forms(term)
        for child in dict.fromkeys(child for form in forms[term] for child in _children(form)):
            spend(4)
            if child not in users:
                queue.append(child)
            users.setdefault(child, []).append(term)

    # A term can be written if one of its forms needs only terms that can.
    writable: set[Term] = set()
    waiting = dict.fromkeys(reversed(queue))
    while waiting:
        retry: dict[Term, None] = {}
        for term in waiting:
            retry.pop(term, None)
            if term not in writable and any(_pruned(form, writable) for form in forms[term]):
                writable.add(term)
                retry.update(dict.fromkeys(users[term]))
        waiting = retry
    if root not in writable:
        raise RefusalError(_contradiction(document, reader, algebra))
    return Plan(root, {t: [*filter(None, (_pruned(f, writable) for f in forms[t]))] for t in queue})


def _contradiction(document: Document, reader: Reader, algebra: Algebra) -> Problem:
    """Follow what is required down to the innermost part that has no instance."""
    places, seen = [document.root], set()
    while places:
        place = places.pop()
        own = reader.assertions(place)
        seen.add(own.node)
        properties = own.keywords.get("properties", {})
        needed = [properties.get(name, True) for name in own.keywords.get("required", ())]
        needed += own.keywords.get("allOf", ())
        needed += [own.tuple_items()[1]] * bool(own.keywords.get("minItems"))
        inner = [document.child(place, schema) for schema in needed if isinstance(schema, dict)]
        inner += [document.follow(place, "$ref")] if "$ref" in own.keywords else []
        places = [p for p in inner if id(p.schema) not in seen and algebra.is_void(reader.term(p))]
    named = ", ".join(f'"{keyword}"' for keyword in own.keywords) or "false"
    reason = (
        f"no JSON value of finite size satisfies this ({named}). Look for keywords that contradict "
        "each other, and for a required property that must contain itself."
    )
    return Problem("unsatisfiable", reason, document.pointer(own.node))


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
