"""Set operations on string shapes, and the texts that a shape allows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.regular import dfa, regex
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.regex import Language
from vllm_structured_plugin.schema.formats import FORMATS
from vllm_structured_plugin.schema.terms import String, TextTest, tighter


def intersect(left: String, right: String) -> String:
    if left.values is not None:
        return String(values=tuple(filter_allowed(right, left.values)))
    if right.values is not None:
        return intersect(right, left)
    return String(
        max(left.shortest, right.shortest),
        tighter(left.longest, right.longest),
        tuple(dict.fromkeys(left.tests + right.tests)),
        origin=left.origin or right.origin,
    )


def complement(shape: String) -> Iterator[String]:
    if shape.values is not None:
        yield String(tests=(TextTest("among", shape.values, wanted=False),))
        return
    if shape.shortest:
        yield String(longest=shape.shortest - 1)
    if shape.longest is not None:
        yield String(shortest=shape.longest + 1)
    for test in shape.tests:
        yield String(tests=(test._replace(wanted=not test.wanted),), origin=shape.origin)


def is_empty(shape: String) -> bool:
    if shape.values is not None:
        return not shape.values
    if not shape.tests:
        return shape.longest is not None and shape.shortest > shape.longest
    texts = language(shape)
    return not texts.dfa.has_path(texts.longest)


def filter_allowed(shape: String, texts: tuple[str, ...]) -> list[str]:
    if shape.values is not None:
        values = frozenset(shape.values)
        return [text for text in texts if text in values]
    tests = [Language(dfa.EVERYTHING, shape.shortest, shape.longest), *map(_passing, shape.tests)]
    return [text for text in texts if all(_holds(test, text) for test in tests)]


@lru_cache(maxsize=256)
def language(shape: String) -> Language:
    """The shape's texts, with the lower bound on their length built into the automaton."""
    automaton, shortest, longest = dfa.EVERYTHING, shape.shortest, shape.longest
    for passing in map(_passing, shape.tests):
        automaton = dfa.intersect(automaton, passing.dfa)
        shortest, longest = max(shortest, passing.shortest), tighter(longest, passing.longest)
    return Language(automaton.at_least(shortest), 0, longest)


def _holds(test: Language, text: str) -> bool:
    if len(text) < test.shortest or (test.longest is not None and len(text) > test.longest):
        return False
    return test.dfa is dfa.EVERYTHING or dfa.matches(test.dfa, text)


@lru_cache(maxsize=256)
def _passing(test: TextTest) -> Language:
    if test.kind == "among":
        matching = dfa.of_texts(test.argument)
    elif test.kind == "pattern":
        if test.wanted:
            return regex.language(test.argument, Dialect.BOTH, whole=False)
        matching = regex.automaton(test.argument, Dialect.EITHER, whole=False)
    else:
        known = FORMATS[test.argument]
        matching = regex.automaton(known.pattern, Dialect.PYTHON, whole=True)
        if test.wanted:
            return Language(matching, 0, known.longest)
        if not known.complete:
            reason = f'cannot rule out strings of format "{test.argument}". Use a pattern instead.'
            raise refusal("unsupported", reason)
    return Language(matching if test.wanted else dfa.complement(matching))
