"""Compiles a regex, look-ahead included, into an automaton.

With `whole`, the regex must match all of a text, as in a `regex` constraint. Without, it may match
anywhere, as a schema's `pattern` does.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.meter import cached
from vllm_structured_plugin.regular import automata, lengths, nfa, sizes, syntax, tree
from vllm_structured_plugin.regular.automata import Automaton, Dfa
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.subsets import Subsets, TooManyStatesError

# A DFA is given up when it has more states than these allow together.
_STATES_FOR_ANY_REGEX = 300
_STATES_PER_SET = 1.5  # for each character or class of the regex, with its repeats written out
_STATES_FOR_LOWER_BOUNDS = 25_000  # at most; enough for a limit of 150 to 300 words


class Language(NamedTuple):
    """The texts that the automaton accepts, if their length in characters is within the bounds."""

    automaton: Automaton
    shortest: int = 0
    longest: int | None = None

    def is_empty(self) -> bool:
        """Only for a language whose lower bound is built into its automaton."""
        assert self.shortest == 0
        return not self.automaton.has_path(self.longest)

    def holds(self, text: str) -> bool:
        if len(text) < self.shortest:
            return False
        if self.longest is not None and len(text) > self.longest:
            return False
        return self.automaton is automata.EVERYTHING or automata.matches(self.automaton, text)


@cached(automata.CACHE_BYTES)
def automaton(pattern: str, dialect: Dialect, *, whole: bool) -> Dfa:
    """The texts that the pattern matches, as a DFA, however large that is."""
    return Subsets(nfa.build(syntax.parse(pattern), dialect, whole=whole)).deterministic()


@cached(automata.CACHE_BYTES)
def language(pattern: str, dialect: Dialect, *, whole: bool) -> Language:
    """The same texts, kept small in two ways.

    `^[a-z]{1,500}$` is one node and a length, not 500 nodes. And where a DFA would explode, as
    that of `[ab]*a[ab]{30}` does, the automaton is left non-deterministic.
    """
    regex = lengths.lifted(syntax.parse(pattern), whole=whole)
    return Language(
        _small_automaton(regex.rest, dialect, whole=whole), regex.shortest, regex.longest
    )


def _small_automaton(regex: tree.Regex, dialect: Dialect, *, whole: bool) -> Automaton:
    subsets = Subsets(nfa.build(regex, dialect, whole=whole))
    most_states = _STATES_FOR_ANY_REGEX + _STATES_PER_SET * sizes.written_out(regex.items)
    most_states += min(sizes.ranges_of_counts(regex.items), _STATES_FOR_LOWER_BOUNDS)
    try:
        return subsets.deterministic(most_states)
    except TooManyStatesError:
        return subsets.non_deterministic()
