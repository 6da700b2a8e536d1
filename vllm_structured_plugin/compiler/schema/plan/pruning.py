"""Remove the forms, and the parts of forms, that can never be written to their end.

The algebra cannot see that `{"required": ["next"], "properties": {"next": {"$ref": "#"}}}` has no
finite object. This does, as one finds the productive rules of a grammar: a term is *writable* if
one of its forms needs only terms that are.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex.graph import breadth_first
from vllm_structured_plugin.compiler.schema.plan.forms import (
    Branch,
    Form,
    ListForm,
    ObjectForm,
    SetForm,
)
from vllm_structured_plugin.compiler.schema.terms import Term


def children(form: Form) -> Iterator[Term]:
    if isinstance(form, ListForm):
        yield from (item for edges in form.items.edges for item, _ in edges)
    elif isinstance(form, ObjectForm):
        yield from (member.value for member in form.members)
        yield from (extra.value for extra in form.extras + form.last)
        branches = (branch for condition in form.conditions for branch in condition)
        yield from (member.value for branch in branches for member in branch.members)


def terms_within(tops: Iterable[Form], forms: Mapping[Term, list[Form]]) -> set[Term]:
    """Return every term that is reachable from these forms."""

    def children_of_all(some: Iterable[Form]) -> Iterator[Term]:
        return (child for form in some for child in children(form))

    found = set(breadth_first(children_of_all(tops), lambda term: children_of_all(forms[term])))
    spend(len(found) // 4)
    return found


def writable_terms(forms: dict[Term, list[Form]], parents: Mapping[Term, list[Term]]) -> set[Term]:
    spend(len(forms) // 4)
    writable: set[Term] = set()
    waiting = dict.fromkeys(reversed(forms))  # children mostly come first, so one round does most
    while waiting:
        next_round: dict[Term, None] = {}
        for term in waiting:
            next_round.pop(term, None)
            if term not in writable and any(_pruned(form, writable) for form in forms[term]):
                writable.add(term)
                next_round.update(dict.fromkeys(parents[term]))
        waiting = next_round
    return writable


def prune(forms: list[Form], writable: Container[Term]) -> list[Form]:
    pruned = (_pruned(form, writable) for form in forms)
    return [form for form in pruned if form is not None]


def _pruned(form: Form, writable: Container[Term]) -> Form | None:
    """Remove the parts that cannot be written. Return None if the form needs one of them."""
    if isinstance(form, SetForm):
        return form if form.min_length <= form.max_length else None
    if isinstance(form, ListForm):
        return _pruned_list(form, writable)
    if isinstance(form, ObjectForm):
        return _pruned_object(form, writable)
    return form


def _pruned_list(form: ListForm, writable: Container[Term]) -> ListForm | None:
    if all(item in writable for item in children(form)):  # its graph is already trimmed
        return form if form.items.has_path(form.shape.max_length) else None
    items = form.items.restricted(lambda item: item in writable)
    return ListForm(items.trimmed(), form.shape) if items.has_path(form.shape.max_length) else None


def _pruned_object(form: ObjectForm, writable: Container[Term]) -> ObjectForm | None:
    required = [member for member in form.members if member.required]
    if any(member.value not in writable for member in required):
        return None
    members = tuple(member for member in form.members if member.value in writable)
    extras = tuple(extra for extra in form.extras if extra.value in writable)
    last = tuple(extra for extra in form.last if extra.value in writable)
    if form.last and not last:
        return None

    needed = max(form.min_properties, len(required) + 1 if last else len(required))
    if not extras and needed > len(members) + bool(last):
        return None
    if form.max_properties is not None and needed > form.max_properties:
        return None
    names = {member.name for member in members} if form.conditions else set()
    conditions = tuple(tuple(_pruned_branches(one, names, writable)) for one in form.conditions)
    if not all(conditions):
        return None
    # A key that no branch is left with cannot come.
    lost = _names_in(form.conditions) - _names_in(conditions)
    members = tuple(member for member in members if member.name not in lost) if lost else members
    if (members, extras, last, conditions) == (form.members, form.extras, form.last, ()):
        return form
    return replace(form, members=members, extras=extras, last=last, conditions=conditions)


def _pruned_branches(
    condition: Iterable[Branch], names: Container[str], writable: Container[Term]
) -> Iterator[Branch]:
    """Yield the branches that can hold, each with just the members that it can have."""
    for branch in condition:
        kept = [one for one in branch.members if one.name in names and one.value in writable]
        if all(member in kept for member in branch.members if member.required):
            yield branch._replace(members=tuple(kept))


def _names_in(conditions: Iterable[Iterable[Branch]]) -> set[str]:
    return {member.name for one in conditions for branch in one for member in branch.members}
