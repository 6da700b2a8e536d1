"""Narrows one request's row, so that no entry repeats and the output can still end."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.filters.chain import Narrowing, Row
from vllm_structured_plugin.runtime.filters.unique.candidates import Candidates
from vllm_structured_plugin.runtime.filters.unique.configurations import (
    Collision,
    Configuration,
    Transitions,
)
from vllm_structured_plugin.runtime.filters.unique.witnesses import Wanted, Witness, WitnessSearch
from vllm_structured_plugin.runtime.table import Table, Walker, has_budget
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit
from vllm_structured_plugin.runtime.table.token_trie import TokenSet, TrieNode

# These tokens of a budget are held in reserve within a scope. The table expects a free string to
# close at once, but it may need two more characters to be new, and those split its closing token.
_RESERVE = 3


@dataclass(slots=True)
class Difference:
    """How a row differs from the one that the table has for the state and the tokens left."""

    tokens_left: int  # if this is lower, the row is steered sooner
    forbidden: list[TokenSet] = field(default_factory=list)
    is_steered: bool = False  # whether the budget is a reason


class UniquenessFilter:
    """All requests of a table share it, and with it what it has found out about their states."""

    def __init__(self, table: Table) -> None:
        self.walker = Walker(table)
        self.transitions = Transitions(table)
        self._table = table
        self._search = WitnessSearch(self.walker, self.transitions)
        self._candidates = Candidates(table, self.transitions, self._search)

    def narrow(self, config: Configuration, tokens_left: int, row: Row) -> Narrowing:
        """Filter the rows of an output that has come to this configuration."""
        self._refuel()
        is_off_table = False  # whether the table's rows are no longer those of the configuration
        while True:
            left = tokens_left - row.position
            difference = self._difference(config, left) if row.is_masked else None
            is_off_table |= difference is not None and has_budget(left)
            if is_off_table and row.is_masked:
                steered_to = difference.tokens_left if difference else left
                self._table.write_mask(config[0], steered_to, row.overwrite())
            if difference:
                self._apply(difference, config, row.edit())

            draft = yield
            if row.follows_fed_draft:
                onward = self.transitions.after_token(config, draft)
                if onward is None:
                    row.is_given_up = True
                    return
                # A repeat may have ended some of the threads, though not all.
                is_off_table |= onward[0] != self._table.advance(config[0], draft)
                config = onward

    def is_steered(self, config: Configuration, tokens_left: int) -> bool:
        self._refuel()
        difference = self._difference(config, tokens_left)
        return difference is not None and difference.is_steered

    def _refuel(self) -> None:
        self.walker.fuel_limit = self.walker.fuel_spent + self._table.fuel

    def _difference(self, config: Configuration, tokens_left: int) -> Difference | None:
        """Return None if the table's row is right as it is."""
        state, _, scopes = config
        is_limited = has_budget(tokens_left)
        candidates = self._candidates.crossing(config, has_budget=is_limited)
        collisions = []  # those under which any token may be a candidate
        for collision in self.transitions.collisions(config):
            closers = self._candidates.closing(state, collision, has_budget=is_limited)
            if closers is None:
                collisions.append(collision)
            else:
                candidates += closers
        is_short = is_limited and scopes and self._table.is_steered(state, tokens_left - _RESERVE)
        if not (candidates or collisions or is_short):
            return None

        found = Difference(tokens_left)
        for node in candidates:
            self._try(node, config, None, found)
        if collisions:
            self._try(self._table.trie.root, config, collisions, found)
        if is_short:
            found.tokens_left -= _RESERVE
            found.is_steered = True
        return found if found.forbidden or is_short else None

    def _apply(self, difference: Difference, config: Configuration, bitmask: Bitmask) -> None:
        for tokens in difference.forbidden:
            tokens.forbid(bitmask)
        if has_budget(difference.tokens_left) and not bitmask.any():
            # The table's shortest way was a repeat, so take ours.
            for token in self._table.trie.spell(self._search.way_out(config))[:1]:
                set_bit(bitmask, token, True)

    def _try(
        self,
        root: TrieNode,
        start: Configuration,
        collisions: list[Collision] | None,
        found: Difference,
    ) -> None:
        """Forbid the trie's dead ends. With `collisions`, look only as far as those last."""
        is_limited = has_budget(found.tokens_left)
        wanted = Wanted.ANY if is_limited else Wanted.PROOF
        is_exhaustive = collisions is None
        # Each has the table's own state too, which keeps the threads that a repeat has ended.
        pending = [(root, start, start[0], collisions, Witness(b"", start[0]))]
        while pending:
            parent, source, table_state, collisions, known = pending.pop()
            if not parent.children:
                continue
            view = self.walker.view(table_state)
            for byte in _worth_trying(view.readable.intersection(parent.children), collisions):
                node = parent.children[byte]
                config = self._search.step(source, byte)
                left = [] if config is None else list(self.transitions.collisions(config))
                witness: Witness | None
                if left and known.text and known.text[0] == byte:
                    witness = Witness(known.text[1:], known.state)
                else:
                    witness = config and self._search.witness(config, left, wanted)
                if not config or not witness:
                    found.forbidden.append(node.all_tokens)
                    continue
                target = self._table.step(table_state, byte)
                if byte in view.whitespace:  # hundreds of tokens differ only in their white space
                    node = node.after_whitespace
                if is_limited and node.own_tokens and not self._fits(config, witness, found):
                    found.forbidden.append(node.own_token_set)
                    found.is_steered = True
                if byte in view.whitespace:
                    config, target = source, table_state
                if is_exhaustive or target != config[0]:
                    pending.append((node, config, target, None, witness))
                elif left:
                    pending.append((node, config, target, left, witness))

    def _fits(self, config: Configuration, witness: Witness, found: Difference) -> bool:
        """Return whether the output can end within its budget after one more token."""
        # The shortest witness is costly, so it is found only if it matters.
        if 2 * self._tokens_needed(witness) + _RESERVE < found.tokens_left:
            return True
        shortest = self._search.witness(
            config, list(self.transitions.collisions(config)), Wanted.SHORTEST
        )
        return self._tokens_needed(shortest or witness) < found.tokens_left

    def _tokens_needed(self, witness: Witness) -> int:
        return len(self._table.trie.spell(witness.text)) + self._table.tokens_needed(witness.state)


def _worth_trying(candidates: frozenset[int], collisions: list[Collision] | None) -> list[int]:
    """Return those of the bytes after which one of the entries may still collide."""
    if collisions is None or len(candidates) == 1:
        return sorted(candidates)
    colliding: set[int] = set()
    for _, notation, seen, (spelling, known) in collisions:
        if known != entries.GROWING:
            return sorted(candidates)
        colliding.update(entries.SPECIAL[notation], seen.bytes_after(spelling))
    return sorted(candidates & colliding)
