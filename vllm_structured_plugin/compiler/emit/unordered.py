"""Emit an object whose members may come out of order, with each required one and no duplicates.

In `KeyOrder.ANY` each member may come at any time. In `KeyOrder.OPTIONAL_LATE` it may come once the
required members that are declared before it have.

The register has a bit for each named member that could come twice. The address says how many
required members have come, and how many others if a bound on their number needs that.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.common.constraint import KeyOrder
from vllm_structured_plugin.compiler.emit.notation import ObjectNotation
from vllm_structured_plugin.compiler.schema.plan.forms import Extra, ObjectForm
from vllm_structured_plugin.program.assembler import LOOSE, Assembler
from vllm_structured_plugin.program.instructions import REGISTER_BITS, Address

_MAX_CLAIMS = 40_000  # in one object's code, which has one for each member at each count


class _Count(NamedTuple):
    """This counts the members that have been read."""

    required: int
    others: int


class _Optional(NamedTuple):
    rule: Address
    rank: int  # how many required members must come before it


def is_possible(form: ObjectForm, notation: ObjectNotation, order: KeyOrder) -> bool:
    required = _required_count(form)
    choices = len(form.members) if order is KeyOrder.ANY else len(form.members) - required + 1
    if (required + 1) * (_highest_count(form) + 1) * choices > _MAX_CLAIMS:
        return False
    if not _lacks_bits(form, order):
        return True
    if (order is KeyOrder.ANY and required > REGISTER_BITS) or form.min_properties > required + 1:
        return False
    # A mask can see that the names are used up only if nothing but a key must follow a separator.
    return notation.starts_with_key or form.is_loose


def _lacks_bits(form: ObjectForm, order: KeyOrder) -> bool:
    without_bit = 0 if order is KeyOrder.ANY else len(form.required)
    return len(form.members) + bool(form.last) - without_bit > REGISTER_BITS


def _required_count(form: ObjectForm) -> int:
    return len(form.required) + bool(form.last)


def _highest_count(form: ObjectForm) -> int:
    """Return how high the members that are not required have to be counted."""
    if form.max_properties is not None and _is_limited(form):
        return form.max_properties - _required_count(form)
    return max(form.min_properties - _required_count(form), 0)


def _is_limited(form: ObjectForm) -> bool:
    if form.max_properties is None:
        return False
    return bool(form.extras) or form.max_properties < len(form.members) + bool(form.last)


class Writer:
    """An optional name has a bit of the register, or else it is an entry, as an unnamed key is.

    An entry is exact until the object could close. From then on it is loose, if the form is.
    """

    def __init__(
        self, asm: Assembler, form: ObjectForm, notation: ObjectNotation, order: KeyOrder
    ) -> None:
        self._asm = asm
        self._form = form
        self._notation = notation
        self._is_any_order = order is KeyOrder.ANY
        self._required_count = _required_count(form)
        self._min_others = form.min_properties - self._required_count
        # A bit would make the model write another of a map's keys instead of a duplicate.
        drops_names = form.is_map and form.is_loose and self._min_others <= 1
        names_are_entries = drops_names or _lacks_bits(form, order)

        def unnamed(extras: tuple[Extra, ...], reserve: int) -> Address:
            return asm.fork([notation.member(*extra, asm.done, reserve) for extra in extras])

        self._required = [unnamed(form.last, form.reserve)] if form.last else []
        self._with_bit: list[_Optional] = []
        self._exact: list[_Optional] = []
        self._loose: list[Address] = []
        rank = 0 if self._is_any_order else self._required_count
        if form.extras and form.is_loose:
            self._loose.append(unnamed(form.extras, LOOSE))
        self._exact_extra = _Optional(asm.fail, rank)
        if self._can_be_exact(rank):
            self._exact_extra = _Optional(unnamed(form.extras, reserve=0), rank)
        self._mandatory_extra = _Optional(asm.fail, rank)
        if self._min_others > 0:
            self._mandatory_extra = _Optional(unnamed(form.extras, form.reserve), rank)

        for name, value, is_required in reversed(form.members):
            if is_required:
                self._required.append(notation.member(name, value, asm.done))
                rank = max(rank - 1, 0)
            elif not names_are_entries:
                self._with_bit.append(_Optional(notation.member(name, value, asm.done), rank))
            else:
                if form.is_loose:
                    self._loose.append(notation.member(name, value, asm.done, LOOSE))
                if self._can_be_exact(rank):
                    self._exact.append(_Optional(notation.member(name, value, asm.done, 0), rank))

        self._has_exact_entries = bool(self._exact or form.last) or (
            self._exact_extra.rule != asm.fail
        )
        self._is_scope = self._has_exact_entries or bool(self._loose)
        self._close = asm.done if self._is_scope else notation.close()
        self._after_member = {
            _Count(required, others): asm.label()
            for required in range(self._required_count + 1)
            for others in range(_highest_count(form) + 1)
        }

    def write(self) -> Address:
        asm = self._asm
        for count, label in self._after_member.items():
            member = self._next_member(count)
            close = self._close if self._may_close(count) else asm.fail
            if count == (0, 0):
                start = self._notation.gap(asm.fork((close, member)))
            asm.bind(label, self._notation.gap(asm.fork((close, self._separated(count, member)))))
        if not self._is_scope:
            return start
        return asm.scope(start, self._notation.close(), is_loose=not self._has_exact_entries)

    def _can_be_exact(self, rank: int) -> bool:
        """Return whether an entry of that rank can come before entries turn loose."""
        return not self._form.is_loose or rank < self._required_count or self._min_others > 0

    def _may_close(self, count: _Count) -> bool:
        return count.required == self._required_count and count.others >= self._min_others

    def _separated(self, count: _Count, member: Address) -> Address:
        if member == self._asm.fail:
            return member
        if self._loose and self._may_close(count):
            return self._notation.marked_separator(member)
        another = self._notation.separator(member)
        if self._exact or self._form.extras or count.required < self._required_count:
            return another
        # A separator would be a dead end after the last member.
        return self._asm.if_fewer_claimed(self._required_bits + len(self._with_bit), another)

    @property
    def _required_bits(self) -> int:
        return self._required_count if self._is_any_order else 0

    def _next_member(self, count: _Count) -> Address:
        options = []
        if count.required < self._required_count:
            options.append(self._required_member(count))
        one_more = _Count(count.required, count.others + 1)
        if one_more in self._after_member:
            options.append(self._other_member(count, self._after_member[one_more]))
        elif not _is_limited(self._form):
            options.append(self._other_member(count, self._after_member[count]))
        return self._asm.fork(options)

    def _required_member(self, count: _Count) -> Address:
        asm = self._asm
        then = self._after_member[_Count(count.required + 1, count.others)]
        if not self._is_any_order:
            return asm.call(self._required[-1 - count.required], then)
        claims = [asm.claim(bit, asm.call(rule, then)) for bit, rule in enumerate(self._required)]
        return asm.fork(claims, may_run_out=True)

    def _other_member(self, count: _Count, then: Address) -> Address:
        asm = self._asm
        is_mandatory = count.others < self._min_others
        claims = [
            asm.claim(bit, asm.call(rule, then))
            for bit, (rule, rank) in enumerate(self._with_bit, self._required_bits)
            if rank <= count.required
        ]
        if self._loose and self._may_close(count):
            entry = asm.fork(self._loose)
        else:
            exact = (self._mandatory_extra if is_mandatory else self._exact_extra, *self._exact)
            entry = asm.fork([rule for rule, rank in exact if rank <= count.required])
        in_scope = asm.fail if entry == asm.fail else asm.call(entry, then)
        return asm.fork((asm.fork(claims, may_run_out=True), in_scope))
