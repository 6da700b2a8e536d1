"""This module defines automata over characters, and their set operations.

An `Automaton` may have several edges for one character from one node. A `Dfa` is an automaton that
is known to have at most one, which `complement` depends on. Write `Dfa(...)` only around a graph
whose construction guarantees that: nothing checks it at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NewType, TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.graph import START, Graph, State, explore

Automaton: TypeAlias = Graph[CharSet]
Dfa = NewType("Dfa", Automaton)

CACHE_BYTES = 2**21  # for each cache of automata; all the formats together take a tenth of it


def repeating(chars: CharSet) -> Dfa:
    """Return a DFA for any number of these characters."""
    return Dfa(Graph([[(chars, START)]], [True]))


EVERYTHING = repeating(charset.ANY)


def of_texts(texts: Iterable[str]) -> Dfa:
    """Return a trie that accepts exactly these texts."""
    children: list[dict[int, int]] = [{}]  # for each node, by code point
    ends = set()
    for text in texts:
        node = START
        for point in map(ord, text):
            node = children[node].setdefault(point, len(children))
            if node == len(children):
                children.append({})
        ends.add(node)
    spend(len(children))
    sets: dict[int, CharSet] = {point: ((point, point),) for point in set().union(*children)}
    edges = [[(sets[point], child) for point, child in row.items()] for row in children]
    return Dfa(Graph(edges, [node in ends for node in range(len(children))]))


def grouped(edges: Iterable[tuple[CharSet, State]]) -> Iterator[tuple[CharSet, State]]:
    """Merge the edges that have the same target."""
    by_target: dict[State, list[CharSet]] = {}
    for chars, target in edges:
        by_target.setdefault(target, []).append(chars)
    return ((charset.union(*sets), target) for target, sets in by_target.items())


def total(edges: Sequence[tuple[CharSet, State]]) -> list[tuple[CharSet, State | None]]:
    """Add an edge to None, for the characters that have no edge."""
    missing = charset.invert(charset.union(*(chars for chars, _ in edges)))
    return [*edges, (missing, None)] if missing else [*edges]


def intersect(left: Automaton, right: Automaton) -> Automaton:
    """Return the product automaton, in which a state is a node of each side."""
    if left is EVERYTHING:
        return right
    if right is EVERYTHING:
        return left

    # Graphs use a few sets over and over, and a set may have hundreds of ranges to hash.
    known: dict[tuple[int, int], CharSet] = {}  # by the id() of each side's set
    distinct: dict[CharSet, CharSet] = {}  # so that a product with this one finds them known

    def successors(pair: tuple[int, int]) -> Iterator[tuple[CharSet, tuple[int, int]]]:
        left_node, right_node = pair
        for left_chars, left_target in left.edges[left_node]:
            for right_chars, right_target in right.edges[right_node]:
                sides = (id(left_chars), id(right_chars))
                common = known.get(sides)
                if common is None:
                    common = charset.intersect(left_chars, right_chars)
                    common = known[sides] = distinct.setdefault(common, common)
                if common:
                    yield common, (left_target, right_target)

    def accepts(pair: tuple[int, int]) -> bool:
        left_node, right_node = pair
        return left.accepting[left_node] and right.accepting[right_node]

    return explore((START, START), successors, accepts).trimmed()


def union(parts: list[Automaton]) -> Automaton:
    """Join the automata at their starts. The result is seldom deterministic."""
    if len(parts) == 1:
        return parts[0]

    def successors(state: tuple[int, int] | None) -> Iterator[tuple[CharSet, tuple[int, int]]]:
        for index, node in [state] if state else ((index, START) for index in range(len(parts))):
            yield from ((chars, (index, target)) for chars, target in parts[index].edges[node])

    def accepts(state: tuple[int, int] | None) -> bool:
        if state is None:
            return any(part.accepting[START] for part in parts)
        index, node = state
        return parts[index].accepting[node]

    return explore(None, successors, accepts).trimmed()


def complement(automaton: Dfa) -> Dfa:
    """Return a DFA for every other text. Missing edges lead to a new accepting sink."""
    sink = len(automaton.edges)
    edges = []
    known: dict[tuple[int, ...], CharSet] = {}  # by the id() of each of a node's sets
    for row in [*automaton.edges, []]:
        sets = tuple(id(chars) for chars, _ in row)
        if sets not in known:
            known[sets] = charset.invert(charset.union(*(chars for chars, _ in row)))
        missing = known[sets]
        edges.append([*row, (missing, sink)] if missing else row)
    accepting = [not accepts for accepts in automaton.accepting]
    return Dfa(Graph(edges, [*accepting, True]).trimmed())


def matches(automaton: Automaton, text: str) -> bool:
    nodes = {START}
    for point in map(ord, text):
        edges = (edge for node in nodes for edge in automaton.edges[node])
        nodes = {target for chars, target in edges if charset.contains(chars, point)}
    return any(automaton.accepting[node] for node in nodes)
