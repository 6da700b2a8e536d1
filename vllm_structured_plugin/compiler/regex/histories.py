"""Track what the long look-behinds of a regex have seen of the text so far.

Each has a DFA for the texts that end in a match of it, and a *history* is a node of each.
"""

from __future__ import annotations

from typing import TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex.alphabet import Alphabet, Classes
from vllm_structured_plugin.compiler.regex.automata import Dfa
from vllm_structured_plugin.compiler.regex.graph import START

History: TypeAlias = tuple[int, ...]

_NEVER = -1  # the node of a look-behind that can no longer match, as one with a ^ soon cannot


class Histories:
    def __init__(self, automata: list[Dfa], alphabet: Alphabet) -> None:
        self.start: History = (START,) * len(automata)
        self._automata = automata
        self._alphabet = alphabet
        self._known: dict[History, list[tuple[Classes, History]]] = {}

    def has_match(self, history: History, index: int) -> bool:
        return history[index] != _NEVER and self._automata[index].accepting[history[index]]

    def moves(self, history: History) -> list[tuple[Classes, History]]:
        """Return the history after each character."""
        if history not in self._known:
            moves: list[tuple[Classes, History]] = [(self._alphabet.everything, ())]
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
        edges = []
        others = self._alphabet.everything
        for chars, target in () if node == _NEVER else automaton.edges[node]:
            edges.append((self._alphabet.classes(chars), target))
            others &= ~self._alphabet.classes(chars)
        return [*edges, (others, _NEVER)]
