"""Turns a regex's expression into a program, with a counted loop for each repeat.

An ambiguous repeat starts a thread for each count, and the mask table keeps only the lowest.
"""

from __future__ import annotations

from functools import partial

from vllm_structured_plugin.compiler.emit import regular
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.expressions import Characters, Expression, Group, Repeat
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


def for_text(expression: Expression) -> Program:
    """Its texts as they are, in UTF-8."""
    asm = Assembler()
    return asm.finish(_write(asm, expression, asm.done, in_json=False, before_plain=False))


def for_json_string(expression: Expression) -> Program:
    """Its texts in quotes, with JSON's escapes."""
    asm = Assembler()
    closing = asm.literal(op.SYNTAX, b'"', asm.done)
    contents = _write(asm, expression, closing, in_json=True, before_plain=False)
    return asm.finish(asm.literal(op.SYNTAX, b'"', contents))


def _write(
    asm: Assembler, expression: Expression, then: Address, *, in_json: bool, before_plain: bool
) -> Address:
    """`before_plain` says whether a plain character may come right after the expression."""
    write = partial(_write, asm, in_json=in_json)
    match expression:
        case Characters(chars):
            return regular.characters(asm, [(chars, then)], op.VALUE, in_json=in_json)
        case Group((parts,)):
            for part in reversed(parts):
                then = write(part, then, before_plain=before_plain)
                before_plain = _may_start_plain(part, before_plain)
            return then
        case Group(options):
            sequences = (Group((parts,)) for parts in options)
            return asm.fork(write(one, then, before_plain=before_plain) for one in sequences)
        case Repeat(Characters(chars), least, most) if most != 1:
            run = regular.for_run(chars, least, most, in_json=in_json, before_plain=before_plain)
            return asm.call(asm.link(run), then)
    before_plain = _may_start_plain(expression.body, before_plain) or before_plain
    body = partial(write, expression.body, before_plain=before_plain)
    return asm.repeat(body, expression.least, expression.most, then)


def _may_start_plain(expression: Expression, before_plain: bool) -> bool:
    """Whether a plain character may come first, in the expression or after an empty match."""
    match expression:
        case Characters(chars):
            return bool(charset.intersect(chars, regular.PLAIN))
        case Group(options):
            for parts in options:
                is_plain = before_plain
                for part in reversed(parts):
                    is_plain = _may_start_plain(part, is_plain)
                if is_plain:
                    return True
            return False
    if expression.least == 0 and before_plain:
        return True
    return _may_start_plain(expression.body, before_plain)
