"""Turn a regular language into a program: a text, a JSON string or number, or white space.

Each node of the language's automaton gets a label, and each edge reads one character. A limit on
the length is counted in the register, and so costs no nodes.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import cached, require
from vllm_structured_plugin.compiler.emit.spelling import Quoting, spell
from vllm_structured_plugin.compiler.regex import automata, charset, regex, sizes, syntax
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
_CHARACTERS_OF_SHORTCUT = {op.IN_STRING: PLAIN, op.IN_GAP: _WHITESPACE}
_UNITS_PER_BLANK = 5  # at least, for each character of a pattern for white space
_FAR_HORIZON = 32  # characters; every vocabulary has tokens that reach a nearer one
CACHE_BYTES = 2**24  # for each cache of programs that many schemas share, such as a format's


class _Spelled(NamedTuple):
    """This is a `Spelling` that has been linked into a program."""

    single: CharSet
    longer: Address | None


def for_language(texts: Language, role: int = op.VALUE) -> Program:
    """Return a program for the texts in plain UTF-8. Their `min_length` is ignored."""
    asm = Assembler()
    return asm.finish(_write(asm, texts, role))


def for_string(texts: Language, quoting: Quoting) -> Program:
    """Return a program for the texts in quotes."""
    asm = Assembler()
    quote = quoting.quote.encode()
    closing = asm.literal(op.SYNTAX, quote, asm.done)
    contents = _write(asm, texts, op.VALUE, shortcut_in(quoting), quoting=quoting, closing=closing)
    return asm.finish(asm.literal(op.SYNTAX, quote, contents))


def shortcut_in(quoting: Quoting | None) -> int | None:
    """Return the kind of shortcut for such a string. None fits if its quote is a plain one."""
    return op.IN_STRING if quoting and quoting.quote in op.NOT_PLAIN else None


def for_run(
    chars: CharSet,
    min_count: int,
    max_count: int | None,
    quoting: Quoting | None = None,
    *,
    before_plain: bool,
) -> Program:
    """Return a program for a run of these characters within a longer text.

    A shortcut also rules out the plain tokens that are too long, so it has none `before_plain`.
    """
    graph = automata.repeating(chars).with_min_length(min_count)
    shortcut = None if before_plain else shortcut_in(quoting)
    asm = Assembler()
    texts = Language(graph, max_length=max_count)
    return asm.finish(_write(asm, texts, op.VALUE, shortcut, quoting=quoting))


@cached(CACHE_BYTES)
def for_gap(pattern: str | None, max_length: int) -> Program:
    """Return a program for the optional white space between two JSON tokens."""
    blanks = _blanks(pattern)
    asm = Assembler()
    shortcut = op.IN_GAP if all(blanks.accepting) else None
    entry = _write(asm, Language(blanks, max_length=max_length), op.SYNTAX, shortcut)
    if not blanks.accepting[0]:
        entry = asm.fork((asm.done, entry))
    return asm.finish(entry)


def character(
    asm: Assembler, chars: CharSet, then: Address, quoting: Quoting | None = None
) -> Address:
    """Read one character of the set."""
    return _read_one(asm, [(_linked(asm, chars, quoting), then)], op.VALUE)


def _linked(asm: Assembler, chars: CharSet, quoting: Quoting | None) -> _Spelled:
    single, longer = spell(chars, quoting)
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
    require(_UNITS_PER_BLANK * sizes.unrolled_size(syntax.parse(pattern).items))
    matched = regex.automaton(pattern, Dialect.PYTHON, fullmatch=True)
    for edges in matched.edges:
        if not all(charset.intersect(chars, _WHITESPACE) for chars, _ in edges):
            raise refusal("invalid", "may match only spaces, tabs and line ends.")
    # A class such as \s holds other blanks too, which JSON does not allow: leave those out.
    return automata.intersect(matched, any_blanks)


def _write(
    asm: Assembler,
    texts: Language,
    role: int,
    shortcut: int | None = None,
    *,
    quoting: Quoting | None = None,
    closing: Address | None = None,
) -> Address:
    """Write a rule for the texts. `closing` reads what must follow each."""
    graph = texts.automaton
    max_length = op.UNLIMITED if texts.max_length is None else min(texts.max_length, op.UNLIMITED)
    is_counted = max_length < op.UNLIMITED
    margin = _margin(graph)
    horizons = {} if shortcut is None else _horizons(graph, _CHARACTERS_OF_SHORTCUT[shortcut])

    def behind_shortcut(entry: Address, node: int) -> Address:
        if margin >= op.MARGINS:
            return entry
        if shortcut is not None and node not in horizons:
            return asm.shortcut(shortcut, entry, margin, max_length)
        if shortcut is not None and horizons[node] >= _FAR_HORIZON:
            horizon = min(horizons[node], op.HORIZONS - 1)
            return asm.shortcut(shortcut, entry, margin, max_length, horizon)
        return asm.shortcut(op.COUNTED, entry, margin, max_length) if is_counted else entry

    spellings: dict[int, _Spelled] = {}  # by id(): a set may have hundreds of ranges to hash
    labels = [asm.label() for _ in graph.edges]
    for node, edges in enumerate(graph.edges):
        by_limit: dict[int | None, list[tuple[_Spelled, Address]]] = {}
        for chars, target in edges:
            # The characters that must still come count against the limit.
            limit = max_length - graph.distances[target] if is_counted else None
            if id(chars) not in spellings:
                spellings[id(chars)] = _linked(asm, chars, quoting)
            by_limit.setdefault(limit, []).append((spellings[id(chars)], labels[target]))
        options = [
            asm.count(limit, _read_one(asm, group, role)) for limit, group in by_limit.items()
        ]
        # Only reading may stand behind a shortcut: a closing quote does, and a bare return not.
        if graph.accepting[node] and closing is not None:
            options.append(closing)
        entry = asm.fork(options)
        if entry != asm.fail:
            entry = behind_shortcut(entry, node)
        if graph.accepting[node] and closing is None:
            entry = asm.fork((entry, asm.done))
        asm.bind(labels[node], entry)
    return labels[0]


def _margin(graph: Automaton) -> int:
    """Return how many characters before the length limit the count may start to forbid some."""
    is_chain = all(len(row) == 1 and row[0][1] >= node for node, row in enumerate(graph.edges))
    if is_chain and graph.accepting[-1]:
        return 0  # there is one way on, so only the limit itself ends it
    return max(graph.distances.values(), default=0)


def _horizons(graph: Automaton, chars: CharSet) -> dict[int, int]:
    """Return how long a run of these characters can be from each node, where that is finite."""
    takes_all: dict[tuple[int, ...], bool] = {}  # by the id() of each of a node's sets
    takes_some: dict[int, bool] = {}
    stuck = []
    predecessors: list[list[int]] = [[] for _ in graph.edges]  # by way of the characters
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
                predecessors[target].append(node)

    return breadth_first(stuck, predecessors.__getitem__)
