"""Turn a Lark terminal into an automaton, which may look one character to each side."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.errors import excerpt, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar import tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Pattern, Reference
from vllm_structured_plugin.compiler.regex import automata, charset, expressions, lazy, nfa, sizes
from vllm_structured_plugin.compiler.regex import tree as regex_tree
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat
from vllm_structured_plugin.compiler.regex.graph import START, Graph, explore
from vllm_structured_plugin.compiler.regex.subsets import Subsets, TooManyStatesError

# Past either, a terminal runs better as counted loops than as an automaton.
_MAX_STATES = 300
_MAX_RUN = 32
_ANY_CHARACTER = regex_tree.CharacterClass(charset.ANY)
_STARTS_OF_JSON = charset.of('{["')

# A node of the automaton for the terminal, and one of that for the terminal and one more character.
_Pair: TypeAlias = tuple[int | None, int | None]


class Follows(NamedTuple):
    """What a match that ends at a node asks of the text after it."""

    forbidden: CharSet = ()  # as the next character
    may_end: bool = True


class Machine(NamedTuple):
    graph: Automaton  # it is deterministic
    follows: Mapping[int, Follows]  # for the nodes at which the terminal looks ahead


class _NotRegularError(Exception):
    pass


class Terminal:
    """A terminal that is not `is_exact` has a machine that only starts and ends as it does."""

    def __init__(self, name: str, definitions: Mapping[str, Expression]) -> None:
        self.name = name
        self.literal = _literal(definitions[name], definitions)
        self.is_exact = True
        self.min_length = len((self.literal or b" ").decode())  # of `filled`, if that is known
        self.is_nullable = self.literal == b""
        # Its texts but the empty one. None if only its machines say what those are.
        self.filled: Expression | None = self.literal or tree.NOTHING
        self.after: list[tuple[CharSet, Machine]] = []  # by the character before, if it looks at it
        if self.literal is None:
            self._analyse(definitions)

    @cached_property
    def machine(self) -> Machine:
        """That at the start of the text. Most literals never need theirs."""
        assert self.literal is not None
        return Machine(automata.of_texts([self.literal.decode()]), {})

    @cached_property
    def first(self) -> CharSet:
        if self.literal is not None:
            return charset.of(self.literal.decode()[:1])
        machines = [self.machine, *(machine for _, machine in self.after)]
        rows = (machine.graph.edges[START] for machine in machines)
        return charset.union(*(chars for row in rows for chars, _ in row))

    @property
    def has_text(self) -> bool:
        """Whether it matches any text but the empty one."""
        return bool(self.first) or not self.is_exact

    def _analyse(self, definitions: Mapping[str, Expression]) -> None:
        body = definitions[self.name]
        try:
            given = _as_regex(body, definitions, (self.name,))
        except _NotRegularError:
            self.filled = Reference(self.name)
            self._stand_in(_STARTS_OF_JSON if isinstance(body, tree.Embedded) else (), last=())
            return
        items = lazy.stopping_early(given)
        plain = _plain((regex_tree.Repeat(items, 0, 1),))
        if plain is None:
            self._look_around(items, given)
            return
        self.is_nullable = sizes.may_be_empty(items)
        if not isinstance(plain, Repeat):
            self.machine = Machine(Graph([[]], [False]), {})
            return
        self.min_length = expressions.min_length(plain.body)
        self.filled = plain.body if self.is_nullable else Reference(self.name)
        if graph := _small_automaton(items):
            self.machine = Machine(graph, {})
            return
        may_go_on = expressions.min_length(plain.body) < expressions.max_length(plain.body)
        if not may_go_on:
            last: CharSet = ()
        elif graph := _small_automaton(_without_counts(items)):
            rows = compress(graph.edges, graph.accepting)
            last = charset.union(*(chars for row in rows for chars, _ in row))
        else:
            last = expressions.edge_characters(plain.body, side=-1)
        self._stand_in(expressions.edge_characters(plain.body, side=1), last)

    def _stand_in(self, first: CharSet, last: CharSet) -> None:
        self.is_exact = False
        self.machine = Machine(
            Graph([[(first, 1)], [(last, 1)] if last else []], [False, True]), {}
        )

    def _look_around(self, items: regex_tree.Items, given: regex_tree.Items) -> None:
        if _ends_in_a_long_look_ahead(given):
            raise self._refusal("looks ahead by more than one character at its end")
        self.filled = None
        alone = _automaton(items)
        self.is_nullable = sizes.may_be_empty(given)
        self.machine = _machine(alone, _automaton((*items, _ANY_CHARACTER)), (START, START))
        if not self.is_nullable and (alone.accepting[START] or START in self.machine.follows):
            raise self._refusal("may match no text, depending on what is around it")
        within = _automaton((_ANY_CHARACTER, *items))
        longer = _automaton((_ANY_CHARACTER, *items, _ANY_CHARACTER))
        starts = list(_pair_edges(within, longer, (START, START)))
        if [chars for chars, _ in starts] != [charset.ANY]:
            self.after = [(chars, _machine(within, longer, pair)) for chars, pair in starts]

    def _refusal(self, reason: str) -> Exception:
        return refusal("unsupported", f"has the terminal {excerpt(self.name)}, which {reason}.")


def without_patterns(name: str, body: Expression) -> Expression:
    """Return the body of a terminal that needs no machine."""

    def leaf(expression: Expression) -> tree.Items:
        if not isinstance(expression, Pattern):
            return (expression,)
        if _plain((regex_tree.Repeat(expression.items, 0, 1),)):  # or else it has look-around
            return (_plain(expression.items) or tree.NOTHING,)
        reason = f"has look-around in {excerpt(name)}, beside %json, a token or recursion."
        raise refusal("unsupported", reason)

    return tree.joined(tree.replacing(body, leaf))


def _literal(body: Expression, definitions: Mapping[str, Expression]) -> bytes | None:
    for _ in definitions:  # names may refer to each other in a cycle
        while isinstance(body, Group) and [len(items) for items in body.options] == [1]:
            body = body.options[0][0]
        if not isinstance(body, Reference):
            break
        body = definitions[body.name]
    return body if isinstance(body, bytes) else None


def _as_regex(
    body: Expression, definitions: Mapping[str, Expression], within: tuple[str, ...]
) -> regex_tree.Items:
    """Join a terminal's parts into one regex, as Lark does."""
    spend(1)
    match body:
        case bytes():
            return tuple(regex_tree.CharacterClass(charset.of(char)) for char in body.decode())
        case Characters(chars):
            return (regex_tree.CharacterClass(chars),)
        case Pattern(items):
            spend(min(sizes.unrolled_size(items), _MAX_RUN))
            return items
        case Reference(name) if name not in within:
            return _as_regex(definitions[name], definitions, (*within, name))
        case Repeat(inner, min_count, max_count):
            return (regex_tree.Repeat(_as_regex(inner, definitions, within), min_count, max_count),)
        case Group(options):
            sequences = tuple(
                tuple(part for item in items for part in _as_regex(item, definitions, within))
                for items in options
            )
            return sequences[0] if len(sequences) == 1 else (regex_tree.Alternatives(sequences),)
    raise _NotRegularError


