"""Emit a string's shape as bare text, with no quotes or escapes."""

from __future__ import annotations

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.emit import free_text, lark_text, patterns, regular
from vllm_structured_plugin.compiler.regex import automata, charset, regex
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.terms import String
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.program import Program

ANY_TEXT = "(?s).*"


@cached(regular.CACHE_BYTES)
def matching(shape: String, pattern: str) -> Program:
    """Return a program for the strings of the shape that match the pattern."""
    texts = strings.language(shape)
    matched = regex.automaton(pattern, Dialect.PYTHON, fullmatch=True)
    both = automata.intersect(texts.automaton, matched)
    if not both.has_path(texts.max_length):
        reason = "asks for a key or a string that cannot be written in this style of tag."
        raise RefusalError(Problem("unsupported", reason, ""))
    if (grammar := strings.grammar_of(shape)) is not None:
        return lark_text.within(grammar, both, quoting=None)
    return regular.for_language(Language(both, max_length=texts.max_length))


@cached(regular.CACHE_BYTES)
def without(markers: tuple[str, ...]) -> Program:
    """Return a program for any text that holds none of the markers."""
    asm = Assembler()
    excludes = [marker.encode() for marker in markers]
    return asm.finish(free_text.write(asm, op.PROSE, {}, excludes, asm.done))


def of_large_pattern(shape: String, markers: tuple[str, ...]) -> Program | None:
    """Return counted loops if the shape is one large pattern, and otherwise None.

    Loops cannot look for a whole marker, so they leave out each marker's first character.
    """
    openers = charset.of("".join(marker[0] for marker in markers))
    texts = strings.expression(shape, excluded=openers)
    return None if texts is None else patterns.as_loops(texts)
