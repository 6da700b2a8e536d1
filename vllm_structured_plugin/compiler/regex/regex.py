"""Compile a regex, look-around included, into an automaton.

With `fullmatch`, the regex must match all of a text, as in a `regex` constraint. Without it, the
regex may match anywhere, as a schema's `pattern` does.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import automata, expressions, lengths, nfa, sizes, syntax
from vllm_structured_plugin.compiler.regex.automata import Automaton, Dfa
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.expressions import Expression
from vllm_structured_plugin.compiler.regex.subsets import Subsets, TooManyStatesError

# A DFA is given up when it has more states than these allow together.
_STATES_FOR_ANY_REGEX = 300
_STATES_PER_SET = 1.5  # for each character or class of the regex, with its repeats written out
_STATES_FOR_LOWER_BOUNDS = 25_000  # at most; enough for a limit of 100 to 200 words
_MAX_UNROLLED_SIZE = 4000  # characters and classes; an automaton for so many takes a quarter second
# In a DFA each character of a run has a mask of its own. In a loop, those far from its end share.
_WIDE_RUN = 200
# In loops, an ambiguous repeat has a thread for each count short of its lower bound.
_SLOW_LOWER_BOUND = 25
_MAX_AMBIGUOUS_LOWER_BOUND = 150


class Language(NamedTuple):
    """A language has the texts that the automaton accepts, within bounds on their length."""

    automaton: Automaton
    min_length: int = 0
    max_length: int | None = None

    def is_empty(self) -> bool:
        """Return whether it has no text. The lower bound must be built into the automaton."""
        assert self.min_length == 0
        return not self.automaton.has_path(self.max_length)

    def holds(self, text: str) -> bool:
        if len(text) < self.min_length:
            return False
        if self.max_length is not None and len(text) > self.max_length:
            return False
        return self.automaton is automata.EVERYTHING or automata.matches(self.automaton, text)


@cached(automata.CACHE_BYTES)
def automaton(pattern: str, dialect: Dialect, *, fullmatch: bool) -> Dfa:
    """Return a DFA for the pattern, however large that is."""
    return Subsets(nfa.build(syntax.parse(pattern), dialect, fullmatch=fullmatch)).deterministic()


@cached(automata.CACHE_BYTES)
def language(
    pattern: str, dialect: Dialect, *, fullmatch: bool, within: int | None = None
) -> Language:
    """Return the pattern's texts up to the length `within`, kept small in two ways.

    `^[a-z]{1,500}$` is one node and a length, not 500 nodes. And where a DFA would explode, as
    that of `[ab]*a[ab]{30}` does, the automaton is left non-deterministic.
    """
    regex, min_length, max_length = _lifted(pattern, dialect, fullmatch=fullmatch, within=within)
    graph: Automaton | None = _small_dfa(pattern, dialect, fullmatch=fullmatch, within=within)
    if graph is None:
        graph = Subsets(nfa.build(regex, dialect, fullmatch=fullmatch)).non_deterministic()
    return Language(graph, min_length, max_length)


@cached(automata.CACHE_BYTES)
def expression(
    pattern: str, dialect: Dialect, *, fullmatch: bool, excluded: CharSet = ()
) -> Expression | None:
    """Return an expression to run as loops, for the texts that have no `excluded` character.

    Return None if the automaton is small and so serves better, or if only an automaton will do.
    """
    small_dfa = partial(_small_dfa, pattern, dialect, fullmatch=fullmatch, within=None)
    regex = _lifted(pattern, dialect, fullmatch=fullmatch, within=None).rest
    is_small = sizes.unrolled_size(regex.items) <= _MAX_UNROLLED_SIZE
    # Cheaper masks are no reason to leave characters out.
    prefers_loops = not excluded and sizes.widest_run(regex.items) >= _WIDE_RUN
    if is_small and not prefers_loops and small_dfa() is not None:
        return None
    parsed = syntax.parse(pattern)
    found = expressions.of_regex(parsed, dialect, fullmatch=fullmatch, excluded=excluded)
    if found is None or is_small or not expressions.counts_ambiguously(found, _SLOW_LOWER_BOUND):
        return found
    try:
        has_dfa = small_dfa() is not None
    except RefusalError:
        if expressions.counts_ambiguously(found, _MAX_AMBIGUOUS_LOWER_BOUND):
            raise  # which is better than to admit it, and end it at the work limit
        return found
    return None if has_dfa else found


@cached(automata.CACHE_BYTES)
def _lifted(
    pattern: str, dialect: Dialect, *, fullmatch: bool, within: int | None
) -> lengths.Lifted:
    lifted = lengths.lifted(syntax.parse(pattern), fullmatch=fullmatch, within=within)
    if dialect is Dialect.EITHER and lifted.max_length is not None:
        # Lifting may lose a last optional character, and the line end that Python's $ lets follow.
        return lifted._replace(max_length=lifted.max_length + 2)
    return lifted


@cached(automata.CACHE_BYTES)
def _small_dfa(
    pattern: str, dialect: Dialect, *, fullmatch: bool, within: int | None
) -> Dfa | None:
    regex = _lifted(pattern, dialect, fullmatch=fullmatch, within=within).rest
    size = min(sizes.unrolled_size(regex.items), sys.maxsize)  # nested counts can overflow a float
    max_states = _STATES_FOR_ANY_REGEX + _STATES_PER_SET * size
    for_lower_bounds = sizes.ranges_of_counts(regex.items)
    with suppress(TooManyStatesError):
        exact = Subsets(nfa.build(regex, dialect, fullmatch=fullmatch))
        return exact.deterministic(max_states + min(for_lower_bounds, _STATES_FOR_LOWER_BOUNDS))
    if for_lower_bounds <= _STATES_FOR_LOWER_BOUNDS or dialect is Dialect.EITHER:
        return None
    # No other way would do either: the mask table would have a thread for each count.
    with suppress(TooManyStatesError):
        nodes = nfa.build(regex, dialect, fullmatch=fullmatch, prefers_low_counts=True)
        narrowed = Subsets(nodes).deterministic(max_states)
        if narrowed.has_path():
            return narrowed
    return None
