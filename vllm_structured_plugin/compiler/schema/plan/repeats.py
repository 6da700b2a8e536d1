"""Decide which sets and objects are *loose*: a duplicate may be generated, and is then dropped.

The text must be valid without the duplicate. So an entry that is mandatory, or whose position
matters, stays *exact*: the masks forbid a duplicate there. All that lies within an exact entry is
exact too, since the masks compare that entry by its tokens.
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
    """Count the first items of a set that are mandatory, or have a position of their own."""
    if isinstance(form, SetForm):
        return form.min_length
    return max(form.shape.min_length, len(form.shape.prefix))


def has_exact_items(form: ListForm) -> bool:
    """Return whether any item is exact. A first item need not be: it is never a duplicate."""
    return bool(form.shape.prefix or form.shape.contains) or form.shape.min_length > 1


def _loosened(form: Form) -> Form:
    if isinstance(form, ObjectForm) and not form.last:
        return replace(form, is_loose=True)
    if isinstance(form, SetForm) and form.max_length > max(fixed_items(form), 1):
        return replace(form, is_loose=True)
    if isinstance(form, ListForm) and form.is_set and not form.shape.contains:
        max_length = form.shape.max_length
        return replace(form, is_loose=max_length is None or max_length > fixed_items(form))
    return form
