"""Finite automata with any kind of label on their edges."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from vllm_structured_plugin.meter import spend

Label = TypeVar("Label")
State = TypeVar("State", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Graph(Generic[Label]):
    """Node 0 is the start."""

    edges: list[list[tuple[Label, int]]]
    accepting: list[bool]

    @cached_property
    def sources(self) -> list[list[int]]:
        sources: list[list[int]] = [[] for _ in self.edges]
        for node, edges in enumerate(self.edges):
            for _, target in edges:
                sources[target].append(node)
        return sources

    @cached_property
    def distances(self) -> dict[int, int]:
        """The fewest edges to an accepting node, for each node that can reach one."""
        queue = [node for node, accepts in enumerate(self.accepting) if accepts]
        distances = dict.fromkeys(queue, 0)
        for node in queue:
            for source in self.sources[node]:
                if source not in distances:
                    distances[source] = distances[node] + 1
                    queue.append(source)
        return distances

    def has_path(self, longest: int | None = None) -> bool:
        return 0 in self.distances and (longest is None or self.distances[0] <= longest)

    def trimmed(self) -> Graph[Label]:
        """The same language, with no node that is a dead end."""
        live = self.distances
        if len(live) == len(self.edges):
            return self
        return explore(
            0,
            lambda node: (edge for edge in self.edges[node] if edge[1] in live),
            self.accepting.__getitem__,
        )

    def at_least(self, shortest: int) -> Graph[Label]:
        """Only the paths of that many edges or more."""
        if shortest <= self.distances.get(0, shortest):
            return self.trimmed()
        return explore(
            (0, 0),
            lambda state: (
                (label, (target, min(state[1] + 1, shortest)))
                for label, target in self.edges[state[0]]
            ),
            lambda state: state[1] == shortest and self.accepting[state[0]],
        ).trimmed()


def explore(
    start: State,
    successors: Callable[[State], Iterable[tuple[Label, State]]],
    accepts: Callable[[State], bool],
) -> Graph[Label]:
    """Build the graph of every state that can be reached from the start."""
    states, numbers, edges = [start], {start: 0}, []
    for state in states:
        row = []
        for label, target in successors(state):
            number = numbers.setdefault(target, len(states))
            if number == len(states):
                states.append(target)
            row.append((label, number))
        edges.append(row)
        spend(1 + len(row))
    return Graph(edges, [accepts(state) for state in states])
