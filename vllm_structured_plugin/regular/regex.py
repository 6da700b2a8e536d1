"""Compiles a regex, look-ahead included, into a deterministic automaton."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from re import _constants  # type: ignore[attr-defined]
from typing import NamedTuple, TypeAlias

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


class Language(NamedTuple):
    """The texts that `dfa` accepts, if their length is within the bounds."""

    dfa: Dfa
    shortest: int = 0
    longest: int | None = None


@lru_cache(maxsize=256)
def automaton(pattern: str, reading: Dialect, *, whole: bool) -> Dfa:
    """The texts that the pattern matches, as a whole or anywhere."""
    tree, builder = syntax.parse(pattern), nfa.Builder()
    start = builder.sequence(
        tree, nfa.AT_END if whole else nfa.WITH_ANY_REST, tree.state.flags, reading
    )
    if not whole:
        start = skip = nfa.Fork([start])
        skip.options.append(nfa.Read(charset.ANY, skip))
    classes = charset.partition(builder.sets)

    def successors(paths: _Paths) -> Iterator[tuple[CharSet, _Paths]]:
        spend(len(paths) * len(classes) // 8)
        targets = ((chars, _step(paths, chars[0][0])) for chars in classes)
        return dfa.grouped(edge for edge in targets if edge[1])

    first = _settle([(start, frozenset())], _NO_CHARACTER)
    return explore(first, successors, _accepts).trimmed()


@lru_cache(maxsize=256)
def language(pattern: str, reading: Dialect, *, whole: bool) -> Language:
    """Like `automaton`, but `^[a-z]{1,500}$` becomes one node and a length, not 500 nodes."""
    tree = syntax.parse(pattern)
    items, anchors = list(tree), 0
    for index, anchor in ((0, _constants.AT_BEGINNING), (-1, _constants.AT_END)):
        if items and items[index] == (_constants.AT, anchor):
            del items[index]
            anchors += 1
    anchored = whole or (anchors == 2 and not tree.state.flags & _constants.SRE_FLAG_MULTILINE)
    if anchored and len(items) == 1 and items[0][0] is _constants.MAX_REPEAT:
        least, most, body = items[0][1]
        if len(body) == 1 and (chars := nfa.single_character(body[0], tree.state.flags, reading)):
            longest = None if most == _constants.MAXREPEAT else most
            return Language(dfa.repeating(chars), least, longest)
    return Language(automaton(pattern, reading, whole=whole))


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
