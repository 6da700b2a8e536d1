"""Automata over characters, and their set operations. Only `complement` needs determinism."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.regular import charset
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.graph import Graph, State, explore

Dfa: TypeAlias = Graph[CharSet]


def repeating(chars: CharSet) -> Dfa:
    return Graph([[(chars, 0)]], [True])


EVERYTHING = repeating(charset.ANY)


def of_texts(texts: Iterable[str]) -> Dfa:
    children: list[dict[str, int]] = [{}]
    ends = set()
    for text in texts:
        node = 0
        for character in text:
            node = children[node].setdefault(character, len(children))
            if node == len(children):
                children.append({})
        ends.add(node)
    spend(len(children))
    edges: list[list[tuple[CharSet, int]]] = [
        [(((ord(c), ord(c)),), target) for c, target in row.items()] for row in children
    ]
    return Graph(edges, [node in ends for node in range(len(children))])


def grouped(edges: Iterable[tuple[CharSet, State]]) -> Iterator[tuple[CharSet, State]]:
    """One edge for each target."""
    by_target: dict[State, list[CharSet]] = {}
    for chars, target in edges:
        by_target.setdefault(target, []).append(chars)
    return ((charset.union(*sets), target) for target, sets in by_target.items())


def intersect(left: Dfa, right: Dfa) -> Dfa:
    if left is EVERYTHING:
        return right

    def successors(pair: tuple[int, int]) -> Iterator[tuple[CharSet, tuple[int, int]]]:
        for left_chars, left_target in left.edges[pair[0]]:
            for right_chars, right_target in right.edges[pair[1]]:
                if common := charset.intersect(left_chars, right_chars):
                    yield common, (left_target, right_target)

    return explore(
        (0, 0), successors, lambda pair: left.accepting[pair[0]] and right.accepting[pair[1]]
    ).trimmed()


def complement(dfa: Dfa) -> Dfa:
    sink = len(dfa.edges)
    edges = []
    for row in [*dfa.edges, []]:
        rest = charset.invert(charset.union(*(chars for chars, _ in row)))
        edges.append([*row, (rest, sink)] if rest else row)
    return Graph(edges, [*(not accepts for accepts in dfa.accepting), True]).trimmed()


def matches(graph: Dfa, text: str) -> bool:
    nodes = {0}
    for point in map(ord, text):
        edges = (edge for node in nodes for edge in graph.edges[node])
        nodes = {target for chars, target in edges if charset.contains(chars, point)}
    return any(graph.accepting[node] for node in nodes)
