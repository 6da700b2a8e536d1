"""Check that a set or a map that must have several entries never runs out of distinct values.

A mask looks ahead only as far as the end of the open entry. So whatever the earlier entries were,
each that must still come needs a value that is left. It may be longer than the shortest, and the
form's `reserve` says by how much, for `finish_within_budget`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.regex.graph import START, breadth_first
from vllm_structured_plugin.compiler.schema.algebra.objects import Oracle
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.logic import both
from vllm_structured_plugin.compiler.schema.plan import examples
from vllm_structured_plugin.compiler.schema.plan.examples import Examples
from vllm_structured_plugin.compiler.schema.plan.forms import Form, ListForm, ObjectForm
from vllm_structured_plugin.compiler.schema.terms import AllOf, Array, Term
from vllm_structured_plugin.program.assembler import common_prefix

_SPLIT_TOKENS = 2  # what differs may stand within a token, and split it twice


def with_reserve(form: Form, forms: Mapping[Term, list[Form]], oracle: Oracle) -> Form:
    """Add the form's reserve, or refuse a set that could run out. `forms` must be pruned."""
    if isinstance(form, ListForm) and form.is_set:
        with blamed(form.shape.unique):
            return replace(form, reserve=_of_set(form, forms, oracle))
    if isinstance(form, ObjectForm) and (form.last or form.min_properties > len(form.required) + 1):
        count = max(form.min_properties, 2)
        keys = [examples.texts(extra.key, count) for extra in form.extras + form.last]
        return replace(form, reserve=max(map(_reserve, keys), default=0))
    return form


def _of_set(form: ListForm, forms: Mapping[Term, list[Form]], oracle: Oracle) -> int:
    needs: dict[Term, int] = {}
    for position, item in _mandatory_items(form):
        needs[item] = max(needs.get(item, 0), _values_needed(form.shape, position, item, oracle))
    reserve = 0
    for item, needed in needs.items():
        found = Examples(forms, needed).of(item) if needed > 1 else []
        if needed > 1 and len(found) < needed:
            raise refusal(
                "unsupported",
                f"needs {needed} different values for an item, and only {len(found)} were found. "
                'Allow more values, or lower "minItems".',
            )
        reserve = max(reserve, _reserve(found))
    return reserve


def _mandatory_items(form: ListForm) -> Iterator[tuple[int, Term]]:
    """Yield each item that may have to come, with the first position at which it can."""
    graph = form.items
    positions = breadth_first([START], lambda node: (target for _, target in graph.edges[node]))
    for node, position in positions.items():
        for item, target in graph.edges[node]:
            if form.is_mandatory(node, target):
                yield position, item


def _values_needed(shape: Array, position: int, item: Term, oracle: Oracle) -> int:
    """Return one more than the number of values that the earlier items can have used up."""
    parts = item.parts if isinstance(item, AllOf) else (item,)
    counts = [wanted.min_count for wanted in shape.contains if wanted.item in parts]
    if counts:  # an earlier item with such a value has been counted too
        return max(counts)
    apart = sum(oracle.is_unsatisfiable(both(earlier, item)) for earlier in shape.prefix[:position])
    return 1 + position - apart


def _reserve(texts: list[str]) -> int:
    """Return the most extra tokens: one for each byte in which a text differs from the first."""
    reserve = 0
    first = texts[0].encode() if texts else b""
    for text in map(str.encode, texts[1:]):
        head = len(common_prefix(first, text))
        tail = len(common_prefix(first[head:][::-1], text[head:][::-1]))
        reserve = max(reserve, len(text) - head - tail + _SPLIT_TOKENS)
    return reserve
