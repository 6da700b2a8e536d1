"""A graph is a finite automaton with any kind of label on its edges.

The labels are sets of characters for a text, and the terms of a schema for an array's items.
A *path* leads from the start to an accepting node, and its length is its number of edges.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from vllm_structured_plugin.common.meter import require, spend

Label = TypeVar("Label")
State = TypeVar("State", bound=Hashable)

START = 0  # the node at which every graph starts


@dataclass(frozen=True, eq=False)
class Graph(Generic[Label]):
    """Nodes are numbers. Caches share graphs, so a graph's lists are never changed."""

    edges: list[list[tuple[Label, int]]]  # for each node, (label, target) of the edges from it
    accepting: list[bool]

    @cached_property
    def distances(self) -> dict[int, int]:
        """Return the distance to an accepting node, for each node that can reach one."""
        predecessors: list[list[int]] = [[] for _ in self.edges]
        for node, edges in enumerate(self.edges):
            for _, target in edges:
                predecessors[target].append(node)
        ends = (node for node, accepts in enumerate(self.accepting) if accepts)
        return breadth_first(ends, predecessors.__getitem__)

    def has_path(self, max_length: int | None = None) -> bool:
        if START not in self.distances:
            return False
        return max_length is None or self.distances[START] <= max_length

    def trimmed(self) -> Graph[Label]:
        """Return the graph without the nodes that cannot reach an accepting one."""
        live = self.distances
        if len(live) == len(self.edges):
            return self

        def successors(node: int) -> list[tuple[Label, int]]:
            return [(label, target) for label, target in self.edges[node] if target in live]

        return explore(START, successors, lambda node: self.accepting[node])

    def restricted(self, keeps: Callable[[Label], object]) -> Graph[Label]:
        """Return the graph with only the edges whose label is kept."""
        edges = [[(label, target) for label, target in row if keeps(label)] for row in self.edges]
        return Graph(edges, self.accepting)

    def with_min_length(self, min_length: int) -> Graph[Label]:
        """Return a graph with only the paths of that many edges or more."""
        if not self.has_path() or self.distances[START] >= min_length:
            return self.trimmed()

        require(min_length)

        # Pair each node with the length so far, which is counted no higher than it matters.
        def successors(state: tuple[int, int]) -> Iterator[tuple[Label, tuple[int, int]]]:
            node, length = state
            for label, target in self.edges[node]:
                yield label, (target, min(length + 1, min_length))

        def accepts(state: tuple[int, int]) -> bool:
            node, length = state
            return length == min_length and self.accepting[node]

        return explore((START, 0), successors, accepts).trimmed()


def explore(
    start: State,
    successors: Callable[[State], Iterable[tuple[Label, State]]],
    accepts: Callable[[State], bool],
) -> Graph[Label]:
    """Build the graph of every state that can be reached from the start. Equal states are one."""
    states = [start]
    nodes = {start: START}
    edges = []
    for state in states:  # breadth first: the list grows as it is read
        row = []
        for label, target in successors(state):
            node = nodes.setdefault(target, len(states))
            if node == len(states):
                states.append(target)
            row.append((label, node))
        edges.append(row)
        spend(1 + len(row))
    return Graph(edges, [accepts(state) for state in states])


def breadth_first(
    starts: Iterable[State], neighbours: Callable[[State], Iterable[State]]
) -> dict[State, int]:
    """Return the distance of each reachable state from the nearest start, nearest first."""
    distances = dict.fromkeys(starts, 0)
    queue = list(distances)
    for state in queue:  # the queue grows as it is read
        for neighbour in neighbours(state):
            if neighbour not in distances:
                distances[neighbour] = distances[state] + 1
                queue.append(neighbour)
    return distances
