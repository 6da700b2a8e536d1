"""Compiles a regex, look-ahead included, into an automaton.

With `whole`, the regex must match all of a text, as in a `regex` constraint. Without, it may match
anywhere, as a schema's `pattern` does.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from vllm_structured_plugin.meter import cached
from vllm_structured_plugin.regular import automata, nfa, syntax, tree
from vllm_structured_plugin.regular.automata import Automaton, Dfa
from vllm_structured_plugin.regular.dialect import Dialect, single_character
from vllm_structured_plugin.regular.subsets import Subsets, TooManyStatesError

# A DFA is given up when it has more states than these two allow together.
_STATES_FOR_ANY_REGEX = 300
_STATES_PER_SET = 1.5  # for each character or class of the regex, with its repeats written out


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
    regex = syntax.parse(pattern)
    has_caret = regex.items[:1] == (tree.Start(),)
    is_anchored = (has_caret or whole) and not regex.flags & re.MULTILINE
    if not is_anchored:
        return Language(_small_automaton(regex, dialect, whole=whole))

    caret = regex.items[:1] if has_caret else ()
    items = regex.items[len(caret) :]
    if run := _as_run(items, regex.flags, dialect, must_reach_end=whole):
        return run

    # People bound the length of a longer pattern like this: ^(?=.{1,253}$)...
    match items:
        case (tree.LookAround(body, is_ahead=True, wanted=True), *rest):
            if run := _as_run(body, regex.flags, dialect, must_reach_end=False):
                without = regex._replace(items=(*caret, *rest))
                matching = _small_automaton(without, dialect, whole=whole)
                return run._replace(automaton=automata.intersect(matching, run.automaton))
    return Language(_small_automaton(regex, dialect, whole=whole))


def _small_automaton(regex: tree.Regex, dialect: Dialect, *, whole: bool) -> Automaton:
    nodes = nfa.build(regex, dialect, whole=whole)
    subsets = Subsets(nodes)
    try:
        return subsets.deterministic(_STATES_FOR_ANY_REGEX + _STATES_PER_SET * len(nodes.sets))
    except TooManyStatesError:
        return subsets.non_deterministic()


def _as_run(
    items: tree.Items, flags: int, dialect: Dialect, *, must_reach_end: bool
) -> Language | None:
    """The items' language, if they are one repeated class that goes to the end of the text."""
    if items[-1:] == (tree.End(),):
        items = items[:-1]
    elif not must_reach_end:
        return None
    match items:
        case (tree.Repeat((repeated,), least, most, is_greedy=True),):
            if chars := single_character(repeated, flags, dialect):
                return Language(automata.repeating(chars), least, most)
    return None
