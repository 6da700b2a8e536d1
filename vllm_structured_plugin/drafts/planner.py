"""Decides how many drafts each request gets, so that drafting never makes a server slower.

An accepted draft saves its request a step, and so its share of a step's time. Any draft costs one
more token in the forward pass. A request gets the drafts for which the first outweighs the second.
With few requests that is all of them. On a saturated GPU it is only those that the grammar is sure
of, and for prose it is none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.drafts.acceptance import Acceptance
from vllm_structured_plugin.drafts.step_costs import StepCosts

SAMPLE_SIZE = 16  # the requests of a step whose drafts are learnt from

# The host's time for drafts. It may be hidden behind the forward pass, but need not be.
_STEP_SECONDS = 400e-6  # for a step that has any
_REQUEST_SECONDS = 3e-6  # for each of its requests
_DRAFT_SECONDS = 1.5e-6

# vLLM runs a step as one CUDA graph only if it has no prompt, and all requests have equally many
# drafts. Any other step is taken to be slower by this share.
_NO_GRAPH_SHARE = 0.1

_MIN_GAIN = 0.02  # of a step's time; less may be an error of the estimates
_STEPS_PER_PLAN = 8
_PROBING_SHARE = 0.005  # of the time
_MIN_STEPS_PER_PROBE = 8


class Plan(NamedTuple):
    most: int  # drafts for any request
    by_prospect: tuple[int, ...] | None = None  # None if all requests get the most
    # A probe gives the sampled requests the most, to learn of drafts that are otherwise not tried.
    is_probe: bool = False


class Planner:
    def __init__(self, max_drafts: int, graph_requests: Mapping[int, int]) -> None:
        """`graph_requests` has the counts that have graphs, each with its most requests."""
        self.max_drafts = max_drafts
        self.costs = StepCosts()
        self.acceptance = Acceptance(max_drafts)
        self._graph_requests = graph_requests
        self._plan = Plan(max_drafts)
        self._counts = np.full(max_drafts + 2, max_drafts)  # the plan's, by prospect
        self._planned_requests = 0
        self._steps_since_plan = 0
        self._steps_since_probe = 0
        self._steps_per_probe = _MIN_STEPS_PER_PROBE

    def plan(self, requests: int) -> Plan:
        """Return the plan for a step of about that many requests."""
        self._steps_since_plan += 1
        has_load_changed = not 0.75 * requests <= self._planned_requests <= 1.33 * requests
        if self._steps_since_plan >= _STEPS_PER_PLAN or has_load_changed:
            self._steps_since_plan = 0
            self._planned_requests = requests
            self._plan_anew(max(requests, 1))

        self._steps_since_probe += 1
        if self._steps_since_probe < self._steps_per_probe or self._counts.min() == self.max_drafts:
            return self._plan
        self._steps_since_probe = 0
        return Plan(self.max_drafts, tuple(self._counts.tolist()), is_probe=True)

    def _plan_anew(self, requests: int) -> None:
        if not self.costs.are_known:
            fitting = (count for count, most in self._graph_requests.items() if requests <= most)
            self._adopt(np.full_like(self._counts, max(fitting, default=0)))
            return

        draft_seconds = self.costs.token_seconds()
        step_seconds = self.costs.decode_seconds(draft_seconds)
        shares = self.acceptance.shares()
        expected = self.acceptance.expected()
        rows = np.arange(len(shares))
        tokens_per_step = requests * (1 + shares @ expected[rows, self._counts])

        # These are the seconds that a request gains, by its prospect and its count of drafts.
        gains = expected * (step_seconds / tokens_per_step)
        gains -= np.arange(self.max_drafts + 1) * (draft_seconds + _DRAFT_SECONDS)
        no_graph_seconds = _NO_GRAPH_SHARE * step_seconds * self.costs.share_without_prompts()

        def gain_of(counts: NDArray[np.int64]) -> float:
            most = int(counts.max())
            gain = requests * float(shares @ gains[rows, counts])
            if most:
                gain -= _STEP_SECONDS + _REQUEST_SECONDS * requests + _MIN_GAIN * step_seconds
            has_graph = counts.min() == most and requests <= self._graph_requests.get(most, 0)
            return gain if has_graph else gain - no_graph_seconds

        equal_counts = [np.full_like(rows, count) for count in self._graph_requests]
        self._adopt(max([*equal_counts, gains.argmax(axis=1)], key=gain_of))

        probed_drafts = min(requests, SAMPLE_SIZE) * (self.max_drafts - shares @ self._counts)
        probe_seconds = probed_drafts * draft_seconds + _STEP_SECONDS + no_graph_seconds
        steps = probe_seconds / (_PROBING_SHARE * max(step_seconds, _STEP_SECONDS))
        self._steps_per_probe = max(int(steps), _MIN_STEPS_PER_PROBE)

    def _adopt(self, counts: NDArray[np.int64]) -> None:
        self._counts = counts
        most = int(counts.max())
        self._plan = Plan(most, None if counts.min() == most else tuple(counts.tolist()))
