"""Set operations on string shapes, and the texts that a shape allows."""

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
    """Every string but these."""
    return String(tests=(Among(texts, wanted=False),)) if texts else String()


def intersect(left: String, right: String) -> String:
    if left.values is not None:
        return String(values=filter_allowed(right, left.values))
    if right.values is not None:
        return String(values=filter_allowed(left, right.values))
    return String(
        shortest=max(left.shortest, right.shortest),
        longest=tighter(left.longest, right.longest),
        tests=tuple(dict.fromkeys(left.tests + right.tests)),
        origin=left.origin or right.origin,
    )


def without(shape: String, markers: tuple[str, ...]) -> String:
    """The shape's strings that hold no marker. A large shape loses some others too."""
    return intersect(shape, _markers_to_avoid(shape, markers))


@cached(automata.CACHE_BYTES)
def _markers_to_avoid(shape: String, markers: tuple[str, ...]) -> String:
    """A marker multiplies each node by its length, so a large shape avoids only its start."""
    if any(isinstance(test, TextTest) and test.kind == "pattern" for test in shape.tests):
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
    """One shape for each way to fail."""
    if shape.values is not None:
        yield other_than(shape.values)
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
    return expression(shape) is None and language(shape).is_empty()


def filter_allowed(shape: String, texts: tuple[str, ...]) -> tuple[str, ...]:
    if shape.values is not None:
        values = frozenset(shape.values)
        return tuple(text for text in texts if text in values)
    lengths = Language(automata.EVERYTHING, shape.shortest, shape.longest)
    languages = [lengths, *(_passing(test, shape.longest) for test in shape.tests)]
    return tuple(text for text in texts if all(allowed.holds(text) for allowed in languages))


def expression(shape: String, but: CharSet = ()) -> Expression | None:
    """The texts with no character of `but`, if the shape is one pattern too large to write out."""
    match shape.tests:
        case (TextTest("pattern", pattern, wanted=True) as test,):
            found = regex.expression(pattern, _dialect(test), whole=False, but=but)
        case _:
            return None
    if found is None or expressions.shortest(found) < shape.shortest:
        return None
    if shape.longest is not None and expressions.longest(found) > shape.longest:
        return None
    return found


@cached(automata.CACHE_BYTES)
def language(shape: String) -> Language:
    """The texts of a shape without `values`. The lower bound on length is in the automaton."""
    automaton: Automaton = automata.EVERYTHING
    shortest = shape.shortest
    longest = shape.longest
    for test in shape.tests:
        passing = _passing(test, shape.longest)
        automaton = automata.intersect(automaton, passing.automaton)
        shortest = max(shortest, passing.shortest)
        longest = tighter(longest, passing.longest)
    return Language(automaton.at_least(shortest), longest=longest)


def _passing(test: TextTest | Among, longest: int | None) -> Language:
    """The texts that pass the test, at least those up to that length."""
    match test:
        case TextTest("pattern", pattern, wanted=True):
            return regex.language(pattern, _dialect(test), whole=False, within=longest)
    return _passing_at_any_length(test)


@cached(automata.CACHE_BYTES)
def _passing_at_any_length(test: TextTest | Among) -> Language:
    if isinstance(test, Among):
        listed = automata.of_texts(test.texts)
        return Language(listed if test.wanted else automata.complement(listed))
    if test.kind == "pattern":
        matching = regex.automaton(test.argument, _dialect(test), whole=False)
        return Language(automata.complement(matching))
    known = FORMATS[test.argument]
    if test.is_wide:
        matching = regex.automaton(known.widest or known.pattern, Dialect.PYTHON, whole=True)
        return Language(matching if test.wanted else automata.complement(matching))
    matching = regex.automaton(known.pattern, Dialect.PYTHON, whole=True)
    if test.wanted:
        return Language(matching, longest=known.longest)
    # Only a wide algebra comes here, so it may well count all the texts that are too long.
    return Language(automata.EVERYTHING if known.longest else automata.complement(matching))


def _dialect(test: TextTest) -> Dialect:
    return Dialect.EITHER if test.is_wide else Dialect.BOTH
