"""Turns an array's form into a rule for its items."""

from __future__ import annotations

from vllm_structured_plugin.codegen.notation import ArrayNotation
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.regular.graph import START
from vllm_structured_plugin.schema.forms import ListForm, SetForm


def write(asm: Assembler, form: ListForm | SetForm, notation: ArrayNotation) -> Address:
    if isinstance(form, SetForm):
        return notation.open(_set_of_literals(asm, form, notation))
    if form.is_set:
        return notation.open(asm.scope(_list(asm, form, notation, asm.done), notation.close()))
    return notation.open(_list(asm, form, notation, notation.close()))


def _list(asm: Assembler, form: ListForm, notation: ArrayNotation, close: Address) -> Address:
    """The address says which node of the items' graph is reached; the register counts items."""
    graph = form.items
    longest = form.shape.longest
    labels = [asm.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        options = [close] if graph.accepting[node] else []
        for item, target in edges:
            reserve = None
            if form.is_set:
                reserve = form.reserve if form.is_owed(node, target) else 0
            entry = notation.item(item, labels[target], reserve)
            if node != START:
                entry = notation.separator(entry)
            # The items that must still come count against the limit.
            limit = None if longest is None else longest - graph.distances[target]
            options.append(asm.count(limit, entry))
        asm.bind(labels[node], notation.gap(asm.fork(options)))
    return labels[START]


def _set_of_literals(asm: Assembler, form: SetForm, notation: ArrayNotation) -> Address:
    """The register has a bit for each literal. The count up to `shortest` is in the address."""
    close = notation.close()

    def item(then: Address, *, is_first: bool) -> Address:
        options = [
            asm.claim(bit, notation.literal_item(text, then)) for bit, text in enumerate(form.texts)
        ]
        entry = asm.fork(options, may_run_out=True)
        if not is_first:
            entry = notation.separator(entry)
        return asm.if_fewer_claimed(form.longest, entry)

    long_enough = asm.label()
    asm.bind(long_enough, notation.gap(asm.fork((close, item(long_enough, is_first=False)))))
    after_first = long_enough
    for _ in range(form.shortest - 1):
        after_first = notation.gap(item(after_first, is_first=False))
    first = item(after_first, is_first=True)
    empty = close if form.shortest == 0 else asm.fail
    return notation.gap(asm.fork((first, empty)))
