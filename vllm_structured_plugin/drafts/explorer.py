"""Extends the map ahead of an output, the likeliest places first.

It is Dijkstra's search. The likely byte costs 1, and any other is a *detour* that costs more.
"""

from __future__ import annotations

import heapq

from vllm_structured_plugin.device.drafting.records import NOWHERE
from vllm_structured_plugin.drafts.automaton import Place, Places
from vllm_structured_plugin.drafts.first_sets import QUOTE, Span
from vllm_structured_plugin.drafts.forecast import Forecaster, enters_value
from vllm_structured_plugin.program import instructions as op

_BYTES_PER_TOKEN = 4
_DATA_DETOUR = 8  # such as another value of an enum, after which the ways soon meet
_SYNTAX_DETOUR = 16  # such as another key, after which they may never; times the options
_DEAREST_DETOUR = 64
_MOST_VISITS = 400  # in one search
_FUEL_PER_VISIT = 350
_WHOLE = 10**9  # the reach of a search that has come to the end of every way


class Explorer:
    def __init__(self, places: Places, forecaster: Forecaster, draft_count: int) -> None:
        self._places = places
        self._forecaster = forecaster
        # The device walks a step's tokens, which are at most the drafts and one, and then new ones.
        self._horizon = _BYTES_PER_TOKEN * (2 * draft_count + 1)

    def is_due(self, start: Place) -> bool:
        return start.reach < self._horizon and not start.is_searched

    def explore(self, start: Place, fuel_limit: int) -> None:
        """Stops when `fuel_spent` reaches the limit. It can be called again to go on."""
        outlooks = self._places.outlooks
        by_address = self._places.by_address
        limit = self._horizon * 3 // 2  # so that the next few steps need no search
        costs: dict[int, int] = {}  # by address
        queue = [(0, start.address)]
        reach = _WHOLE
        while queue:
            cost, address = heapq.heappop(queue)
            if address in costs:
                continue
            is_done = cost >= limit or len(costs) == _MOST_VISITS
            if is_done or outlooks.fuel_spent >= fuel_limit:
                start.is_searched = is_done
                reach = cost
                break
            costs[address] = cost
            outlooks.fuel_spent += _FUEL_PER_VISIT
            place = by_address[address]
            if place.reach < _WHOLE // 2:
                for more, target in self._ways_from(place):
                    if target not in costs:
                        heapq.heappush(queue, (cost + more, target))
        for address, cost in costs.items():
            place = by_address[address]
            place.reach = max(place.reach, reach - cost)

    def _ways_from(self, place: Place) -> tuple[tuple[int, int], ...]:
        if not place.is_forecast:
            self._forecaster.forecast(place)
        if place.ways is None:
            place.ways = self._draw_all(place)
        if place.after_guess != NOWHERE:  # it may have been learnt
            return (*place.ways, (_BYTES_PER_TOKEN, place.after_guess))
        return place.ways

    def _draw_all(self, place: Place) -> tuple[tuple[int, int], ...]:
        spans = place.outlook.options.spans
        if len(spans) == 1 and place.outlook.is_forced and place.targets:
            (target,) = place.targets.values()
            if self._places.by_address[target].is_forecast:
                return ((1, target),)  # within a key, where the forecast has left nothing to do
        ways = []
        for index, span in enumerate(spans):
            if not span.stays:
                ways += self._draw(place, index, span)
        return tuple(ways)

    def _draw(self, place: Place, index: int, span: Span) -> list[tuple[int, int]]:
        """The edge of one span, and the white space that is likely before it. Gives those ways."""
        text = self._places.gap_before(place, span.low) + bytes([span.low])
        path = self._places.path(place, text)
        if path is None:
            return []
        for done, target in enumerate(path[1:], 1):
            is_new_text = span.low < span.high or enters_value(place, target)
            if not (target.is_forecast or is_new_text):
                target.lead = place.lead + text[:done]
        cost = _cost(place, span)
        if len(text) == 1:
            return [(cost, path[1].address)]
        # An output that leaves the white space out is still followed, if in the wrong spacing.
        self._places.draw_edge(place, index, path[-1].address)
        return [(cost, path[1].address), (cost + 1, path[-1].address)]


def _cost(place: Place, span: Span) -> int:
    likeliest = place.outlook.byte
    if likeliest is not None and span.low <= likeliest <= span.high:
        return 1
    if span.role != op.SYNTAX:
        return _DATA_DETOUR
    if place.outlook.options.is_text and span.low == QUOTE:  # a key that the schema does not name
        return _DEAREST_DETOUR
    # The more there are, the less likely is each.
    spans = place.outlook.options.spans
    options = sum(other.role == op.SYNTAX and not other.is_blank for other in spans)
    return min(_SYNTAX_DETOUR * options, _DEAREST_DETOUR)