def _plain(items: regex_tree.Items) -> expressions.Expression | None:
    regex = regex_tree.Regex(items, flags=0)
    return expressions.of_regex(regex, Dialect.PYTHON, fullmatch=True, excluded=())


def _subsets(items: regex_tree.Items) -> Subsets:
    return Subsets(nfa.build(regex_tree.Regex(items, flags=0), Dialect.PYTHON, fullmatch=True))


def _automaton(items: regex_tree.Items) -> Automaton:
    return _subsets(items).deterministic()


def _small_automaton(items: regex_tree.Items) -> Automaton | None:
    if sizes.widest_run(items) > _MAX_RUN:
        return None
    try:
        return _subsets(items).deterministic(_MAX_STATES)
    except TooManyStatesError:
        return None


def _without_counts(items: regex_tree.Items) -> regex_tree.Items:
    """Return a regex that matches at least as much, with no limit on any long repeat."""

    def widened(item: regex_tree.Item) -> regex_tree.Item:
        match item:
            case regex_tree.Alternatives(options):
                return regex_tree.Alternatives(tuple(map(_without_counts, options)))
            case regex_tree.Repeat(body, least, most) if max(least, most or 0) > _MAX_RUN:
                return regex_tree.Repeat(_without_counts(body), min(least, 1), None)
            case regex_tree.Group(body) | regex_tree.Repeat(body):
                return replace(item, body=_without_counts(body))
        return item

    return tuple(map(widened, items))


def _ends_in_a_long_look_ahead(items: regex_tree.Items) -> bool:
    for item in reversed(items):
        match item:
            case regex_tree.LookAround(body, is_ahead=True):
                plain = _plain(body)
                if plain is None or expressions.max_length(plain) > 1:
                    return True
            case regex_tree.Alternatives(options) if any(map(_ends_in_a_long_look_ahead, options)):
                return True
            case regex_tree.Group(body) | regex_tree.Repeat(body):
                if _ends_in_a_long_look_ahead(body):
                    return True
        if sizes.min_length((item,)):
            break
    return False


def _pair_edges(alone: Automaton, longer: Automaton, pair: _Pair) -> list[tuple[CharSet, _Pair]]:
    node, longer_node = pair
    parts: list[tuple[CharSet, _Pair]] = []
    edges = [] if node is None else alone.edges[node]
    longer_edges = [] if longer_node is None else longer.edges[longer_node]
    for chars, target in automata.total(edges):
        for longer_chars, longer_target in automata.total(longer_edges):
            common = charset.intersect(chars, longer_chars)
            if common and (target, longer_target) != (None, None):
                parts.append((common, (target, longer_target)))
    return parts


def _machine(alone: Automaton, longer: Automaton, start: _Pair) -> Machine:
    """Join the automaton for a terminal at the text's end with that for one before a character."""

    def follows(pair: _Pair) -> Follows:
        node, longer_node = pair
        edges = [] if longer_node is None else longer.edges[longer_node]
        allowed = charset.union(*(chars for chars, target in edges if longer.accepting[target]))
        return Follows(charset.invert(allowed), node is not None and alone.accepting[node])

    def successors(pair: _Pair | None) -> Iterator[tuple[CharSet | Follows, _Pair | None]]:
        if pair is not None:
            yield from _pair_edges(alone, longer, pair)
            demand = follows(pair)
            if demand != Follows(charset.ANY, may_end=False):
                yield demand, None

    # Each match has an edge to one last node, which keeps its demand through the trimming.
    first: _Pair | None = start
    graph = explore(first, successors, lambda pair: pair is None).trimmed()
    demands = {
        node: label
        for node, row in enumerate(graph.edges)
        for label, _ in row
        if isinstance(label, Follows)
    }
    edges = [
        [(label, target) for label, target in row if not isinstance(label, Follows)]
        for row in graph.edges
    ]
    return Machine(Graph(edges, [node in demands for node in range(len(edges))]), demands)
