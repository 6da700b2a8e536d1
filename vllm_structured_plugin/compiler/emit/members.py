"""Turn an object's form into a rule for its members, in the orders that they may come in.

How one member is spelled is up to a notation: JSON's braces, or a style of a tool's arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from vllm_structured_plugin.common.constraint import JsonStyle, KeyOrder
from vllm_structured_plugin.compiler.emit import conditional, unordered
from vllm_structured_plugin.compiler.emit.notation import ObjectNotation
from vllm_structured_plugin.compiler.schema.plan.forms import Extra, Member, ObjectForm
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import LOOSE, Assembler
from vllm_structured_plugin.program.instructions import Address


def order_of(form: ObjectForm, notation: ObjectNotation, style: JsonStyle) -> KeyOrder:
    """Return the style's key order if the object allows it, or else the nearest stricter one."""
    if form.conditions:
        return KeyOrder.DECLARED
    order = style.key_order
    if order is KeyOrder.OPTIONAL_LATE and style.is_arguments:
        order = KeyOrder.OPTIONAL_FREE  # models order a tool's optional arguments in their own way
    if form.is_map and style.intended and order is not KeyOrder.DECLARED:
        order = KeyOrder.ANY
    if order is KeyOrder.ANY and not unordered.is_possible(form, notation, order):
        order = KeyOrder.FREE
    if order in (KeyOrder.FREE, KeyOrder.OPTIONAL_FREE) and not _may_be_reordered(form):
        order = KeyOrder.OPTIONAL_LATE if style.intended else KeyOrder.DECLARED
    if order is KeyOrder.OPTIONAL_LATE:
        is_possible = not form.last and unordered.is_possible(form, notation, order)
        return order if is_possible and _can_skip_a_member(form) else KeyOrder.DECLARED
    return order


def write(asm: Assembler, form: ObjectForm, notation: ObjectNotation, order: KeyOrder) -> Address:
    """Write the object. Members declared earlier get higher addresses, as drafting expects."""
    if order in (KeyOrder.ANY, KeyOrder.OPTIONAL_LATE):
        return notation.open(unordered.Writer(asm, form, notation, order).write())
    max_entries = None
    is_loose_map = form.is_loose and form.extras and not form.members
    if is_loose_map and (form.max_properties or 0) > form.min_properties:
        # The scope counts a map's keys, since a dropped duplicate must not count as one.
        max_entries, form = form.max_properties, replace(form, max_properties=None)
    is_scope = form.extras or form.last
    close = asm.done if is_scope else notation.close()
    if form.conditions:
        body = conditional.write(asm, form, notation, close)
    elif order is KeyOrder.DECLARED:
        body = _AsDeclared(asm, form, notation, close).write()
    else:
        required_orders = [_required_as_declared(form)]
        if order is KeyOrder.FREE and form.required not in required_orders:
            required_orders.append(form.required)
        body = _optional_anywhere(asm, form, notation, close, required_orders)
    if is_scope:
        is_loose = form.is_loose and form.min_properties <= len(form.required)
        body = asm.scope(body, notation.close(), is_loose=is_loose, max_entries=max_entries)
    return notation.open(body)


def is_reordered(form: ObjectForm, order: KeyOrder) -> bool:
    """Return whether the order rules out one that `KeyOrder.FREE` would allow."""
    if order in (KeyOrder.FREE, KeyOrder.ANY):
        return False
    if order is KeyOrder.DECLARED and len(form.members) > max(len(form.required), 1):
        return True
    pairs = pairwise(member.required for member in form.members)
    if order is KeyOrder.OPTIONAL_LATE and (True, False) in pairs:
        return True
    return form.required != _required_as_declared(form)


def _can_skip_a_member(form: ObjectForm) -> bool:
    """Return whether any member follows an optional one in the declared order."""
    with_successor = form.members if form.extras else form.members[:-1]
    return not all(member.required for member in with_successor)


def _may_be_reordered(form: ObjectForm) -> bool:
    """Return whether the register has a bit for each optional member, and need not count."""
    if (
        form.max_properties is not None
        or form.min_properties > max(len(form.required), 1)
        or form.last
    ):
        return False
    return len(form.members) - len(form.required) <= op.REGISTER_BITS


def _required_as_declared(form: ObjectForm) -> tuple[str, ...]:
    return tuple(member.name for member in form.members if member.required)


def _unnamed(
    asm: Assembler, extras: Sequence[Extra], notation: ObjectNotation, then: Address, reserve: int
) -> Address:
    return asm.fork([notation.member(extra.key, extra.value, then, reserve) for extra in extras])


