"""Extends the automaton ahead of an output, the likeliest nodes first.

It is Dijkstra's search. The likely byte costs 1, and any other is a detour that costs more.
"""

from __future__ import annotations

import heapq

from vllm_structured_plugin.device.drafting.records import NOWHERE
from vllm_structured_plugin.drafts.automaton import DraftAutomaton, Node
from vllm_structured_plugin.drafts.first_sets import QUOTE, ByteClass
from vllm_structured_plugin.drafts.guesser import Guesser, enters_value
from vllm_structured_plugin.program import instructions as op

_BYTES_PER_TOKEN = 4
_DATA_DETOUR = 8  # such as another value of an enum, after which the ways soon meet
_SYNTAX_DETOUR = 16  # such as another key, after which they may never; times the choices
_MAX_DETOUR = 64
_MAX_VISITS = 400  # in one search
_FUEL_PER_VISIT = 350
_WHOLE = 10**9  # the reach of a search that has come to the end of every way


class Explorer:
    def __init__(self, automaton: DraftAutomaton, guesser: Guesser, draft_count: int) -> None:
        self._automaton = automaton
        self._guesser = guesser
        # The device walks a step's tokens, which are at most the drafts and one, and then new ones.
        self._horizon = _BYTES_PER_TOKEN * (2 * draft_count + 1)

    def is_due(self, start: Node) -> bool:
        return start.reach < self._horizon and not start.is_searched

    def explore(self, start: Node, fuel_limit: int) -> None:
        """Search until the walker has spent `fuel_limit`. Another call goes on from there."""
        walker = self._automaton.walker
        by_address = self._automaton.by_address
        limit = self._horizon * 3 // 2  # so that the next few steps need no search
        costs: dict[int, int] = {}  # by address
        queue = [(0, start.address)]
        reach = _WHOLE
        while queue:
            cost, address = heapq.heappop(queue)
            if address in costs:
                continue
            is_done = cost >= limit or len(costs) == _MAX_VISITS
            if is_done or walker.fuel_spent >= fuel_limit:
                start.is_searched = is_done
                reach = cost
                break
            costs[address] = cost
            walker.spend(_FUEL_PER_VISIT)
            node = by_address[address]
            if node.reach < _WHOLE // 2:
                for more, target in self._ways_from(node):
                    if target not in costs:
                        heapq.heappush(queue, (cost + more, target))
        for address, cost in costs.items():
            node = by_address[address]
            node.reach = max(node.reach, reach - cost)

    def _ways_from(self, node: Node) -> tuple[tuple[int, int], ...]:
        if not node.is_guessed:
            self._guesser.guess(node)
        if node.ways is None:
            node.ways = self._add_edges(node)
        if node.after_guess != NOWHERE:  # it may have been learnt
            return (*node.ways, (_BYTES_PER_TOKEN, node.after_guess))
        return node.ways

    def _add_edges(self, node: Node) -> tuple[tuple[int, int], ...]:
        members = node.first.classes.members
        if len(members) == 1 and node.first.is_forced and node.targets:
            (target,) = node.targets.values()
            if self._automaton.by_address[target].is_guessed:
                return ((1, target),)  # within a key, where the guesser has left nothing to do
        ways = []
        for index, byte_class in enumerate(members):
            if not byte_class.stays:
                ways += self._add_edge(node, index, byte_class)
        return tuple(ways)

    def _add_edge(self, node: Node, index: int, byte_class: ByteClass) -> list[tuple[int, int]]:
        """Add a class's edge, after the likely white space. Return the costs and targets."""
        text = self._automaton.gap_before(node, byte_class.low) + bytes([byte_class.low])
        path = self._automaton.path(node, text)
        if path is None:
            return []
        for done, target in enumerate(path[1:], 1):
            is_new_text = byte_class.low < byte_class.high or enters_value(node, target)
            if not (target.is_guessed or is_new_text):
                target.token_prefix = node.token_prefix + text[:done]
        cost = _cost(node, byte_class)
        if len(text) == 1:
            return [(cost, path[1].address)]
        # An output that leaves the white space out is still followed, if in the wrong spacing.
        self._automaton.set_edge(node, index, path[-1].address)
        return [(cost, path[1].address), (cost + 1, path[-1].address)]


def _cost(node: Node, byte_class: ByteClass) -> int:
    likeliest = node.first.byte
    if likeliest is not None and byte_class.low <= likeliest <= byte_class.high:
        return 1
    if byte_class.role != op.SYNTAX:
        return _DATA_DETOUR
    if node.first.classes.is_text and byte_class.low == QUOTE:
        return _MAX_DETOUR  # it closes a key that the schema does not name
    # The more there are, the less likely is each.
    members = node.first.classes.members
    choices = sum(other.role == op.SYNTAX and not other.is_whitespace for other in members)
    return min(_SYNTAX_DETOUR * choices, _MAX_DETOUR)
