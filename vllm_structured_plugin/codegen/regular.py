"""Turns a regular language into a program: a regex, a JSON string or number, or white space.

Each node of the language's automaton gets a label, and each edge reads one character. A limit on
the length is counted in the register, and so costs no nodes.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from vllm_structured_plugin.codegen.spelling import spell
from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.meter import cached
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.regular import automata, charset, regex
from vllm_structured_plugin.regular.automata import Automaton
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.regex import Language

_PLAIN = charset.invert(charset.of(op.NOT_PLAIN))
_WHITESPACE = charset.of(op.WHITESPACE)
CACHE_BYTES = 2**24  # for each cache of programs that many schemas share, such as a format's


def for_regex(pattern: str) -> Program:
    texts = regex.language(pattern, Dialect.PYTHON, whole=True)
    long_enough = texts.automaton.at_least(texts.shortest)
    if not long_enough.has_path(texts.longest):
        raise refusal("unsatisfiable", "matches no text at all.")
    return for_language(Language(long_enough, longest=texts.longest))


def for_language(texts: Language, role: int = op.VALUE) -> Program:
    """Its texts as they are, in UTF-8. Only its automaton and `longest` are read."""
    asm = Assembler()
    return asm.finish(_write(asm, texts, role, op.COUNTED, free_nodes=()))


def for_json_string(texts: Language) -> Program:
    """Its texts in quotes, with JSON's escapes."""
    asm = Assembler()
    free_nodes = _always_continuing(texts.automaton, _PLAIN)
    contents = _write(asm, texts, op.VALUE, op.IN_STRING, free_nodes)
    return asm.finish(asm.literal(op.SYNTAX, b'"', contents))


@cached(CACHE_BYTES)
def for_gap(pattern: str | None, longest: int) -> Program:
    """The white space that may stand between two JSON tokens. It may always be left out."""
    blanks = _blanks(pattern)
    asm = Assembler()
    free_nodes = _always_continuing(blanks, _WHITESPACE) if all(blanks.accepting) else set()
    entry = _write(asm, Language(blanks, longest=longest), op.SYNTAX, op.IN_GAP, free_nodes)
    if not blanks.accepting[0]:
        entry = asm.fork((asm.done, entry))
    return asm.finish(entry)


def characters(
    asm: Assembler, edges: Iterable[tuple[CharSet, Address]], role: int, *, in_json: bool
) -> Address:
    """Read one character, and go on at the address given for its set."""
    ranges = []
    calls = []
    for chars, then in edges:
        spelling = spell(chars, in_json=in_json)
        for low, high in spelling.single:
            ranges.append(Range(low, high, then))
        if spelling.longer is not None:
            calls.append(asm.call(asm.link(spelling.longer), then))
    return asm.fork((asm.read(role, ranges), *calls))


def _blanks(pattern: str | None) -> Automaton:
    any_blanks = automata.repeating(_WHITESPACE)
    if pattern is None:
        return any_blanks
    matched = regex.automaton(pattern, Dialect.PYTHON, whole=True)
    for edges in matched.edges:
        if not all(charset.intersect(chars, _WHITESPACE) for chars, _ in edges):
            raise refusal("invalid", "may match only spaces, tabs and line ends.")
    # A class such as \s holds other blanks too, which JSON does not allow: leave those out.
    return automata.intersect(matched, any_blanks)


def _write(
    asm: Assembler, texts: Language, role: int, shortcut: int, free_nodes: Container[int]
) -> Address:
    """A rule for the texts. At the `free_nodes`, what that kind of `shortcut` promises holds."""
    graph = texts.automaton
    longest = op.UNLIMITED if texts.longest is None else min(texts.longest, op.UNLIMITED)
    is_counted = longest < op.UNLIMITED
    in_json = shortcut == op.IN_STRING
    margin = _margin(graph)
    closing = asm.literal(op.SYNTAX, b'"', asm.done) if in_json else asm.done

    labels = [asm.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        by_limit: dict[int | None, list[tuple[CharSet, Address]]] = {}
        for chars, target in edges:
            # The characters that must still come count against the limit.
            limit = longest - graph.distances[target] if is_counted else None
            by_limit.setdefault(limit, []).append((chars, labels[target]))
        options = [
            asm.count(limit, characters(asm, group, role, in_json=in_json))
            for limit, group in by_limit.items()
        ]
        # Only reading may stand behind a shortcut: a closing quote does, and a bare return not.
        if graph.accepting[node] and in_json:
            options.append(closing)
        entry = asm.fork(options)
        if entry != asm.fail and node in free_nodes:
            entry = asm.shortcut(shortcut, entry, margin=margin, longest=longest)
        elif entry != asm.fail and is_counted:
            entry = asm.shortcut(op.COUNTED, entry, margin=margin, longest=longest)
        if graph.accepting[node] and not in_json:
            entry = asm.fork((entry, closing))
        asm.bind(labels[node], entry)
    return labels[0]


def _margin(graph: Automaton) -> int:
    """How many characters before the length's limit the count may begin to rule some out."""
    if _is_chain(graph) and graph.accepting[-1]:
        return 0  # there is one way on, so only the limit itself ends it
    return max(graph.distances.values(), default=0)


def _is_chain(graph: Automaton) -> bool:
    """Whether each node has one edge, which does not lead back."""
    for node, edges in enumerate(graph.edges):
        if len(edges) != 1:
            return False
        _, target = edges[0]
        if target < node:
            return False
    return True


def _always_continuing(graph: Automaton, chars: CharSet) -> set[int]:
    """The nodes from which every run of these characters stays in the graph."""

    def leads_to(source: int, node: int) -> bool:
        edges = graph.edges[source]
        return any(target == node and charset.intersect(label, chars) for label, target in edges)

    stuck = [
        node
        for node, edges in enumerate(graph.edges)
        if charset.subtract(chars, charset.union(*(label for label, _ in edges)))
    ]
    continuing = set(range(len(graph.edges))).difference(stuck)
    for node in stuck:  # which grows by the nodes that lead to one in it
        for source in continuing.intersection(graph.sources[node]):
            if leads_to(source, node):
                continuing.remove(source)
                stuck.append(source)
    return continuing
