"""Compiles a regex, look-ahead included, into an automaton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from re import _constants  # type: ignore[attr-defined]
from typing import Any, NamedTuple, TypeAlias

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.regular import charset, dfa, nfa, syntax
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dfa import Dfa
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.graph import explore

# A way through the automaton: where it is, and the look-aheads that are still undecided.
_Path: TypeAlias = "tuple[nfa.Node, frozenset[tuple[_Paths, bool]]]"
_Paths: TypeAlias = "frozenset[_Path]"
_MATCHED: _Paths = frozenset({(nfa.WITH_ANY_REST, frozenset())})
_NO_CHARACTER = -1
_START, _END = (_constants.AT, _constants.AT_BEGINNING), (_constants.AT, _constants.AT_END)
_ALWAYS_SMALL = 300  # states


class Language(NamedTuple):
    """The texts that `dfa` accepts, if their length is within the bounds. It may have several
    edges for a character, where being deterministic would have made it explode."""

    dfa: Dfa
    shortest: int = 0
    longest: int | None = None


class _ExplosionError(Exception):
    pass


class _Automaton:
    def __init__(self, items: Any, flags: int, reading: Dialect, *, whole: bool) -> None:
        builder = nfa.Builder()
        start = builder.sequence(items, nfa.AT_END if whole else nfa.WITH_ANY_REST, flags, reading)
        if not whole:
            start = skip = nfa.Fork([start])
            skip.options.append(nfa.Read(charset.ANY, skip))
        self.size = len(builder.sets)
        self._classes = charset.partition(builder.sets)
        self._first = _settle([(start, frozenset())], _NO_CHARACTER)

    def deterministic(self, most_states: float = math.inf) -> Dfa:
        numbers = itertools.count()

        def successors(paths: _Paths) -> Iterator[tuple[CharSet, _Paths]]:
            if next(numbers) > most_states:
                raise _ExplosionError
            return dfa.grouped(self._edges(paths))

        return explore(self._first, successors, _accepts).trimmed()

    def path_by_path(self) -> Dfa:
        """One node for each path. The mask table then merges them, but only as they are met."""

        def successors(paths: _Paths) -> Iterator[tuple[CharSet, _Paths]]:
            edges = self._edges(paths)
            return dfa.grouped((chars, frozenset({p})) for chars, reached in edges for p in reached)

        return explore(self._first, successors, _accepts).trimmed()

    def _edges(self, paths: _Paths) -> Iterator[tuple[CharSet, _Paths]]:
        spend(len(paths) * len(self._classes) // 8)
        targets = ((chars, _step(paths, chars[0][0])) for chars in self._classes)
        return (edge for edge in targets if edge[1])


@lru_cache(maxsize=256)
def automaton(pattern: str, reading: Dialect, *, whole: bool) -> Dfa:
    """The texts that the pattern matches, as a whole or anywhere. Always deterministic."""
    tree = syntax.parse(pattern)
    return _Automaton(tree, tree.state.flags, reading, whole=whole).deterministic()


@lru_cache(maxsize=256)
def language(pattern: str, reading: Dialect, *, whole: bool) -> Language:
    """Like `automaton`, but small: `^[a-z]{1,500}$` is one node and a length, not 500 nodes."""
    tree = syntax.parse(pattern)
    items, flags = list(tree), tree.state.flags
    run = None
    if not flags & _constants.SRE_FLAG_MULTILINE:
        start = int(items[:1] == [_START])
        if (start or whole) and (run := _run(items[start:], flags, reading, to_end=whole)):
            return run
        kind, look = items[start] if (start or whole) and items[start:] else (None, None)
        ahead = kind is _constants.ASSERT and look and look[0] > 0 and list(look[1])
        if ahead and (run := _run(ahead, flags, reading, to_end=False)):  # (?=.{1,253}$)
            del items[start]
    built = _Automaton(items, flags, reading, whole=whole)
    try:
        graph = built.deterministic(_ALWAYS_SMALL + 1.5 * built.size)
    except _ExplosionError:
        graph = built.path_by_path()
    return run._replace(dfa=dfa.intersect(graph, run.dfa)) if run else Language(graph)


def _run(items: list[Any], flags: int, reading: Dialect, *, to_end: bool) -> Language | None:
    """If the items are one repeated class of characters that goes to the end of the text."""
    if items[-1:] == [_END]:
        items, to_end = items[:-1], True
    if not (to_end and len(items) == 1 and items[0][0] is _constants.MAX_REPEAT):
        return None
    least, most, body = items[0][1]
    if len(body) != 1 or not (chars := nfa.single_character(body[0], flags, reading)):
        return None
    return Language(dfa.repeating(chars), least, None if most == _constants.MAXREPEAT else most)


def _step(paths: _Paths, point: int) -> _Paths:
    moved: list[_Path] = []
    for node, pending in paths:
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
    return _settle(moved, point) if moved else frozenset()


def _settle(stack: list[_Path], previous: int) -> _Paths:
    """Follow every edge that reads nothing."""
    seen: set[_Path] = set()
    while stack:
        node, pending = path = stack.pop()
        if path in seen:
            continue
        seen.add(path)
        if isinstance(node, nfa.Fork):
            stack.extend((option, pending) for option in node.options)
        elif isinstance(node, nfa.Behind):
            if charset.contains(node.chars, previous) == node.wanted:
                stack.append((node.then, pending))
        elif isinstance(node, nfa.Ahead):
            test = _settle([(node.test, frozenset())], previous)
            if (undecided := _undecided([(test, node.wanted)])) is not None:
                stack.append((node.then, pending | undecided))
    spend(len(seen) // 4)
    if seen >= _MATCHED:
        return _MATCHED
    return frozenset(path for path in seen if isinstance(path[0], nfa.Read | nfa.Accept))


def _undecided(tests: list[tuple[_Paths, bool]]) -> frozenset[tuple[_Paths, bool]] | None:
    """Drop the look-aheads that have held. None if one has failed."""
    decided = {test for test in tests if not test[0] or test[0] == _MATCHED}
    if any(bool(paths) != wanted for paths, wanted in decided):
        return None
    return frozenset(tests) - decided


def _accepts(paths: _Paths) -> bool:
    return any(
        isinstance(node, nfa.Accept) and all(_accepts(test) == wanted for test, wanted in pending)
        for node, pending in paths
    )
