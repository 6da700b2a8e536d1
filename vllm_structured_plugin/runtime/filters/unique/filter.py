"""Narrows one request's row, so that no entry repeats and the output can still end."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.runtime.batch.mirror import RequestRows
from vllm_structured_plugin.runtime.filters.unique.candidates import Suspects
from vllm_structured_plugin.runtime.filters.unique.configurations import Follower, Place, Risk
from vllm_structured_plugin.runtime.filters.unique.witnesses import Escape, Search, Wanted
from vllm_structured_plugin.runtime.matcher import PADDING
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit
from vllm_structured_plugin.runtime.table.kernels.steering import has_budget
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.token_trie import Ban, Branch

# Of a budget, kept in hand within a scope. The table expects a free string to close at once, but
# it may need two more characters to be new, and those split the token that would have closed it.
_RESERVE = 3


@dataclass(slots=True)
class Narrowing:
    """How a row differs from the one that the table has for the state and the tokens left."""

    tokens_left: int  # if this is lower, the row is steered sooner
    bans: list[Ban] = field(default_factory=list)
    is_steered: bool = False  # whether the budget is a reason


class Watcher:
    """Shared by a table's requests. It holds ids, so it lasts until the table is cleared."""

    def __init__(self, table: Table) -> None:
        self.follower = Follower(table)
        self._table = table
        self._branches = token_trie.of(table.vocabulary)
        self._search = Search(table, self.follower)
        self._suspects = Suspects(table, self.follower, self._search)

    @staticmethod
    def of(table: Table) -> Watcher:
        return table.companion(Watcher)

    def refuel(self) -> None:
        """For one request's rows in a step. When the fuel runs out, TooComplexError is raised."""
        self._search.fuel = self._table.fuel

    @property
    def fuel_spent(self) -> int:
        return self._table.fuel - self._search.fuel

    def narrow(
        self, place: Place, tokens_left: int, rows: RequestRows, first_fed: int, first_masked: int
    ) -> None:
        """All of a request's rows. The last two arguments are as in the table's plan."""
        self.refuel()
        has_left_table = False  # whether the table's rows are no longer those of the place
        for position, draft in rows.walk():
            if position >= first_masked:
                left = tokens_left - position
                narrowing = self.narrowing(place, left)
                has_left_table |= narrowing is not None and has_budget(left)
                if has_left_table:
                    steered_to = narrowing.tokens_left if narrowing else left
                    self._table.write_mask(place[0], steered_to, rows.overwrite(position))
                if narrowing:
                    self.apply(narrowing, place, rows.edit(position))
            if position >= first_fed and draft != PADDING:
                onward = self.follower.after_token(place, draft)
                if onward is None:
                    break
                # A repeat may have ended some of the threads, though not all.
                has_left_table |= onward[0] != self._table.advance(place[0], draft)
                place = onward
        rows.allow_all_from(position + 1)

    def narrowing(self, place: Place, tokens_left: int) -> Narrowing | None:
        """None if the table's row is right as it is."""
        state, _, scopes = place
        is_limited = has_budget(tokens_left)
        suspects = self._suspects.crossing(place, has_budget=is_limited)
        risks = []  # those under which any token may be a suspect
        for risk in self.follower.risks(place):
            closers = self._suspects.closing(state, risk, has_budget=is_limited)
            if closers is None:
                risks.append(risk)
            else:
                suspects += closers
        is_short = is_limited and scopes and self._table.is_steered(state, tokens_left - _RESERVE)
        if not (suspects or risks or is_short):
            return None

        found = Narrowing(tokens_left)
        for branch in suspects:
            self._try(branch, place, None, found)
        if risks:
            self._try(self._branches.root, place, risks, found)
        if is_short:
            found.tokens_left -= _RESERVE
            found.is_steered = True
        return found if found.bans or is_short else None

    def apply(self, narrowing: Narrowing, place: Place, bitmask: Bitmask) -> None:
        """To the table's row for `narrowing.tokens_left`."""
        for ban in narrowing.bans:
            ban.apply(bitmask)
        if has_budget(narrowing.tokens_left) and not bitmask.any():
            # The table's shortest way was a repeat, so take ours.
            for token in self._branches.spell(self._search.way_out(place))[:1]:
                set_bit(bitmask, token, True)

    def _try(self, root: Branch, start: Place, risks: list[Risk] | None, found: Narrowing) -> None:
        """Ban the tokens of the trie that are stuck. With `risks`, look only where those last."""
        is_limited = has_budget(found.tokens_left)
        wanted = Wanted.ANY if is_limited else Wanted.PROOF
        is_exhaustive = risks is None
        # Each has the table's own state too, which keeps the threads that a repeat has ended.
        pending = [(root, start, start[0], risks, Escape(b"", start[0]))]
        while pending:
            parent, source, unaware, risks, known = pending.pop()
            if not parent.children:
                continue
            readable, gap, _ = self._search.next_bytes(unaware)
            for byte in _worth_trying(readable.intersection(parent.children), risks):
                branch = parent.children[byte]
                place = self._search.step(source, byte)
                left = [] if place is None else list(self.follower.risks(place))
                escape: Escape | None
                if left and known.text and known.text[0] == byte:
                    escape = Escape(known.text[1:], known.state)
                else:
                    escape = place and self._search.escape(place, left, wanted)
                if not place or not escape:
                    found.bans.append(branch.ban_of_all)
                    continue
                target = self._table.step(unaware, byte)
                if byte in gap:  # hundreds of tokens differ only in their white space
                    branch = branch.past_blanks
                if is_limited and branch.own_tokens and not self._fits(place, escape, found):
                    found.bans.append(branch.ban_of_own)
                    found.is_steered = True
                if byte in gap:
                    place, target = source, unaware
                if is_exhaustive or target != place[0]:
                    pending.append((branch, place, target, None, escape))
                elif left:
                    pending.append((branch, place, target, left, escape))

    def _fits(self, place: Place, escape: Escape, found: Narrowing) -> bool:
        """After one more token. The shortest escape is dear, so it is found only if it matters."""
        if 2 * self._tokens_needed(escape) + _RESERVE < found.tokens_left:
            return True
        shortest = self._search.escape(place, list(self.follower.risks(place)), Wanted.SHORTEST)
        return self._tokens_needed(shortest or escape) < found.tokens_left

    def _tokens_needed(self, escape: Escape) -> int:
        return len(self._branches.spell(escape.text)) + self._table.tokens_needed(escape.state)


def _worth_trying(candidates: frozenset[int], risks: list[Risk] | None) -> list[int]:
    """Those of the bytes that may keep one of the risks alive."""
    if risks is None or len(candidates) == 1:
        return sorted(candidates)
    risky: set[int] = set()
    for _, notation, seen, (spelling, known) in risks:
        if known != entries.GROWING:
            return sorted(candidates)
        risky.update(entries.SPECIAL[notation], seen.bytes_after(spelling))
    return sorted(candidates & risky)
