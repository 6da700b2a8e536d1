"""Turn a regex, or the strings of a schema, into a program.

The program is written from an automaton if that is small, since its masks are the cheapest.
Otherwise each repeat of the regex becomes a counted loop. An ambiguous repeat then starts a thread
for each count, and the mask table keeps only the lowest.
"""

from __future__ import annotations

from functools import partial

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.emit import lark_text, regular
from vllm_structured_plugin.compiler.emit.spelling import Quoting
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
    pattern = wide_escapes.repaired(pattern)
    if expression := regex.expression(pattern, Dialect.PYTHON, fullmatch=True):
        return as_loops(expression)
    texts = regex.language(pattern, Dialect.PYTHON, fullmatch=True)
    long_enough = texts.automaton.with_min_length(texts.min_length)
    if not long_enough.has_path(texts.max_length):
        raise refusal("unsatisfiable", "matches no text at all.")
    return regular.for_language(Language(long_enough, max_length=texts.max_length))


def for_string(shape: String, quoting: Quoting) -> Program:
    if expression := strings.expression(shape):
        return _loops_in_quotes(expression, quoting)
    if (grammar := strings.grammar_of(shape)) is not None:
        return lark_text.within(grammar, strings.language(shape).automaton, quoting)
    return regular.for_string(strings.language(shape), quoting)


def as_loops(expression: Expression) -> Program:
    """Return a program for the expression's texts, in plain UTF-8."""
    asm = Assembler()
    return asm.finish(_write(asm, expression, asm.done, quoting=None, before_plain=False))


def _loops_in_quotes(expression: Expression, quoting: Quoting) -> Program:
    asm = Assembler()
    quote = quoting.quote.encode()
    closing = asm.literal(op.SYNTAX, quote, asm.done)
    contents = _write(asm, expression, closing, quoting=quoting, before_plain=False)
    return asm.finish(asm.literal(op.SYNTAX, quote, contents))


def _write(
    asm: Assembler,
    expression: Expression,
    then: Address,
    *,
    quoting: Quoting | None,
    before_plain: bool,
) -> Address:
    """Write the expression. `before_plain` says whether a plain character may follow it."""
    write = partial(_write, asm, quoting=quoting)
    match expression:
        case Characters(chars):
            return regular.character(asm, chars, then, quoting=quoting)
        case Group((parts,)):
            for part in reversed(parts):
                then = write(part, then, before_plain=before_plain)
                before_plain = _may_start_plain(part, before_plain)
            return then
        case Group(options):
            sequences = (Group((parts,)) for parts in options)
            return asm.fork(write(one, then, before_plain=before_plain) for one in sequences)
        case Repeat(Characters(chars), min_count, max_count) if max_count != 1:
            run = regular.for_run(
                chars, min_count, max_count, quoting=quoting, before_plain=before_plain
            )
            return asm.call(asm.link(run), then)
    before_plain = _may_start_plain(expression.body, before_plain) or before_plain
    body = partial(write, expression.body, before_plain=before_plain)
    return asm.repeat(body, expression.min_count, expression.max_count, then)


def _may_start_plain(expression: Expression, before_plain: bool) -> bool:
    """Return whether a plain character may come first, in the expression or right after it."""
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
    if expression.min_count == 0 and before_plain:
        return True
    return _may_start_plain(expression.body, before_plain)
