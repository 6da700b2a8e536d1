"""Turns a regular language into a program: a text, a JSON string or number, or white space.

Each node of the language's automaton gets a label, and each edge reads one character. A limit on
the length is counted in the register, and so costs no nodes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.emit.spelling import spell
from vllm_structured_plugin.compiler.regex import automata, charset, regex
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.graph import breadth_first
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program

PLAIN = charset.invert(charset.of(op.NOT_PLAIN))
_WHITESPACE = charset.of(op.WHITESPACE)
_FAR_HORIZON = 32  # characters; every vocabulary has tokens that reach a nearer one
CACHE_BYTES = 2**24  # for each cache of programs that many schemas share, such as a format's


class _Promise(NamedTuple):
    """A kind of shortcut, and how far it holds from each node."""

    kind: int
    horizons: dict[int, int]  # from any other node, it holds at every length


class _Spelled(NamedTuple):
    """A `Spelling`, linked into a program."""

    single: CharSet
    longer: Address | None


def for_language(texts: Language, role: int = op.VALUE) -> Program:
    """Its texts as they are, in UTF-8. Only its automaton and `longest` are read."""
    asm = Assembler()
    return asm.finish(_write(asm, texts, role))


def for_json_string(texts: Language) -> Program:
    """Its texts in quotes, with JSON's escapes."""
    asm = Assembler()
    closing = asm.literal(op.SYNTAX, b'"', asm.done)
    promise = _Promise(op.IN_STRING, _horizons(texts.automaton, PLAIN))
    contents = _write(asm, texts, op.VALUE, promise, in_json=True, closing=closing)
    return asm.finish(asm.literal(op.SYNTAX, b'"', contents))


def for_run(
    chars: CharSet, least: int, most: int | None, *, in_json: bool, before_plain: bool
) -> Program:
    """A part of a text: some of these characters.

    A shortcut also rules out the plain tokens that are too long, so it is no good `before_plain`.
    """
    graph = automata.repeating(chars).at_least(least)
    promise = None
    if in_json and not before_plain:
        promise = _Promise(op.IN_STRING, _horizons(graph, PLAIN))
    asm = Assembler()
    texts = Language(graph, longest=most)
    return asm.finish(_write(asm, texts, op.VALUE, promise, in_json=in_json))


@cached(CACHE_BYTES)
def for_gap(pattern: str | None, longest: int) -> Program:
    """The white space that may stand between two JSON tokens. It may always be left out."""
    blanks = _blanks(pattern)
    asm = Assembler()
    promise = _Promise(op.IN_GAP, _horizons(blanks, _WHITESPACE)) if all(blanks.accepting) else None
    entry = _write(asm, Language(blanks, longest=longest), op.SYNTAX, promise)
    if not blanks.accepting[0]:
        entry = asm.fork((asm.done, entry))
    return asm.finish(entry)


def characters(
    asm: Assembler, edges: Iterable[tuple[CharSet, Address]], role: int, *, in_json: bool
) -> Address:
    """Read one character, and go on at the address given for its set."""
    spelled = [(_linked(asm, chars, in_json=in_json), then) for chars, then in edges]
    return _read_one(asm, spelled, role)


def _linked(asm: Assembler, chars: CharSet, *, in_json: bool) -> _Spelled:
    single, longer = spell(chars, in_json=in_json)
    return _Spelled(single, None if longer is None else asm.link(longer))


def _read_one(asm: Assembler, edges: list[tuple[_Spelled, Address]], role: int) -> Address:
    ranges = [Range(low, high, then) for (single, _), then in edges for low, high in single]
    calls = [asm.call(longer, then) for (_, longer), then in edges if longer is not None]
    entry = asm.read(role, ranges)
    return asm.fork((entry, *calls)) if calls else entry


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
    asm: Assembler,
    texts: Language,
    role: int,
    promise: _Promise | None = None,
    *,
    in_json: bool = False,
    closing: Address | None = None,
) -> Address:
    """A rule for the texts. `closing` reads what must follow one."""
    graph = texts.automaton
    longest = op.UNLIMITED if texts.longest is None else min(texts.longest, op.UNLIMITED)
    is_counted = longest < op.UNLIMITED
    margin = _margin(graph)

    spellings: dict[int, _Spelled] = {}  # by id(): a set may have hundreds of ranges to hash
    labels = [asm.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        by_limit: dict[int | None, list[tuple[_Spelled, Address]]] = {}
        for chars, target in edges:
            # The characters that must still come count against the limit.
            limit = longest - graph.distances[target] if is_counted else None
            if id(chars) not in spellings:
                spellings[id(chars)] = _linked(asm, chars, in_json=in_json)
            by_limit.setdefault(limit, []).append((spellings[id(chars)], labels[target]))
        options = [
            asm.count(limit, _read_one(asm, group, role)) for limit, group in by_limit.items()
        ]
        # Only reading may stand behind a shortcut: a closing quote does, and a bare return not.
        if graph.accepting[node] and closing is not None:
            options.append(closing)
        entry = asm.fork(options)
        if entry != asm.fail:
            entry = _behind_shortcut(asm, entry, promise, node, margin=margin, longest=longest)
        if graph.accepting[node] and closing is None:
            entry = asm.fork((entry, asm.done))
        asm.bind(labels[node], entry)
    return labels[0]


def _behind_shortcut(
    asm: Assembler,
    entry: Address,
    promise: _Promise | None,
    node: int,
    *,
    margin: int,
    longest: int,
) -> Address:
    if margin >= op.MARGINS:
        return entry
    if promise is not None and node not in promise.horizons:
        return asm.shortcut(promise.kind, entry, margin=margin, longest=longest)
    if promise is not None and promise.horizons[node] >= _FAR_HORIZON:
        horizon = min(promise.horizons[node], op.HORIZONS - 1)
        return asm.shortcut(promise.kind, entry, margin=margin, longest=longest, horizon=horizon)
    if longest == op.UNLIMITED:
        return entry
    return asm.shortcut(op.COUNTED, entry, margin=margin, longest=longest)


def _margin(graph: Automaton) -> int:
    """How many characters before the length's limit the count may begin to rule some out."""
    is_chain = all(len(row) == 1 and row[0][1] >= node for node, row in enumerate(graph.edges))
    if is_chain and graph.accepting[-1]:
        return 0  # there is one way on, so only the limit itself ends it
    return max(graph.distances.values(), default=0)


def _horizons(graph: Automaton, chars: CharSet) -> dict[int, int]:
    """For each node, the length up to which every run of these characters stays in the graph."""
    takes_all: dict[tuple[int, ...], bool] = {}  # by the id() of each of a node's sets
    takes_some: dict[int, bool] = {}
    stuck = []
    sources: list[list[int]] = [[] for _ in graph.edges]  # by way of the characters
    for node, edges in enumerate(graph.edges):
        sets = tuple(id(label) for label, _ in edges)
        if sets not in takes_all:
            taken = charset.union(*(label for label, _ in edges))
            takes_all[sets] = charset.intersect(chars, taken) == chars
        if not takes_all[sets]:
            stuck.append(node)
            continue
        for label, target in edges:
            if id(label) not in takes_some:
                takes_some[id(label)] = bool(charset.intersect(label, chars))
            if takes_some[id(label)]:
                sources[target].append(node)

    return breadth_first(stuck, sources.__getitem__)
