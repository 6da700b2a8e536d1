"""Intersect and complement string shapes, and find the texts that a shape allows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import automata, charset, expressions, regex
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.expressions import Expression
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.schema.lexical.formats import FORMATS
from vllm_structured_plugin.compiler.schema.terms import Among, String, TextTest, tighter

_MAX_NODES_FOR_MARKERS = 300  # that can start one; so many take about half a second


def other_than(texts: tuple[str, ...]) -> String:
    """Return the shape of every string but these."""
    return String(tests=(Among(texts, wanted=False),)) if texts else String()


def intersect(left: String, right: String) -> String:
    if left.values is not None:
        return String(values=filter_allowed(right, left.values))
    if right.values is not None:
        return String(values=filter_allowed(left, right.values))
    return String(
        min_length=max(left.min_length, right.min_length),
        max_length=tighter(left.max_length, right.max_length),
        tests=tuple(dict.fromkeys(left.tests + right.tests)),
        origin=left.origin or right.origin,
    )


def without(shape: String, markers: tuple[str, ...]) -> String:
    """Remove the strings that hold a marker. A large shape loses some others too."""
    return intersect(shape, _markers_to_avoid(shape, markers))


@cached(automata.CACHE_BYTES)
def _markers_to_avoid(shape: String, markers: tuple[str, ...]) -> String:
    """Forbid the markers, or in a large shape their prefixes, which cost fewer states."""
    if any(
        isinstance(test, TextTest) and test.kind in ("pattern", "regex") for test in shape.tests
    ):
        openers = charset.of("".join(marker[0] for marker in markers))
        if _nodes_reading(language(shape).automaton, openers) > _MAX_NODES_FOR_MARKERS:
            starts = _without_any(marker[:2] for marker in markers)
            if not is_empty(intersect(shape, starts)):
                return starts
    return _without_any(markers)


def _nodes_reading(graph: Automaton, chars: CharSet) -> int:
    labels = {id(label): label for edges in graph.edges for label, _ in edges}
    reading = {key for key, label in labels.items() if charset.intersect(label, chars)}
    return sum(any(id(label) in reading for label, _ in edges) for edges in graph.edges)


def _without_any(texts: Iterable[str]) -> String:
    return String(tests=(TextTest("pattern", "|".join(map(re.escape, texts)), wanted=False),))


def complement(shape: String) -> Iterator[String]:
    """Yield one shape for each way to fail."""
    if shape.values is not None:
        yield other_than(shape.values)
        return
    if shape.min_length:
        yield String(max_length=shape.min_length - 1)
    if shape.max_length is not None:
        yield String(min_length=shape.max_length + 1)
    for test in shape.tests:
        yield String(tests=(test._replace(wanted=not test.wanted),), origin=shape.origin)


def is_empty(shape: String) -> bool:
    if shape.values is not None:
        return not shape.values
    if not shape.tests:
        return shape.max_length is not None and shape.min_length > shape.max_length
    return expression(shape) is None and language(shape).is_empty()


def filter_allowed(shape: String, texts: tuple[str, ...]) -> tuple[str, ...]:
    if shape.values is not None:
        values = frozenset(shape.values)
        return tuple(text for text in texts if text in values)
    lengths = Language(automata.EVERYTHING, shape.min_length, shape.max_length)
    languages = [lengths, *(_passing(test, shape.max_length) for test in shape.tests)]
    return tuple(text for text in texts if all(allowed.holds(text) for allowed in languages))


def expression(shape: String, excluded: CharSet = ()) -> Expression | None:
    """Return an expression if the shape is one pattern that is too large for an automaton."""
    match shape.tests:
        case (TextTest("pattern", pattern, wanted=True) as test,):
            found = regex.expression(pattern, _dialect(test), fullmatch=False, excluded=excluded)
        case (TextTest("regex", pattern),):
            found = regex.expression(pattern, Dialect.PYTHON, fullmatch=True, excluded=excluded)
        case _:
            return None
    if found is None or expressions.min_length(found) < shape.min_length:
        return None
    if shape.max_length is not None and expressions.max_length(found) > shape.max_length:
        return None
    return found


def grammar_of(shape: String) -> str | None:
    """Return the Lark grammar that the strings must match too. `language` leaves that out."""
    tests = (test for test in shape.tests if isinstance(test, TextTest))
    return next((test.argument for test in tests if test.kind == "lark"), None)


@cached(automata.CACHE_BYTES)
def language(shape: String) -> Language:
    """Return the texts of a shape without `values`, with `min_length` built into the automaton."""
    automaton, min_length, max_length = _passing_all(shape.tests, shape.max_length)
    long_enough = automaton.with_min_length(max(min_length, shape.min_length))
    return Language(long_enough, max_length=tighter(max_length, shape.max_length))


@cached(automata.CACHE_BYTES)
def _passing_all(tests: tuple[TextTest | Among, ...], max_length: int | None) -> Language:
    """The kinds of an object's keys have most of their tests in common, and so share this work."""
    if not tests:
        return Language(automata.EVERYTHING)
    earlier = _passing_all(tests[:-1], max_length)
    last = _passing(tests[-1], max_length)
    return Language(
        automata.intersect(earlier.automaton, last.automaton),
        max(earlier.min_length, last.min_length),
        tighter(earlier.max_length, last.max_length),
    )


def _passing(test: TextTest | Among, max_length: int | None) -> Language:
    """Return the texts that pass the test, at least those up to that length."""
    match test:
        case TextTest("pattern", pattern, wanted=True):
            return regex.language(pattern, _dialect(test), fullmatch=False, within=max_length)
        case TextTest("regex", pattern):
            return regex.language(pattern, Dialect.PYTHON, fullmatch=True)
        case TextTest("lark"):
            return Language(automata.EVERYTHING)
    return _passing_at_any_length(test)


@cached(automata.CACHE_BYTES)
def _passing_at_any_length(test: TextTest | Among) -> Language:
    if isinstance(test, Among):
        listed = automata.of_texts(test.texts)
        return Language(listed if test.wanted else automata.complement(listed))
    if test.kind == "pattern":
        matching = regex.automaton(test.argument, _dialect(test), fullmatch=False)
        return Language(automata.complement(matching))
    known = FORMATS[test.argument]
    if test.over_approximates:
        matching = regex.automaton(known.superset or known.pattern, Dialect.PYTHON, fullmatch=True)
        return Language(matching if test.wanted else automata.complement(matching))
    matching = regex.automaton(known.pattern, Dialect.PYTHON, fullmatch=True)
    if test.wanted:
        return Language(matching, max_length=known.max_length)
    # Only an over-approximation comes here, so it may include every text of a bounded format.
    return Language(automata.EVERYTHING if known.max_length else automata.complement(matching))


def _dialect(test: TextTest) -> Dialect:
    return Dialect.EITHER if test.over_approximates else Dialect.BOTH
