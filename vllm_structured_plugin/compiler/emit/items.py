"""Turn an array's form into a rule for its items."""

from __future__ import annotations

from vllm_structured_plugin.compiler.emit.notation import ArrayNotation
from vllm_structured_plugin.compiler.regex.graph import START
from vllm_structured_plugin.compiler.schema.plan import repeats
from vllm_structured_plugin.compiler.schema.plan.forms import ListForm, SetForm
from vllm_structured_plugin.program.assembler import LOOSE, Assembler
from vllm_structured_plugin.program.instructions import Address


def write(asm: Assembler, form: ListForm | SetForm, notation: ArrayNotation) -> Address:
    if isinstance(form, SetForm) and not form.is_loose:
        return notation.open(_set_of_literals(asm, form, notation))
    if isinstance(form, SetForm):
        body = _loose_set_of_literals(asm, form, notation)
        scope = asm.scope(body, notation.close(), form.max_length, is_loose=True)
        return notation.open(scope)
    if not form.is_set:
        return notation.open(_list(asm, form, notation, notation.close()))
    body = _list(asm, form, notation, asm.done)
    is_loose = form.is_loose and not repeats.has_exact_items(form)
    scope = asm.scope(body, notation.close(), form.shape.max_length, is_loose=is_loose)
    return notation.open(scope)


def _list(asm: Assembler, form: ListForm, notation: ArrayNotation, close: Address) -> Address:
    """Write a list. The address is a node of the items' graph, and the register counts items.

    A loose set is not counted here, since a dropped duplicate must not count as an item.
    """
    graph = form.items
    is_loose = form.is_loose and form.is_set
    max_length = None if is_loose else form.shape.max_length
    labels = [asm.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        options = [close] if graph.accepting[node] else []
        for item, target in edges:
            reserve = None
            if is_loose and (target == node or not repeats.has_exact_items(form)):
                reserve = LOOSE
            elif form.is_set:
                reserve = form.reserve if form.is_mandatory(node, target) else 0
            entry = notation.item(item, labels[target], reserve)
            if node != START:
                separator = notation.marked_separator if reserve == LOOSE else notation.separator
                entry = separator(entry)
            # The items that must still come count against the limit.
            limit = None if max_length is None else max_length - graph.distances[target]
            options.append(asm.count(limit, entry))
        asm.bind(labels[node], notation.gap(asm.fork(options)))
    return labels[START]


def _set_of_literals(asm: Assembler, form: SetForm, notation: ArrayNotation) -> Address:
    """Give each literal a bit of the register, and unroll the count up to `min_length`."""
    close = notation.close()

    def item(then: Address, *, is_first: bool) -> Address:
        entry = _new_literal(asm, form, notation, then, reserve=None)
        if not is_first:
            entry = notation.separator(entry)
        return asm.if_fewer_claimed(form.max_length, entry)

    long_enough = asm.label()
    asm.bind(long_enough, notation.gap(asm.fork((close, item(long_enough, is_first=False)))))
    after_first = long_enough
    for _ in range(form.min_length - 1):
        after_first = notation.gap(item(after_first, is_first=False))
    first = item(after_first, is_first=True)
    empty = close if form.min_length == 0 else asm.fail
    return notation.gap(asm.fork((first, empty)))


def _loose_set_of_literals(asm: Assembler, form: SetForm, notation: ArrayNotation) -> Address:
    """Write a loose set. The register keeps only the mandatory items distinct."""
    long_enough = asm.label()
    any_literal = notation.literal_item(form.texts, long_enough, LOOSE)
    another = notation.marked_separator(any_literal)
    asm.bind(long_enough, notation.gap(asm.fork((asm.done, another))))
    if form.min_length <= 1:
        empty = asm.done if form.min_length == 0 else asm.fail
        return notation.gap(asm.fork((any_literal, empty)))

    after_first = asm.call(long_enough, asm.done)  # which clears the register
    for _ in range(form.min_length - 1):
        item = _new_literal(asm, form, notation, after_first, LOOSE)
        after_first = notation.gap(notation.separator(item))
    return notation.gap(_new_literal(asm, form, notation, after_first, LOOSE))


def _new_literal(
    asm: Assembler, form: SetForm, notation: ArrayNotation, then: Address, reserve: int | None
) -> Address:
    options = [
        asm.claim(bit, notation.literal_item((text,), then, reserve))
        for bit, text in enumerate(form.texts)
    ]
    return asm.fork(options, may_run_out=True)
