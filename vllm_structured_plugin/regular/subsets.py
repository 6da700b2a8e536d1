"""The subset construction: from linked nodes with look-around to a plain automaton.

A *thread* is one way through the nodes: where it stands, and the look-aheads that it has passed
and that are still undecided. Such a look-ahead is itself a set of threads, which reads the same
characters alongside until it has matched or died. A state of the automaton is a set of threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.regular import automata, charset, nfa
from vllm_structured_plugin.regular.automata import Automaton, Dfa
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.graph import explore

# Plain tuples, since the innermost loops build them and a NamedTuple is slower to build.
_LookAhead: TypeAlias = "tuple[_Threads, bool]"  # (test, whether it must match)
_Thread: TypeAlias = "tuple[nfa.Node, frozenset[_LookAhead]]"  # (node, pending)
_Threads: TypeAlias = "frozenset[_Thread]"

_DEAD: _Threads = frozenset()
_MATCHED: _Threads = frozenset({(nfa.WITH_ANY_REST, frozenset())})  # whatever follows
_NO_CHARACTER = -1  # in no set; it stands before the start of a text


class TooManyStatesError(Exception):
    pass


class Subsets:
    def __init__(self, nodes: nfa.Nfa) -> None:
        self._classes = charset.partition(nodes.sets)
        self._start = _epsilon_closure([(nodes.start, frozenset())], _NO_CHARACTER)

    def deterministic(self, most_states: float = math.inf) -> Dfa:
        explored = 0

        def successors(threads: _Threads) -> Iterator[tuple[CharSet, _Threads]]:
            nonlocal explored
            if explored > most_states:
                raise TooManyStatesError
            explored += 1
            return automata.grouped(self._edges(threads))

        return Dfa(explore(self._start, successors, _accepts).trimmed())

    def non_deterministic(self) -> Automaton:
        """One state for each thread. The mask table then merges them, but only as they are met."""

        def successors(threads: _Threads) -> Iterator[tuple[CharSet, _Threads]]:
            return automata.grouped(
                (chars, frozenset({thread}))
                for chars, reached in self._edges(threads)
                for thread in reached
            )

        return explore(self._start, successors, _accepts).trimmed()

    def _edges(self, threads: _Threads) -> Iterator[tuple[CharSet, _Threads]]:
        spend(len(threads) * len(self._classes) // 8)
        for chars in self._classes:
            sample, _ = chars[0]  # no node tells the characters of a class apart
            if reached := _step(threads, sample):
                yield chars, reached


def _step(threads: _Threads, point: int) -> _Threads:
    """Read one character."""
    moved: list[_Thread] = []
    for node, pending in threads:
        if node is not nfa.WITH_ANY_REST:
            if not (isinstance(node, nfa.Read) and charset.contains(node.chars, point)):
                continue
            node = node.then
        if pending:
            spend(len(pending))
            undecided = _undecided([(_step(test, point), wanted) for test, wanted in pending])
            if undecided is None:
                continue
            pending = undecided
        moved.append((node, pending))
    return _epsilon_closure(moved, point) if moved else _DEAD


def _epsilon_closure(stack: list[_Thread], previous: int) -> _Threads:
    """Follow every edge that reads nothing. `previous` is the last character that was read."""
    seen: set[_Thread] = set()
    while stack:
        thread = stack.pop()
        if thread in seen:
            continue
        seen.add(thread)
        node, pending = thread
        if isinstance(node, nfa.Fork):
            stack.extend((option, pending) for option in node.options)
        elif isinstance(node, nfa.Behind):
            if charset.contains(node.chars, previous) == node.wanted:
                stack.append((node.then, pending))
        elif isinstance(node, nfa.Ahead):
            test = _epsilon_closure([(node.test, frozenset())], previous)
            undecided = _undecided([(test, node.wanted)])
            if undecided is not None:
                stack.append((node.then, pending | undecided))
    spend(len(seen) // 4)
    if seen >= _MATCHED:
        return _MATCHED
    return frozenset(
        (node, pending) for node, pending in seen if isinstance(node, (nfa.Read, nfa.Accept))
    )


def _undecided(look_aheads: list[_LookAhead]) -> frozenset[_LookAhead] | None:
    """Drop the look-aheads that have held. None if one has failed."""
    undecided = []
    for test, wanted in look_aheads:
        has_matched = test == _MATCHED
        if test and not has_matched:
            undecided.append((test, wanted))
        elif has_matched != wanted:
            return None
    return frozenset(undecided)


def _accepts(threads: _Threads) -> bool:
    """Whether the text may end here, which decides every look-ahead."""
    return any(
        isinstance(node, nfa.Accept) and all(_accepts(test) == wanted for test, wanted in pending)
        for node, pending in threads
    )
