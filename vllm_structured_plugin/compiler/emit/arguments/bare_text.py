"""Turns a string's shape into a rule for its text alone, with no quotes or escapes."""

from __future__ import annotations

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.emit import free_text, patterns, regular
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
    """The strings of the shape that match the pattern."""
    texts = strings.language(shape)
    both = automata.intersect(texts.automaton, regex.automaton(pattern, Dialect.PYTHON, whole=True))
    if not both.has_path(texts.longest):
        reason = "asks for a key or a string that cannot be written in this style of tag."
        raise RefusalError(Problem("unsupported", reason, ""))
    return regular.for_language(Language(both, longest=texts.longest))


@cached(regular.CACHE_BYTES)
def without(markers: tuple[str, ...]) -> Program:
    """Any text that holds none of them."""
    asm = Assembler()
    excludes = [marker.encode() for marker in markers]
    return asm.finish(free_text.write(asm, op.PROSE, {}, excludes, asm.done))


def of_large_pattern(shape: String, markers: tuple[str, ...]) -> Program | None:
    """None for any other shape. Loops cannot look for a marker, so they leave out its start."""
    openers = charset.of("".join(marker[0] for marker in markers))
    texts = strings.expression(shape, but=openers)
    return None if texts is None else patterns.as_loops(texts)
