"""Has vLLM's scheduler give each request the number of drafts that `drafts/planner.py` decides.

A step proposes drafts, and the next one verifies them. So a plan is made before the first of the
two is scheduled, and says how many the workers propose. Before the second, each request's drafts
are cut to its own count.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_structured_plugin.drafts.acceptance import UNGUIDED
from vllm_structured_plugin.drafts.planner import SAMPLE_SIZE, Plan, Planner
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.core.manager import PluginManager
from vllm_structured_plugin.integration.shared import draft_schedule

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

_MAX_STEPS_IN_FLIGHT = 64  # a step that a fault has dropped never ends


class _Sample(NamedTuple):
    request: Request
    prospect: int


class _Step(NamedTuple):
    output: SchedulerOutput
    scheduled_at: float
    samples: list[_Sample]


class _Counts:
    def __init__(self, scheduler: Scheduler, manager: PluginManager) -> None:
        assert scheduler.dynamic_sd_lookup is not None, "`start` has checked"
        max_drafts = scheduler.num_spec_tokens
        most_requests = {count: size for size, count in enumerate(scheduler.dynamic_sd_lookup)}
        self.planner = Planner(max_drafts, most_requests)
        sizes = len(scheduler.dynamic_sd_lookup)
        self._lookups = [[count] * sizes for count in range(max_drafts + 1)]
        self._manager = manager
        self._plan = Plan(0)
        self._in_flight: deque[_Step] = deque(maxlen=_MAX_STEPS_IN_FLIGHT)
        self._latest_output: SchedulerOutput | None = None
        self._latest_end = 0.0
        self._next_sampled = 0

    def schedule(
        self, scheduler: Scheduler, stock: Callable[[], SchedulerOutput]
    ) -> SchedulerOutput:
        samples = self._cut_drafts(scheduler.running) if self._plan.most else []

        self._plan = self.planner.plan(len(scheduler.running))
        scheduler.dynamic_sd_lookup = self._lookups[self._plan.most]

        output = stock()
        if output.total_num_scheduled_tokens:
            self._latest_output = output
            self._in_flight.append(_Step(output, time.perf_counter(), samples))
        return output

    def update(self, output: SchedulerOutput, stock: Callable[[], object]) -> object:
        """Learn from a step that has ended."""
        now = time.perf_counter()
        if not any(step.output is output for step in self._in_flight):
            return stock()
        while (step := self._in_flight.popleft()).output is not output:
            pass

        drafts = output.scheduled_spec_decode_tokens
        requests = len(output.num_scheduled_tokens)
        tokens = output.total_num_scheduled_tokens
        prompt_tokens = tokens - requests - sum(map(len, drafts.values()))
        seconds = now - max(step.scheduled_at, self._latest_end)
        self._latest_end = now
        is_timed = self._manager.may_use_clock
        self.planner.costs.add(requests, tokens, prompt_tokens, seconds if is_timed else None)

        lengths = [request.num_tokens for request, _ in step.samples]
        result = stock()
        for (request, prospect), length in zip(step.samples, lengths, strict=True):
            if request.num_tokens > length and request.request_id in drafts:
                accepted = request.num_tokens - length - 1
                self.planner.acceptance.add_outcome(
                    prospect, len(drafts[request.request_id]), accepted
                )
        return result

    def _cut_drafts(self, running: list[Request]) -> list[_Sample]:
        """Apply the plan that the drafts were proposed under, and sample some of the requests."""
        first = self._next_sampled % max(len(running), 1)
        self._next_sampled = first + SAMPLE_SIZE
        sampled = running[first : first + SAMPLE_SIZE]
        sampled += running[: min(first, SAMPLE_SIZE - len(sampled))]

        likely_guesses = self._manager.count_likely_guesses()
        in_flight = self._latest_output.scheduled_spec_decode_tokens if self._latest_output else {}
        max_drafts = self.planner.max_drafts

        def prospect_of(request_id: str) -> int:
            """The guesses were counted before the latest step, which may take some of them."""
            guesses = likely_guesses.get(request_id, -1)
            if guesses < 0:
                return UNGUIDED
            left = guesses - 1 - len(in_flight.get(request_id, ()))
            return 0 if left < 0 else min(left, max_drafts)

        if by_prospect := self._plan.by_prospect:
            spared = set(sampled) if self._plan.is_probe else ()
            for request in running:
                if request not in spared:
                    count = by_prospect[prospect_of(request.request_id)]
                    request.spec_token_ids = request.spec_token_ids[:count]

        samples = [_Sample(request, prospect_of(request.request_id)) for request in sampled]
        self.planner.acceptance.add_prospects(prospect for _, prospect in samples)
        return samples


_counts: WeakKeyDictionary[Scheduler, _Counts] = WeakKeyDictionary()
_managers: WeakKeyDictionary[Scheduler, PluginManager] = WeakKeyDictionary()


def start(engine: EngineCore, manager: PluginManager) -> None:
    """Begin to plan, unless the operator has a schedule of their own."""
    scheduler = engine.scheduler
    if not (isinstance(scheduler, Scheduler) and scheduler.dynamic_sd_lookup):
        return
    _managers[scheduler] = manager
    if draft_schedule.is_ours(engine.vllm_config):
        _counts[scheduler] = _Counts(scheduler, manager)


@patching.replaces(patch_points.SCHEDULE)
def _schedule(
    stock: Callable[[Scheduler], SchedulerOutput], scheduler: Scheduler
) -> SchedulerOutput:
    if counts := _counts.get(scheduler):
        output = counts.schedule(scheduler, partial(stock, scheduler))
    else:
        output = stock(scheduler)
    if manager := _managers.get(scheduler):
        manager.are_drafts_wanted = output.num_spec_tokens_to_schedule > 0
    return output


@patching.replaces(patch_points.UPDATE)
def _update(
    stock: Callable[[Scheduler, SchedulerOutput], object],
    scheduler: Scheduler,
    output: SchedulerOutput,
) -> object:
    counts = _counts.get(scheduler)
    if counts is None:
        return stock(scheduler, output)
    return counts.update(output, partial(stock, scheduler, output))
