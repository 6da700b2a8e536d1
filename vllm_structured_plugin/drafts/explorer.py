"""Extends the map ahead of an output, the likeliest nodes first.

It is Dijkstra's search. The likely byte costs 1, and any other is a *detour* that costs more.
"""

from __future__ import annotations

import heapq

from vllm_structured_plugin.device.drafting.records import NOWHERE
from vllm_structured_plugin.drafts.automaton import DraftAutomaton, Node
from vllm_structured_plugin.drafts.first_sets import QUOTE, Span
from vllm_structured_plugin.drafts.forecast import Forecaster, enters_value
from vllm_structured_plugin.program import instructions as op

_BYTES_PER_TOKEN = 4
_DATA_DETOUR = 8  # such as another value of an enum, after which the ways soon meet
_SYNTAX_DETOUR = 16  # such as another key, after which they may never; times the options
_MAX_DETOUR = 64
_MAX_VISITS = 400  # in one search
_FUEL_PER_VISIT = 350
_WHOLE = 10**9  # the reach of a search that has come to the end of every way


class Explorer:
    def __init__(self, nodes: DraftAutomaton, forecaster: Forecaster, draft_count: int) -> None:
        self._nodes = nodes
        self._forecaster = forecaster
        # The device walks a step's tokens, which are at most the drafts and one, and then new ones.
        self._horizon = _BYTES_PER_TOKEN * (2 * draft_count + 1)

    def is_due(self, start: Node) -> bool:
        return start.reach < self._horizon and not start.is_searched

    def explore(self, start: Node, fuel_limit: int) -> None:
        """Stops when `fuel_spent` reaches the limit. It can be called again to go on."""
        outlooks = self._nodes.outlooks
        by_address = self._nodes.by_address
        limit = self._horizon * 3 // 2  # so that the next few steps need no search
        costs: dict[int, int] = {}  # by address
        queue = [(0, start.address)]
        reach = _WHOLE
        while queue:
            cost, address = heapq.heappop(queue)
            if address in costs:
                continue
            is_done = cost >= limit or len(costs) == _MAX_VISITS
            if is_done or outlooks.fuel_spent >= fuel_limit:
                start.is_searched = is_done
                reach = cost
                break
            costs[address] = cost
            outlooks.fuel_spent += _FUEL_PER_VISIT
            node = by_address[address]
            if node.reach < _WHOLE // 2:
                for more, target in self._ways_from(node):
                    if target not in costs:
                        heapq.heappush(queue, (cost + more, target))
        for address, cost in costs.items():
            node = by_address[address]
            node.reach = max(node.reach, reach - cost)

    def _ways_from(self, node: Node) -> tuple[tuple[int, int], ...]:
        if not node.is_forecast:
            self._forecaster.forecast(node)
        if node.ways is None:
            node.ways = self._draw_all(node)
        if node.after_guess != NOWHERE:  # it may have been learnt
            return (*node.ways, (_BYTES_PER_TOKEN, node.after_guess))
        return node.ways

    def _draw_all(self, node: Node) -> tuple[tuple[int, int], ...]:
        spans = node.outlook.options.spans
        if len(spans) == 1 and node.outlook.is_forced and node.targets:
            (target,) = node.targets.values()
            if self._nodes.by_address[target].is_forecast:
                return ((1, target),)  # within a key, where the forecast has left nothing to do
        ways = []
        for index, span in enumerate(spans):
            if not span.stays:
                ways += self._draw(node, index, span)
        return tuple(ways)

    def _draw(self, node: Node, index: int, span: Span) -> list[tuple[int, int]]:
        """The edge of one span, and the white space that is likely before it. Gives those ways."""
        text = self._nodes.gap_before(node, span.low) + bytes([span.low])
        path = self._nodes.path(node, text)
        if path is None:
            return []
        for done, target in enumerate(path[1:], 1):
            is_new_text = span.low < span.high or enters_value(node, target)
            if not (target.is_forecast or is_new_text):
                target.lead = node.lead + text[:done]
        cost = _cost(node, span)
        if len(text) == 1:
            return [(cost, path[1].address)]
        # An output that leaves the white space out is still followed, if in the wrong spacing.
        self._nodes.draw_edge(node, index, path[-1].address)
        return [(cost, path[1].address), (cost + 1, path[-1].address)]


def _cost(node: Node, span: Span) -> int:
    likeliest = node.outlook.byte
    if likeliest is not None and span.low <= likeliest <= span.high:
        return 1
    if span.role != op.SYNTAX:
        return _DATA_DETOUR
    if node.outlook.options.is_text and span.low == QUOTE:  # a key that the schema does not name
        return _MAX_DETOUR
    # The more there are, the less likely is each.
    spans = node.outlook.options.spans
    options = sum(other.role == op.SYNTAX and not other.is_blank for other in spans)
    return min(_SYNTAX_DETOUR * options, _MAX_DETOUR)
