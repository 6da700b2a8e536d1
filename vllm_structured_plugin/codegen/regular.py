"""Programs for regular languages: regexes, JSON strings and numbers, and white space."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from vllm_structured_plugin.codegen.spelling import spell
from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.regular import charset, dfa, regex
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dfa import Dfa
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.regex import Language

_PLAIN = charset.invert(charset.of(op.NOT_PLAIN))
_WHITESPACE = charset.of(op.WHITESPACE)


def for_regex(pattern: str) -> Program:
    texts = regex.language(pattern, Dialect.PYTHON, whole=True)
    texts = Language(texts.dfa.at_least(texts.shortest), 0, texts.longest)
    if not texts.dfa.has_path(texts.longest):
        raise refusal("unsatisfiable", "matches no text at all.")
    return for_language(texts)


def for_language(texts: Language) -> Program:
    assembler = Assembler()
    return assembler.finish(_write(assembler, texts, op.VALUE, op.COUNTED, ()))


def for_json_string(texts: Language) -> Program:
    assembler = Assembler()
    free = _always_continuing(texts.dfa, _PLAIN)
    body = _write(assembler, texts, op.VALUE, op.IN_STRING, free)
    return assembler.finish(assembler.literal(op.SYNTAX, b'"', body))


@lru_cache(maxsize=32)
def for_gap(pattern: str | None, longest: int) -> Program:
    """The white space that may stand between two JSON tokens. It may always be left out."""
    blanks = dfa.repeating(_WHITESPACE)
    if pattern is not None:
        blanks = regex.automaton(pattern, Dialect.PYTHON, whole=True)
        # A class such as \s holds other blanks too, which JSON does not allow: leave those out.
        if any(not charset.intersect(c, _WHITESPACE) for row in blanks.edges for c, _ in row):
            raise refusal("invalid", "may match only spaces, tabs and line ends.")
        blanks = dfa.intersect(blanks, dfa.repeating(_WHITESPACE))
    assembler = Assembler()
    free = _always_continuing(blanks, _WHITESPACE) if all(blanks.accepting) else ()
    entry = _write(assembler, Language(blanks, 0, longest), op.SYNTAX, op.IN_GAP, free)
    return assembler.finish(
        entry if blanks.accepting[0] else assembler.fork((assembler.done, entry))
    )


def characters(
    assembler: Assembler, edges: Iterable[tuple[CharSet, int]], role: int, *, in_json: bool
) -> int:
    """Read one character, and go on at the address given for its set."""
    ranges: list[Range] = []
    calls = []
    for chars, then in edges:
        single, longer = spell(chars, in_json=in_json)
        ranges.extend((low, high, then) for low, high in single)
        if longer:
            calls.append(assembler.call(assembler.link(longer), then))
    return assembler.fork((assembler.read(role, ranges), *calls))


def _write(assembler: Assembler, texts: Language, role: int, kind: int, free: Iterable[int]) -> int:
    """The shortcut `kind` holds at the `free` nodes."""
    graph, free = texts.dfa, frozenset(free)
    longest = op.UNLIMITED if texts.longest is None else min(texts.longest, op.UNLIMITED)
    counted, in_json = longest < op.UNLIMITED, kind == op.IN_STRING
    only_length = all(len(row) == 1 and row[0][1] >= n for n, row in enumerate(graph.edges))
    margin = 0 if only_length and graph.accepting[-1] else max(graph.distances.values(), default=0)
    closing = assembler.literal(op.SYNTAX, b'"', assembler.done) if in_json else assembler.done

    labels = [assembler.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        by_limit: dict[int | None, list[tuple[CharSet, int]]] = {}
        for chars, target in edges:
            # Leave room for the characters that must still come.
            limit = longest - graph.distances[target] if counted else None
            by_limit.setdefault(limit, []).append((chars, labels[target]))
        options = [
            assembler.count(limit, characters(assembler, group, role, in_json=in_json))
            for limit, group in by_limit.items()
        ]
        ending = closing if graph.accepting[node] else assembler.fail
        # Only reading may hide behind a shortcut, so a bare return stays in front of it.
        entry = assembler.fork((*options, ending) if in_json else options)
        if entry != assembler.fail and (node in free or counted):
            promise = (kind if node in free else op.COUNTED) + op.KINDS * margin
            entry = assembler.emit(op.SHORTCUT, promise, longest, entry)
        assembler.bind(labels[node], entry if in_json else assembler.fork((entry, ending)))
    return labels[0]


def _always_continuing(graph: Dfa, chars: CharSet) -> set[int]:
    """The nodes from which every run of these characters stays in the graph."""
    stuck = [
        node
        for node, edges in enumerate(graph.edges)
        if charset.subtract(chars, charset.union(*(label for label, _ in edges)))
    ]
    free = set(range(len(graph.edges))).difference(stuck)
    for node in stuck:
        for source in free.intersection(graph.sources[node]):
            if any(t == node and charset.intersect(c, chars) for c, t in graph.edges[source]):
                free.remove(source)
                stuck.append(source)
    return free
