"""The order in which an object's members may come."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

from vllm_structured_plugin.constraint import KeyOrder
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.schema.forms import Extra, ObjectForm
from vllm_structured_plugin.schema.terms import String, Term


class Notation(Protocol):
    """Writes the parts of an object. Each takes the address that follows it."""

    def open(self, then: int) -> int: ...
    def close(self) -> int: ...
    def gap(self, then: int) -> int: ...
    def separator(self, then: int) -> int: ...
    def member(self, key: str | String, value: Term, then: int) -> int: ...


def write(asm: Assembler, form: ObjectForm, notation: Notation, order: KeyOrder) -> int:
    """A member that was declared earlier gets a higher address, which drafting relies on."""
    counted = form.most is not None or form.fewest > max(len(form.required), 1) or form.last
    too_many = len(form.members) - len(form.required) > op.REGISTER_BITS
    if order is KeyOrder.DECLARED or counted or too_many:
        return _as_declared(asm, form, notation)
    if order is KeyOrder.OPTIONAL_FREE:
        form = replace(form, required=_required_as_declared(form))
    return _optional_anywhere(asm, form, notation)


def is_reordered(form: ObjectForm, order: KeyOrder) -> bool:
    """Whether the order rules out one that `KeyOrder.FREE` would allow."""
    if order is KeyOrder.FREE:
        return False
    has_optional = len(form.members) > max(len(form.required), 1)
    if order is KeyOrder.DECLARED and has_optional:
        return True
    return form.required != _required_as_declared(form)


def _required_as_declared(form: ObjectForm) -> tuple[str, ...]:
    return tuple(member.name for member in form.members if member.required)


def _optional_anywhere(asm: Assembler, form: ObjectForm, notation: Notation) -> int:
    """The address says which required member is next; the register, which others have come."""
    extras = _unnamed(asm, form.extras, notation, asm.done)
    rules = {m.name: notation.member(m.name, m.value, asm.done) for m in reversed(form.members)}
    optional = [rules[member.name] for member in form.members if not member.required]

    def choice(also: int, again: int) -> int:
        claims = (asm.emit(op.CLAIM, bit, 0, asm.call(r, again)) for bit, r in enumerate(optional))
        return asm.fork((also, *claims))

    close, satisfied = notation.close(), asm.label()
    last = choice(asm.call(extras, satisfied) if form.extras else asm.fail, satisfied)
    more = notation.separator(last)
    more = more if form.extras else asm.emit(op.ROOM, len(optional), 0, more)
    asm.bind(satisfied, notation.gap(asm.fork((close, more))))

    firsts = [asm.fail if form.required or form.fewest else close]
    for order in dict.fromkeys((_required_as_declared(form), form.required)):
        member, after = last, satisfied
        for name in reversed(order):
            then, after = after, asm.label()
            member = choice(asm.call(rules[name], then), after)
            asm.bind(after, notation.gap(notation.separator(member)))
        firsts.append(member)
    return notation.open(notation.gap(asm.fork(firsts)))


def _as_declared(asm: Assembler, form: ObjectForm, notation: Notation) -> int:
    """The register counts members for `most`. The count up to `fewest` is in the address."""
    most, close = form.most, notation.close()

    def leaving(owed: int, entry: int) -> int:
        """Count a member, if that leaves room for those still owed."""
        return asm.count(None if most is None else most - owed, entry)

    def boundary(may_close: bool, choice: int, *, first: bool = False) -> int:
        if not first and choice != asm.fail:
            choice = asm.count(most, notation.separator(choice), add=0)
        options = asm.fork((close if may_close else asm.fail, choice))
        return options if options == asm.fail else notation.gap(options)

    owed = int(bool(form.last))
    tail = _unnamed(asm, form.last, notation, notation.gap(close))
    if form.extras:
        loop = asm.label()
        tail = asm.fork((tail, leaving(owed, _unnamed(asm, form.extras, notation, loop))))
        asm.bind(loop, boundary(not owed, tail))
    # choices[n] writes the next member when n have come. Unnamed keys may repeat, so all of them
    # together count as one.
    choices = [tail if n + 1 >= form.fewest else asm.fail for n in range(max(form.fewest, 1) + 1)]
    for name, value, required in reversed(form.members):
        thens = [boundary(not owed and n >= form.fewest, c) for n, c in enumerate(choices) if n]
        taken = [
            t if t == asm.fail else leaving(owed, notation.member(name, value, t)) for t in thens
        ]
        skips = [asm.fail] * len(choices) if required else choices
        choices = [asm.fork(pair) for pair in zip([*taken, taken[-1]], skips, strict=True)]
        owed += required
    return notation.open(boundary(not owed and not form.fewest, choices[0], first=True))


def _unnamed(asm: Assembler, extras: tuple[Extra, ...], notation: Notation, then: int) -> int:
    return asm.fork(notation.member(key, value, then) for key, value in extras)
