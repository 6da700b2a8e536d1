"""Emit an object that has conditions, with its members in their declared order.

The register has a bit for each branch that the members so far have ruled out. A member may come
with a value, or be left out, only as some branch that is left allows. So each condition always has
a branch that can be completed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.compiler.emit.notation import ObjectNotation
from vllm_structured_plugin.compiler.schema.plan.forms import Branch, Member, ObjectForm
from vllm_structured_plugin.compiler.schema.terms import Term
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import LOOSE, Assembler
from vllm_structured_plugin.program.instructions import Address


class _Entries(NamedTuple):
    """These read the members from one of them on."""

    first: Address  # if none has come yet
    later: Address


class _Place(NamedTuple):
    """This is where a member stands among those of its condition."""

    branches: Sequence[Branch] = ()
    is_first: bool = True
    is_last: bool = True


def write(asm: Assembler, form: ObjectForm, notation: ObjectNotation, close: Address) -> Address:
    positions = {member.name: index for index, member in enumerate(form.members)}
    places: dict[str, _Place] = {}
    for branches in form.conditions:
        tested = {member.name for branch in branches for member in branch.members}
        names = sorted(tested, key=positions.__getitem__)
        places |= {name: _Place(branches, name == names[0], name == names[-1]) for name in names}
    entries = _unnamed(asm, form, notation, close)
    for member in reversed(form.members):
        entries = _prepend(asm, notation, member, places.get(member.name, _Place()), entries)
    return entries.first


def _unnamed(
    asm: Assembler, form: ObjectForm, notation: ObjectNotation, close: Address
) -> _Entries:
    if not form.extras:
        return _Entries(notation.gap(close), notation.gap(close))
    later = asm.label()
    reserve = LOOSE if form.is_loose else 0
    extra = asm.fork([notation.member(key, value, later, reserve) for key, value in form.extras])
    separator = notation.marked_separator if form.is_loose else notation.separator
    asm.bind(later, notation.gap(asm.fork((close, separator(extra)))))
    return _Entries(notation.gap(asm.fork((close, extra))), later)


def _prepend(
    asm: Assembler, notation: ObjectNotation, member: Member, place: _Place, rest: _Entries
) -> _Entries:
    """The bits are tested before the separator, which would otherwise be a dead end."""
    firsts = []
    laters = []
    for value, bits in _ways(member, place.branches).items():
        record = partial(_record, asm, place, bits)
        if value is None:
            first, later = record(rest.first), record(rest.later)
        else:
            written = notation.member(member.name, value, record(rest.later))
            first, later = notation.gap(written), notation.gap(notation.separator(written))
        firsts.append(first if place.is_first else asm.if_any_clear(bits, first))
        laters.append(later if place.is_first else asm.if_any_clear(bits, later))
    fork = partial(asm.fork, may_run_out=not place.is_first)
    return _Entries(fork(firsts), fork(laters))


def _ways(member: Member, branches: Sequence[Branch]) -> dict[Term | None, list[int]]:
    """Return each value of a member, with the bits of its branches. None leaves the member out."""
    if not branches:
        return {member.value: []} if member.required else {member.value: [], None: []}
    ways: dict[Term | None, list[int]] = {}
    for members, bit in branches:
        own = next((one for one in members if one.name == member.name), None)
        if own is not None:
            ways.setdefault(own.value, []).append(bit)
        if own is None or not own.required:
            ways.setdefault(None, []).append(bit)
    return ways


def _record(asm: Assembler, place: _Place, bits: list[int], then: Address) -> Address:
    """Rule out the other branches, or free all bits after the condition's last member."""
    every = [branch.bit for branch in place.branches]
    if place.is_last:
        return asm.for_bits(op.CLEAR_BIT, every, then)
    return asm.for_bits(op.SET_BIT, (bit for bit in every if bit not in bits), then)
