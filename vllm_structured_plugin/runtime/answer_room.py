"""How much of a token budget reasoning must leave to the answer."""

from __future__ import annotations

from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.filters.unique.configurations import Follower
from vllm_structured_plugin.runtime.filters.unique.witnesses import Search
from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.table import Table

_MAX_STATES = 300  # of answers that are worth measuring; it also bounds the recursion
_MIN_REASONING = 8  # in tokens: some parsers have to see their opener


def tokens_to_keep(share: float, budget: int, closer: int, shortest: int, longest: int) -> int:
    """All in tokens. `closer` ends reasoning, and the last two are answers."""
    wanted = min(int(share * budget), longest, budget - closer - _MIN_REASONING)
    return max(wanted, shortest)


def longest_output(table: Table, start: StateId) -> int:
    """That an answer has use for, with its stop token. UNLIMITED unless all answers are small."""
    search = Search(table, Follower(table))
    longest: dict[StateId, int] = {}  # in bytes, without optional white space

    def measure(state: StateId) -> int:
        if state in longest or len(longest) == _MAX_STATES:
            return longest.get(state, UNLIMITED)
        longest[state] = UNLIMITED  # for a path that comes back here
        targets = {table.step(state, byte) for byte in search.next_bytes(state).in_order}
        most = 0
        for target in sorted(targets - {DEAD}):
            most = max(most, 1 + measure(target))
            if most >= UNLIMITED:
                break
        longest[state] = most
        return most

    # At worst each byte is a token, and as many again go to white space.
    return min(2 * measure(start) + 1, UNLIMITED)
