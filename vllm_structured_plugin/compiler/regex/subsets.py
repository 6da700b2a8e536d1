"""Turn an NFA with look-around and counts into a plain automaton, by the subset construction.

A *thread* is one path through the NFA: its node, its counts, and the look-aheads that it has passed
and that are still undecided. Such a look-ahead is itself a set of threads, which reads the same
characters alongside until it has matched or failed. With long look-behinds, a thread also carries
the text's history. A state of the automaton is a set of threads, without those that `counts` finds
dominated.

Threads are numbered as they are met, and sets hold only those numbers. So nothing is ordered by an
object's address, and the automaton is the same in every process.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import counts as counting
from vllm_structured_plugin.compiler.regex import nfa
from vllm_structured_plugin.compiler.regex.alphabet import Alphabet, Classes, Part, disjoint_parts
from vllm_structured_plugin.compiler.regex.automata import Automaton, Dfa
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.counts import Counts
from vllm_structured_plugin.compiler.regex.graph import START, explore

# These are plain tuples, since the innermost loops build them and a NamedTuple is slower to build.
_State: TypeAlias = frozenset[int]  # the numbers of its threads
_Pending: TypeAlias = frozenset[tuple[_State, bool]]  # each test, and whether it must match
_Thread: TypeAlias = tuple[nfa.Node, Counts, _Pending]
_Edges: TypeAlias = list[tuple[Classes, _State]]  # no two have a class in common

_NONE_PENDING: _Pending = frozenset()
_MATCHING: _Thread = (nfa.WITH_ANY_REST, (), _NONE_PENDING)  # whatever follows; it has number 0
_MATCHED: _State = frozenset({0})
_DEAD: _State = frozenset()
_NO_CHARACTER: Classes = 0  # it stands before the start of a text

_History: TypeAlias = tuple[int, ...]

_NEVER = -1  # the node of a look-behind that can no longer match, as one with a ^ soon cannot


class TooManyStatesError(Exception):
    pass


class _Histories:
    """This tracks what the long look-behinds have seen of the text so far.

    Each has a DFA for the texts that end in a match of it, and a *history* is a node of each.
    """

    def __init__(self, automata: list[Dfa], alphabet: Alphabet) -> None:
        self.start: _History = (START,) * len(automata)
        self._automata = automata
        self._alphabet = alphabet
        self._known: dict[_History, list[tuple[Classes, _History]]] = {}

    def has_match(self, history: _History, index: int) -> bool:
        return history[index] != _NEVER and self._automata[index].accepting[history[index]]

    def moves(self, history: _History) -> list[tuple[Classes, _History]]:
        """Return the history after each character."""
        if history not in self._known:
            moves: list[tuple[Classes, _History]] = [(self._alphabet.everything, ())]
            for automaton, node in zip(self._automata, history, strict=False):
                spend(len(moves))
                moves = [
                    (classes & read, (*so_far, target))
                    for read, target in self._edges(automaton, node)
                    for classes, so_far in moves
                    if classes & read
                ]
            self._known[history] = moves
        return self._known[history]

    def _edges(self, automaton: Dfa, node: int) -> list[tuple[Classes, int]]:
        row = [] if node == _NEVER else automaton.edges[node]
        edges = [(self._alphabet.classes(chars), target) for chars, target in row]
        return [*edges, (self._alphabet.unread_by(edges), _NEVER)]


class Subsets:
    def __init__(self, nodes: nfa.Nfa) -> None:
        histories = [Subsets(history).deterministic() for history in nodes.histories]
        sets = [*(read.chars for read in nodes.reads), *nodes.sets_behind]
        sets += (chars for history in histories for edges in history.edges for chars, _ in edges)
        self._alphabet = Alphabet(sets)
        self._histories = _Histories(histories, self._alphabet)
        behind = map(self._alphabet.classes, nodes.sets_behind)
        # No look-behind tells apart the characters of one of these.
        self._contexts = [part for part, _ in disjoint_parts((self._alphabet.everything, *behind))]
        self._classes_read = {read: self._alphabet.classes(read.chars) for read in nodes.reads}
        self._threads = [_MATCHING]
        self._history_of: list[_History] = [()]  # of each thread
        self._numbers: dict[tuple[_Thread, _History], int] = {(_MATCHING, ()): 0}
        self._counted: set[int] = set()  # the threads that have counts
        self._known_moves: dict[int, _Edges] = {}
        self._known_tests: dict[_State, _Edges] = {}
        self._known_closures: dict[tuple[_Thread, Classes, _History], _State] = {}
        self._known_parts: dict[tuple[Classes, ...], list[Part]] = {}
        first: _Thread = (nodes.start, (), _NONE_PENDING)
        self._start = self._closure(first, _NO_CHARACTER, self._histories.start)

    def deterministic(self, max_states: float = math.inf) -> Dfa:
        explored = 0

        def successors(state: _State) -> list[tuple[CharSet, _State]]:
            nonlocal explored
            if explored > max_states:
                raise TooManyStatesError
            explored += 1
            return [(self._alphabet.chars(classes), to) for classes, to in self._edges(state)]

        return Dfa(explore(self._start, successors, self._accepts).trimmed())

    def non_deterministic(self) -> Automaton:
        """Return an NFA with a state for each thread. The mask table determinises it lazily."""

        def successors(state: _State) -> Iterator[tuple[CharSet, _State]]:
            by_thread: dict[int, Classes] = {}
            for classes, reached in self._edges(state):
                for thread in reached:
                    by_thread[thread] = by_thread.get(thread, 0) | classes
            for thread, classes in by_thread.items():
                yield self._alphabet.chars(classes), frozenset({thread})

        return explore(self._start, successors, self._accepts).trimmed()

    def _edges(self, state: _State) -> _Edges:
        if len(state) == 1:
            return self._moves(*state)
        spend(len(state) // 2)
        by_classes: dict[Classes, list[_State]] = {}
        for thread in state:
            for classes, reached in self._moves(thread):
                by_classes.setdefault(classes, []).append(reached)
        sets = tuple(by_classes)
        if sets not in self._known_parts:
            self._known_parts[sets] = disjoint_parts(sets)
        edges = []
        for part, holders in self._known_parts[sets]:
            first, *others = [reached for classes in holders for reached in by_classes[classes]]
            edges.append((part, self._pruned(first.union(*others)) if others else first))
        return _merged(edges)

    def _moves(self, thread: int) -> _Edges:
        """Return where one thread goes by reading a character."""
        if thread not in self._known_moves:
            self._known_moves[thread] = self._find_moves(thread)
        return self._known_moves[thread]

    def _find_moves(self, thread: int) -> _Edges:
        node, counts, pending = self._threads[thread]
        if isinstance(node, nfa.Read):
            readable = self._classes_read[node]
            node = node.then
        elif node is nfa.WITH_ANY_REST:
            readable = self._alphabet.everything
        else:
            return []
        cases = [(readable, _NONE_PENDING)]
        for test, wanted in pending:
            spend(len(cases))
            cases = [
                (classes & of_test, undecided)
                for classes, so_far in cases
                for of_test, reached in self._test_edges(test)
                if classes & of_test
                and (undecided := _with_look_ahead(so_far, reached, wanted)) is not None
            ]
        return _merged(
            [
                (read, self._closure((node, counts, undecided), context, history))
                for classes, undecided in cases
                for context in self._contexts
                for of_history, history in self._histories.moves(self._history_of[thread])
                if (read := classes & context & of_history)
            ]
        )

    def _test_edges(self, test: _State) -> _Edges:
        """Return a look-ahead's edges, with one more for the characters on which it fails."""
        if test not in self._known_tests:
            edges = self._edges(test)
            self._known_tests[test] = [*edges, (self._alphabet.unread_by(edges), _DEAD)]
        return self._known_tests[test]

    def _closure(self, thread: _Thread, previous: Classes, history: _History) -> _State:
        """Follow every edge that reads nothing. The last character was one of `previous`."""
        key = (thread, previous, history)
        state = self._known_closures.get(key)
        if state is None:
            state = self._known_closures[key] = self._find_closure(*key)
        return state

    def _find_closure(self, first: _Thread, previous: Classes, history: _History) -> _State:
        stack = [first]
        seen: set[_Thread] = set()
        waiting = []
        lowest: dict[_Thread, int] = {}  # for each loop, the lowest count that has left it
        while stack:
            thread = stack.pop()
            if thread in seen:
                continue
            seen.add(thread)
            node, counts, pending = thread
            if isinstance(node, (nfa.Read, nfa.Accept)):
                waiting.append(self._number(thread, history))
            elif isinstance(node, nfa.Fork):
                stack += [(option, counts, pending) for option in node.options]
            elif isinstance(node, nfa.Enter):
                stack.append((node.loop, (*counts, 0), pending))
            elif isinstance(node, nfa.Loop):
                stack += _around_loop(node, counts, pending, lowest)
            elif isinstance(node, nfa.LookBehind):
                if bool(self._alphabet.classes(node.chars) & previous) == node.wanted:
                    stack.append((node.then, counts, pending))
            elif isinstance(node, nfa.LongLookBehind):
                if self._histories.has_match(history, node.history) == node.wanted:
                    stack.append((node.then, counts, pending))
            else:
                test = self._closure((node.test, (), _NONE_PENDING), previous, history)
                undecided = _with_look_ahead(pending, test, node.wanted)
                if undecided is not None:
                    stack.append((node.then, counts, undecided))
        spend(1 + len(seen) // 4)
        return self._pruned(frozenset(waiting))

    def _number(self, thread: _Thread, history: _History) -> int:
        node, counts, _ = thread
        if isinstance(node, nfa.Accept):  # no look-behind follows
            history = ()
        number = self._numbers.setdefault((thread, history), len(self._threads))
        if number == len(self._threads):
            self._threads.append(thread)
            self._history_of.append(history)
            if counts:
                self._counted.add(number)
        return number

    def _pruned(self, state: _State) -> _State:
        if state >= _MATCHED:
            return _MATCHED
        spend(len(state) // 16)
        counted = state & self._counted
        if len(counted) < 2:
            return state
        candidates: dict[tuple[nfa.Node, _Pending], dict[Counts, int]] = {}
        for number in counted:
            node, counts, pending = self._threads[number]
            candidates.setdefault((node, pending), {})[counts] = number
        dominated: list[int] = []
        for (node, _), numbers in candidates.items():
            if len(numbers) > 1:
                assert isinstance(node, nfa.Read)
                spend(len(numbers))
                for counts in counting.needed(node.repeats, numbers):
                    del numbers[counts]
                dominated += numbers.values()
        return state.difference(dominated)

    def _accepts(self, state: _State) -> bool:
        """Return whether the text may end here, which decides every look-ahead."""
        for number in state:
            node, _, pending = self._threads[number]
            if isinstance(node, nfa.Accept) and all(
                self._accepts(test) == wanted for test, wanted in pending
            ):
                return True
        return False


def _around_loop(
    loop: nfa.Loop, counts: Counts, pending: _Pending, lowest: dict[_Thread, int]
) -> list[_Thread]:
    """Return the threads that leave the loop, or begin another repetition."""
    min_count, max_count = loop.bounds
    outer = counts[:-1]
    count = counts[-1]
    if count < min_count:
        spend(1)  # a body that reads nothing comes straight back
        return [(loop.body, (*outer, count + 1), pending)]
    leaving = (loop.then, outer, pending)
    if max_count is None:
        return [leaving, (loop.body, counts, pending)]
    # A body that reads nothing would lead through every higher count.
    visit = (loop, outer, pending)
    if count > lowest.get(visit, count):
        return []
    lowest[visit] = count
    if count == max_count:
        return [leaving]
    return [leaving, (loop.body, (*outer, count + 1), pending)]


def _with_look_ahead(pending: _Pending, test: _State, wanted: bool) -> _Pending | None:
    """Add the test if it is undecided. Return None if it has failed."""
    has_matched = test == _MATCHED
    if test and not has_matched:
        return pending | {(test, wanted)}
    return pending if has_matched == wanted else None


def _merged(edges: _Edges) -> _Edges:
    """Merge the edges that have the same target, and drop those to the dead state."""
    by_target: dict[_State, Classes] = {}
    for classes, target in edges:
        if target:
            by_target[target] = by_target.get(target, 0) | classes
    return [(classes, target) for target, classes in by_target.items()]
