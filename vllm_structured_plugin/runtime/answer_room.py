"""Decides how much of a token budget reasoning must leave to the answer."""

from __future__ import annotations

from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.table import DEAD, StateId, Table

_MAX_STATES = 300  # of answers that are worth measuring; it also bounds the recursion
_MIN_REASONING = 8  # in tokens: some parsers have to see their opener


def tokens_to_keep(share: float, budget: int, closer: int, shortest: int, longest: int) -> int:
    """Each count is in tokens. `closer` ends reasoning, and the last two are valid answers."""
    wanted = min(int(share * budget), longest, budget - closer - _MIN_REASONING)
    return max(wanted, shortest)


def longest_output(table: Table, start: StateId) -> int:
    """Return the most tokens that a valid output can need, or UNLIMITED unless all are short."""
    longest: dict[StateId, int] = {}  # in bytes, without optional white space

    def measure(state: StateId) -> int:
        if state in longest or len(longest) == _MAX_STATES:
            return longest.get(state, UNLIMITED)
        longest[state] = UNLIMITED  # for a path that comes back here
        if table.named_tokens(state):
            return UNLIMITED
        view = table.views[state]
        targets = {table.step(state, byte) for byte in view.readable - view.whitespace}
        length = 0
        for target in sorted(targets - {DEAD}):
            length = max(length, 1 + measure(target))
            if length >= UNLIMITED:
                break
        longest[state] = length
        return length

    # At worst each byte is a token, and as many again go to white space.
    return min(2 * measure(start) + 1, UNLIMITED)
