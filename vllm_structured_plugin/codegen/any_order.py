"""Writes an object's members in any order, with each required one there, and none twice.

The register has a bit for each named member. The address says how many required members have come,
and how many others as far as `fewest` or `most` needs to know.
"""

from __future__ import annotations

from vllm_structured_plugin.codegen.notation import ObjectNotation
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import REGISTER_BITS, Address
from vllm_structured_plugin.schema.forms import Extra, ObjectForm

_MOST_CLAIMS = 40_000  # in one object's code, which has one for each member at each count


def is_possible(form: ObjectForm, notation: ObjectNotation) -> bool:
    required = _required_count(form)
    if (required + 1) * (_highest_count(form) + 1) * len(form.members) > _MOST_CLAIMS:
        return False
    if not lacks_bits(form):
        return True
    # A mask can see that the names are used up only if nothing but a key must follow a separator.
    return required <= REGISTER_BITS and form.fewest <= required and notation.starts_with_key


def lacks_bits(form: ObjectForm) -> bool:
    """Then the optional names are entries of a scope, as unnamed keys are."""
    return len(form.members) + bool(form.last) > REGISTER_BITS


def write(asm: Assembler, form: ObjectForm, notation: ObjectNotation, close: Address) -> Address:
    return _Writer(asm, form, notation, close).write()


def _required_count(form: ObjectForm) -> int:
    return len(form.required) + bool(form.last)


def _highest_count(form: ObjectForm) -> int:
    """Of the members that are not required."""
    if _is_limited(form):
        assert form.most is not None
        return form.most - _required_count(form)
    return max(form.fewest - _required_count(form), 0)


def _is_limited(form: ObjectForm) -> bool:
    if form.most is None:
        return False
    return bool(form.extras) or form.most < len(form.members) + bool(form.last)


class _Writer:
    def __init__(
        self, asm: Assembler, form: ObjectForm, notation: ObjectNotation, close: Address
    ) -> None:
        self._asm = asm
        self._form = form
        self._notation = notation
        self._close = close
        self._fewest_others = form.fewest - _required_count(form)

        self._required = [self._unnamed(form.last, form.reserve)] if form.last else []
        self._optional: list[Address] = []  # those that have a bit
        in_scope = [self._unnamed(form.extras, reserve=0)]
        for name, value, is_required in reversed(form.members):
            if is_required:
                self._required.append(notation.member(name, value, asm.done))
            elif lacks_bits(form):
                in_scope.append(notation.member(name, value, asm.done, reserve=0))
            else:
                self._optional.append(notation.member(name, value, asm.done))
        self._in_scope = asm.fork(in_scope)
        self._owed_extra = asm.fail
        if self._fewest_others > 0:
            self._owed_extra = self._unnamed(form.extras, form.reserve)

    def write(self) -> Address:
        asm = self._asm
        counts = [
            (required, others)
            for required in range(len(self._required) + 1)
            for others in range(_highest_count(self._form) + 1)
        ]
        after_member = {count: asm.label() for count in counts}
        for (required, others), label in after_member.items():
            member = self._next_member(required, others, after_member)
            is_satisfied = required == len(self._required) and others >= self._fewest_others
            close = self._close if is_satisfied else asm.fail
            if required == others == 0:
                start = self._notation.gap(asm.fork((close, member)))
            another = asm.fail if member == asm.fail else self._notation.separator(member)
            if self._in_scope == asm.fail:  # a separator would be a dead end after the last member
                another = asm.if_fewer_claimed(len(self._required) + len(self._optional), another)
            asm.bind(label, self._notation.gap(asm.fork((close, another))))
        return start

    def _next_member(
        self, required: int, others: int, after_member: dict[tuple[int, int], Address]
    ) -> Address:
        asm = self._asm
        options = []
        if required < len(self._required):
            claims = self._claims(self._required, 0, after_member[required + 1, others])
            options.append(asm.fork(claims, may_run_out=True))
        if (required, others + 1) in after_member or not _is_limited(self._form):
            then = after_member.get((required, others + 1), after_member[required, others])
            is_owed = others < self._fewest_others
            claims = self._claims(self._optional, len(self._required), then)
            options.append(asm.fork(claims, may_run_out=is_owed))
            in_scope = self._owed_extra if is_owed else self._in_scope
            if in_scope != asm.fail:
                options.append(asm.call(in_scope, then))
        return asm.fork(options)

    def _claims(self, rules: list[Address], first_bit: int, then: Address) -> list[Address]:
        asm = self._asm
        return [asm.claim(bit, asm.call(rule, then)) for bit, rule in enumerate(rules, first_bit)]

    def _unnamed(self, extras: tuple[Extra, ...], reserve: int) -> Address:
        done = self._asm.done
        return self._asm.fork([self._notation.member(*extra, done, reserve) for extra in extras])