def _optional_anywhere(
    asm: Assembler,
    form: ObjectForm,
    notation: ObjectNotation,
    close: Address,
    required_orders: list[tuple[str, ...]],
) -> Address:
    """Write the required members in order, and the optional ones anywhere between them.

    The address says which required member is next, and the register which others have come.
    """
    is_loose = form.is_loose and bool(form.extras)
    extras_rule = _unnamed(asm, form.extras, notation, asm.done, LOOSE if is_loose else 0)
    rules = {
        member.name: notation.member(member.name, member.value, asm.done)
        for member in reversed(form.members)
    }
    optional_rules = [rules[member.name] for member in form.members if not member.required]

    def or_optional(entry: Address, after_optional: Address) -> Address:
        """Write the entry, or else an optional member that has not yet come."""
        claims = [
            asm.claim(bit, asm.call(rule, after_optional))
            for bit, rule in enumerate(optional_rules)
        ]
        return asm.fork((entry, asm.fork(claims, may_run_out=True)))

    # Once every required member has come, the object may close, or have unnamed members.
    satisfied = asm.label()
    extra = asm.call(extras_rule, satisfied) if form.extras else asm.fail
    any_other = or_optional(extra, satisfied)
    another = (notation.marked_separator if is_loose else notation.separator)(any_other)
    if not form.extras:  # a separator would be a dead end after the last optional member
        another = asm.if_fewer_claimed(len(optional_rules), another)
    asm.bind(satisfied, notation.gap(asm.fork((close, another))))

    # Before that, there is a state for each required member, to which optional ones lead back.
    may_be_empty = not form.required and form.min_properties == 0
    starts = [close] if may_be_empty else []
    for order in required_orders:
        next_member = any_other
        after = satisfied
        for name in reversed(order):
            before = asm.label()
            next_member = or_optional(asm.call(rules[name], after), before)
            asm.bind(before, notation.gap(notation.separator(next_member)))
            after = before
        starts.append(next_member)
    return notation.gap(asm.fork(starts))


class _AsDeclared:
    """This writes the members in the order of `properties`, from the last to the first.

    The register counts members up to `max_properties`. The count up to `min_properties` is
    unrolled: there is a copy of the code for each count.
    """

    def __init__(
        self, asm: Assembler, form: ObjectForm, notation: ObjectNotation, close: Address
    ) -> None:
        self._asm = asm
        self._form = form
        self._notation = notation
        self._close = close
        self._mandatory = 1 if form.last else 0  # how many members must follow the current one
        self._is_loose = form.is_loose and bool(form.extras)

    def write(self) -> Address:
        # by_count[n] reads the next member when n have come; the last entry also serves for more.
        by_count = self._unnamed_members()
        for member in reversed(self._form.members):
            by_count = self._prepend(member, by_count)
            if member.required:
                self._mandatory += 1
        may_be_empty = self._mandatory == 0 and self._form.min_properties == 0
        return self._close_or(by_count[0], may_close=may_be_empty)

    def _unnamed_members(self) -> list[Address]:
        """Write any extras and then one of `last`, and return an entry point for each count."""
        asm = self._asm
        form = self._form
        notation = self._notation
        highest = max(form.min_properties, 1)
        last = asm.fail
        if form.last:
            last = _unnamed(asm, form.last, notation, notation.gap(self._close), form.reserve)
        if not form.extras:
            counts = range(highest + 1)
            return [last if count + 1 >= form.min_properties else asm.fail for count in counts]

        after_extra = asm.label()
        reserve = LOOSE if self._is_loose else 0
        extra = self._counted(_unnamed(asm, form.extras, notation, after_extra, reserve))
        by_count = [asm.fork((last, extra))]
        asm.bind(after_extra, self._after_member(by_count[0], may_close=self._mandatory == 0))
        for count in reversed(range(highest)):
            if count >= form.min_properties:
                by_count.append(by_count[-1])
                continue
            extra = self._counted(_unnamed(asm, form.extras, notation, after_extra, form.reserve))
            by_count.append(asm.fork((last, extra)) if count + 1 == form.min_properties else extra)
            after_extra = self._after_member(by_count[-1], may_close=False)
        return by_count[::-1]

    def _prepend(self, member: Member, by_count: list[Address]) -> list[Address]:
        """Write the member before what follows it, and return the new entry points."""
        asm = self._asm
        continuations = []
        for count in range(1, len(by_count)):
            may_close = self._mandatory == 0 and count >= self._form.min_properties
            continuations.append(self._after_member(by_count[count], may_close=may_close))
        with_member = [self._named(member, then) for then in continuations]
        with_member.append(with_member[-1])  # the count in the address goes no higher
        if member.required:
            return with_member
        return [asm.fork(either) for either in zip(with_member, by_count, strict=True)]

    def _named(self, member: Member, then: Address) -> Address:
        if then == self._asm.fail:
            return then
        return self._counted(self._notation.member(member.name, member.value, then))

    def _counted(self, member: Address) -> Address:
        """Count a member, if the mandatory ones then still fit within `max_properties`."""
        if self._form.max_properties is None:
            return member
        return self._asm.count(self._form.max_properties - self._mandatory, member)

    def _after_member(self, next_member: Address, *, may_close: bool) -> Address:
        if next_member != self._asm.fail:
            if may_close and self._is_loose:
                separator = self._notation.marked_separator(next_member)
            else:
                separator = self._notation.separator(next_member)
            # At `max_properties` members, a separator would be a dead end.
            next_member = self._asm.count(self._form.max_properties, separator, add=0)
        return self._close_or(next_member, may_close=may_close)

    def _close_or(self, entry: Address, *, may_close: bool) -> Address:
        if may_close:
            entry = self._asm.fork((self._close, entry))
        if entry == self._asm.fail:
            return entry
        return self._notation.gap(entry)
