"""Turns a regex, or the strings of a schema, into a program.

That is written from an automaton where one is small, since its masks are the cheapest. Otherwise
it is written from the regex itself, as loops.
"""

from __future__ import annotations

from functools import partial

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.emit import regular
from vllm_structured_plugin.compiler.regex import charset, regex, wide_escapes
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.expressions import Characters, Expression, Group, Repeat
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.terms import String
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


def for_regex(pattern: str) -> Program:
    pattern = wide_escapes.mended(pattern)
    if expression := regex.expression(pattern, Dialect.PYTHON, whole=True):
        return as_loops(expression)
    texts = regex.language(pattern, Dialect.PYTHON, whole=True)
    long_enough = texts.automaton.at_least(texts.shortest)
    if not long_enough.has_path(texts.longest):
        raise refusal("unsatisfiable", "matches no text at all.")
    return regular.for_language(Language(long_enough, longest=texts.longest))


def for_json_string(shape: String) -> Program:
    if expression := strings.expression(shape):
        return _loops_in_quotes(expression)
    return regular.for_json_string(strings.language(shape))


def as_loops(expression: Expression) -> Program:
    """Its texts as they are, in UTF-8."""
    asm = Assembler()
    return asm.finish(_write(asm, expression, asm.done, in_json=False, before_plain=False))


def _loops_in_quotes(expression: Expression) -> Program:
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
