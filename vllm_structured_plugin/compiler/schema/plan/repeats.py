"""Decides which sets and objects are *loose*: a repeat in them may be written, and then dropped.

The text must be valid without the repeat. So an entry that has to come, or whose position matters,
stays *exact*: the masks forbid a repeat there. All that lies within an exact entry is exact too,
since the masks judge that entry by its tokens.
"""

from __future__ import annotations

from dataclasses import replace

from vllm_structured_plugin.compiler.schema.plan import pruning
from vllm_structured_plugin.compiler.schema.plan.forms import Form, ListForm, ObjectForm, SetForm
from vllm_structured_plugin.compiler.schema.terms import Term


def loosened(forms: dict[Term, list[Form]]) -> dict[Term, list[Form]]:
    sets = (form for options in forms.values() for form in options if isinstance(form, ListForm))
    exact = pruning.terms_within(
        (one for one in sets if one.is_set and has_exact_items(one)), forms
    )
    return {
        term: options if term in exact else list(map(_loosened, options))
        for term, options in forms.items()
    }


def fixed_items(form: ListForm | SetForm) -> int:
    """How many of a set's first items must come, or have a position of their own."""
    if isinstance(form, SetForm):
        return form.shortest
    return max(form.shape.shortest, len(form.shape.prefix))


def has_exact_items(form: ListForm) -> bool:
    """A first item is never a repeat, so it need not be exact though it must come."""
    return bool(form.shape.prefix or form.shape.contains) or form.shape.shortest > 1


def _loosened(form: Form) -> Form:
    if isinstance(form, ObjectForm) and not form.last:
        return replace(form, is_loose=True)
    if isinstance(form, SetForm) and form.longest > max(fixed_items(form), 1):
        return replace(form, is_loose=True)
    if isinstance(form, ListForm) and form.is_set and not form.shape.contains:
        longest = form.shape.longest
        return replace(form, is_loose=longest is None or longest > fixed_items(form))
    return form
