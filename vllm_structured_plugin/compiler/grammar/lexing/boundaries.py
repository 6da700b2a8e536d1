"""Decide, for each terminal and each ending that can come before it, what may be written there.

No choice may lead into a dead end. So ignored text may stand before a terminal only if that can
still follow. And where no text at all lets a terminal follow the longest match of the one before,
as in `/.+/ "."`, that one may end early.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar.lexing.endings import NO_DEMAND, Endings, Variant
from vllm_structured_plugin.compiler.grammar.lexing.neighbours import Names, Neighbours
from vllm_structured_plugin.compiler.grammar.lexing.terminals import Terminal
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.charset import CharSet

# These stand in the grammar as terminals that have no text.
TEXT_START = "the start of the text"
TEXT_END = "the end of the text"

_NO_TEXT = Variant((), frozenset({NO_DEMAND}), is_whole=True)
_NAMES_PER_UNIT = 4


class Boundaries:
    def __init__(
        self, terminals: Mapping[str, Terminal], ignored: Sequence[str], neighbours: Neighbours
    ) -> None:
        self._terminals = terminals
        self._ignored = ignored
        self._neighbours = neighbours
        self._endings = Endings(terminals.values())
        self._known_variants: dict[tuple[str, int], Variant | None] = {}
        self._known_ahead: dict[Names, CharSet] = {}
        self._known_gaps: dict[int, dict[int, int]] = {}
        # For each terminal, by the ending right before it. None rules it out there.
        self.variants: dict[str, dict[int, Variant | None]] = {}
        self.barred: dict[str, None] = {}  # the terminals that look-around keeps out of some place
        self._explore()

    def variant(self, name: str, ending: int) -> Variant | None:
        if name == TEXT_END:
            return _NO_TEXT if self._endings.all[ending].follows.may_end else None
        terminal = self._terminals[name]
        key = name, self._endings.comparable(terminal, ending)
        if key not in self._known_variants:
            is_ignored = name in self._ignored
            ahead = charset.ANY if is_ignored else self._ahead(name)
            found = self._endings.variant(terminal, key[1], ahead, is_ignored=is_ignored)
            self._known_variants[key] = found
        return self._known_variants[key]

    def gap_length(self, name: str, ending: int) -> float:
        """Return the fewest ignored characters that let the terminal follow the ending."""
        variants = self.variants[name]
        gaps = self.gaps(ending)
        return min((gaps[after] for after in gaps if variants.get(after)), default=math.inf)

    def gaps(self, ending: int) -> dict[int, int]:
        """Return the endings that ignored text leads to from this one, with its least length."""
        if ending not in self._known_gaps:
            lengths = {ending: 0}
            pending = [ending]
            while pending:
                before = pending.pop()
                for name in self._ignored:
                    for after, length in self.lengths(name, self.variant(name, before)).items():
                        spend(1)
                        if lengths[before] + length < lengths.get(after, math.inf):
                            lengths[after] = lengths[before] + length
                            pending.append(after)
            self._known_gaps[ending] = lengths
        return self._known_gaps[ending]

    def lengths(self, name: str, variant: Variant | None) -> dict[int, int]:
        """Return the fewest characters that lead to each of a variant's endings."""
        if variant is None:
            return {}
        if not variant.edges:
            return dict.fromkeys(variant.endings, self._terminals[name].min_length)
        return variant.lengths()

    def _ahead(self, name: str) -> CharSet:
        followers = self._neighbours.followers(name)
        if followers not in self._known_ahead:
            names = [*(followers - {TEXT_END}), *self._ignored]
            firsts = (self._terminals[follower].first for follower in names)
            self._known_ahead[followers] = charset.union(*firsts)
        return self._known_ahead[followers]

    def _explore(self) -> None:
        pending = [(NO_DEMAND, self._neighbours.followers(TEXT_START))]
        seen = set(pending)
        decided: set[tuple[str, int]] = set()
        while pending:
            ending, followers = pending.pop()
            spend(len(followers) // _NAMES_PER_UNIT)
            for name in sorted(followers):
                if (name, ending) in decided:
                    continue
                decided.add((name, ending))
                self._decide(name, ending)
                for after in sorted(self.endings_after(name, ending)):
                    step = after, self._neighbours.followers(name)
                    if step not in seen:
                        seen.add(step)
                        pending.append(step)

    def _decide(self, name: str, ending: int) -> None:
        variants = self.variants.setdefault(name, {})
        gaps = self.gaps(ending)
        for after in gaps:
            if after not in variants:
                variants[after] = self.variant(name, after)
        if not any(variants[after] for after in gaps):
            variants[ending] = self.variant(name, self._endings.lenient(ending))
            if variants[ending] is None:
                self.barred[name] = None

    def endings_after(self, name: str, ending: int) -> set[int]:
        """Return how the terminal may end, if it follows this ending with or without a gap."""
        if name == TEXT_START:
            return {NO_DEMAND}
        variants = self.variants.get(name, {})
        possible = filter(None, map(variants.get, self.gaps(ending)))
        return {after for variant in possible for after in variant.endings}
