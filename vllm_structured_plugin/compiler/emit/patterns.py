"""Turns a regex, or the strings of a schema, into a program.

That is written from an automaton where one is small, since its masks are the cheapest. Otherwise
it is written from the regex itself, as loops.
"""

from __future__ import annotations

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.emit import loops, regular
from vllm_structured_plugin.compiler.regex import regex, wide_escapes
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.terms import String
from vllm_structured_plugin.program.program import Program


def for_regex(pattern: str) -> Program:
    pattern = wide_escapes.mended(pattern)
    if expression := regex.expression(pattern, Dialect.PYTHON, whole=True):
        return loops.for_text(expression)
    texts = regex.language(pattern, Dialect.PYTHON, whole=True)
    long_enough = texts.automaton.at_least(texts.shortest)
    if not long_enough.has_path(texts.longest):
        raise refusal("unsatisfiable", "matches no text at all.")
    return regular.for_language(Language(long_enough, longest=texts.longest))


def for_json_string(shape: String) -> Program:
    if expression := strings.expression(shape):
        return loops.for_json_string(expression)
    return regular.for_json_string(strings.language(shape))
