"""Find which texts of a terminal may follow an ending, and how each of those ends in turn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar.lexing.terminals import Follows, Machine, Terminal
from vllm_structured_plugin.compiler.regex import automata, charset
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.graph import START, Graph, breadth_first, explore

NO_DEMAND = 0  # the number of the ending at the start of the text, and of most others

_MATCHED = -1  # in place of a longer match that has come about
_MAX_LONGER_MATCHES = 2  # that outlive the terminal after their own; any others are forgotten

# An edge reads a character, or ends the terminal with the number of an ending.
Label: TypeAlias = CharSet | int


class Ending(NamedTuple):
    longer_matches: frozenset[int] = frozenset()  # none of them may come about
    follows: Follows = Follows()
    last: CharSet = ()  # the class of its last character, if any terminal looks behind
    is_of_ignored: bool = False


class Variant(NamedTuple):
    """A variant holds the texts of a terminal that may follow some ending."""

    edges: tuple[tuple[tuple[Label, int], ...], ...]  # empty if it has all, and they end alike
    endings: frozenset[int]
    is_whole: bool  # whether it has all of the terminal's texts

    @property
    def graph(self) -> Graph[Label]:
        """Its one accepting node is that to which the endings lead."""
        return Graph([list(row) for row in self.edges], [not row for row in self.edges])

    def lengths(self) -> dict[int, int]:
        """Return the fewest characters that lead to each ending, if there are edges."""
        lengths: dict[int, int] = {}
        distances = breadth_first([START], lambda node: (to for _, to in self.edges[node]))
        for node, distance in distances.items():
            for label, _ in self.edges[node]:
                if isinstance(label, int):
                    lengths.setdefault(label, distance)
        return lengths


class _Position(NamedTuple):
    node: int
    longer_matches: frozenset[int]
    last: CharSet
    is_first: bool = False


class Endings:
    def __init__(self, terminals: Iterable[Terminal]) -> None:
        self.all = [Ending()]
        self._numbers = {Ending(): NO_DEMAND}
        # A longer match is a node of a terminal's automaton, from which no other match may follow.
        self._longer_matches: list[tuple[Automaton, int]] = []
        self._longer_match_numbers: dict[object, int] = {}
        self._known_moves: dict[int, list[tuple[CharSet, int | None]]] = {}
        self._known_parts: dict[frozenset[int], list[tuple[CharSet, frozenset[int] | None]]] = {}
        self._known_concerns: dict[int, CharSet] = {}
        self._classes: list[CharSet] = []  # that no look-behind tells apart
        for behind in {chars for terminal in terminals for chars, _ in terminal.after}:
            halves = (behind, charset.invert(behind))
            wholes = self._classes or [charset.ANY]
            parts = (charset.intersect(whole, half) for whole in wholes for half in halves)
            self._classes = sorted(filter(None, parts))

    def lenient(self, number: int) -> int:
        """Return the same ending, but for its demand to be the longest match."""
        ending = self.all[number]
        if ending.is_of_ignored:
            return number
        return self._number(ending._replace(longer_matches=frozenset()))

    def comparable(self, terminal: Terminal, number: int) -> int:
        """Return NO_DEMAND if the ending makes no difference to the terminal, as is usual."""
        if number not in self._known_concerns:
            ending = self.all[number]
            starts = map(self._first_characters, ending.longer_matches)
            self._known_concerns[number] = charset.union(ending.follows.forbidden, *starts)
        if terminal.after or charset.intersect(terminal.first, self._known_concerns[number]):
            return number
        return NO_DEMAND

    def variant(
        self, terminal: Terminal, number: int, ahead: CharSet, *, is_ignored: bool
    ) -> Variant | None:
        """`ahead` has each character that may come next, so any other demand can be left out."""
        spend(1)
        if number == NO_DEMAND and terminal.literal and not self._classes:
            return Variant((), frozenset({NO_DEMAND}), is_whole=True)
        before = self.all[number]
        machine = _machine_after(terminal, before.last)
        if machine is None:
            return None
        is_whole = not terminal.after

        def successors(at: _Position | None) -> Iterator[tuple[Label, _Position | None]]:
            nonlocal is_whole
            if at is None:
                return
            forbidden = before.follows.forbidden if at.is_first else ()
            edges = []
            for chars, node in machine.graph.edges[at.node]:
                allowed = charset.subtract(chars, forbidden) if forbidden else chars
                is_whole &= allowed == chars
                for part, longer_matches, last in self._split(allowed, at.longer_matches):
                    if longer_matches is None:
                        is_whole = False
                    else:
                        edges.append((part, _Position(node, longer_matches, last)))
            yield from automata.grouped(edges)
            if machine.graph.accepting[at.node] and not at.is_first:
                yield self._ending_at(machine, at, ahead, is_ignored=is_ignored), None

        if not terminal.is_exact:
            if number != NO_DEMAND:
                return None  # its texts cannot be told apart
            last = _Position(node=1, longer_matches=frozenset(), last=())
            ending = self._ending_at(machine, last, ahead, is_ignored=is_ignored)
            return Variant((), frozenset({ending}), is_whole=True)
        first: _Position | None = _Position(START, before.longer_matches, (), is_first=True)
        graph = explore(first, successors, lambda at: at is None)
        if not graph.has_path():
            return None
        return of_graph(graph.trimmed(), is_whole=is_whole and terminal.filled is not None)

    def _ending_at(
        self, machine: Machine, at: _Position, ahead: CharSet, *, is_ignored: bool
    ) -> int:
        longer_matches = sorted(at.longer_matches)[:_MAX_LONGER_MATCHES]
        if machine.graph.edges[at.node]:
            longer_matches.append(self._longer_match(machine.graph, at.node))
        kept = frozenset(
            longer
            for longer in longer_matches
            if charset.intersect(self._first_characters(longer), ahead)
        )
        follows = machine.follows.get(at.node, Follows())
        follows = follows._replace(forbidden=charset.intersect(follows.forbidden, ahead))
        return self._number(Ending(kept, follows, at.last, is_ignored and bool(kept)))

    def _number(self, ending: Ending) -> int:
        if ending not in self._numbers:
            self._numbers[ending] = len(self.all)
            self.all.append(ending)
        return self._numbers[ending]

    def _longer_match(self, graph: Automaton, node: int) -> int:
        """Most come about by any one character of a set, and those are shared by terminals."""
        edges = graph.edges[node]
        key: object = (graph, node)
        if all(graph.accepting[target] for _, target in edges):
            key = charset.union(*(chars for chars, _ in edges))
        if key not in self._longer_match_numbers:
            self._longer_match_numbers[key] = len(self._longer_matches)
            self._longer_matches.append((graph, node))
        return self._longer_match_numbers[key]

    def _moves(self, longer: int) -> list[tuple[CharSet, int | None]]:
        """Return what a longer match becomes by each character: None once it cannot come about."""
        if longer not in self._known_moves:
            graph, node = self._longer_matches[longer]
            moves = [
                (chars, _MATCHED if graph.accepting[target] else self._longer_match(graph, target))
                for chars, target in graph.edges[node]
            ]
            self._known_moves[longer] = automata.total(moves)
        return self._known_moves[longer]

    def _first_characters(self, longer: int) -> CharSet:
        return charset.union(*(chars for chars, moved in self._moves(longer) if moved is not None))

    def _split(
        self, chars: CharSet, longer_matches: frozenset[int]
    ) -> Iterator[tuple[CharSet, frozenset[int] | None, CharSet]]:
        """Yield parts of a set, each with the longer matches after it and with its class."""
        for part, moved in self._parts(longer_matches):
            common = charset.intersect(chars, part) if longer_matches else chars
            for last in self._classes or [()]:
                if of_class := charset.intersect(common, last) if last else common:
                    yield of_class, moved, last

    def _parts(self, longer_matches: frozenset[int]) -> list[tuple[CharSet, frozenset[int] | None]]:
        """Part all characters by what they make of the longer matches: None if one comes about."""
        if longer_matches not in self._known_parts:
            parts: list[tuple[CharSet, frozenset[int]]] = [(charset.ANY, frozenset())]
            for longer in longer_matches:
                parts = [
                    (common, earlier if moved is None else earlier | {moved})
                    for part, earlier in parts
                    for chars, moved in self._moves(longer)
                    if (common := charset.intersect(part, chars))
                ]
                spend(len(parts))
            self._known_parts[longer_matches] = [
                (part, None if _MATCHED in moved else moved) for part, moved in parts
            ]
        return self._known_parts[longer_matches]


def of_graph(graph: Graph[Label], *, is_whole: bool) -> Variant:
    endings = frozenset(label for row in graph.edges for label, _ in row if isinstance(label, int))
    edges = () if is_whole and len(endings) == 1 else tuple(map(tuple, graph.edges))
    return Variant(edges, endings, is_whole)


def _machine_after(terminal: Terminal, last: CharSet) -> Machine | None:
    if not (terminal.after and last):
        return terminal.machine
    fitting = (machine for chars, machine in terminal.after if charset.intersect(chars, last))
    return next(fitting, None)
