"""Decides how many drafts each request gets, so that drafting never makes a server slower.

An accepted draft saves its request a step, and any draft costs one more token in the forward pass.
The planner predicts the tokens a second of a few ways to draft, and takes the best. With few
requests that is every draft. On a saturated GPU it is only those that the grammar is sure of, and
for prose it is none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.drafts.acceptance import Acceptance
from vllm_structured_plugin.drafts.step_costs import Curve, StepCosts, is_similar_load

SAMPLE_SIZE = 16  # the requests of a step whose drafts are learnt from

# One way to draft is to give all requests equally many. Another is to give each request those
# drafts that have at least one of these chances to be accepted.
_MIN_CHANCES = np.array([0.15, 0.3, 0.5, 0.7])

# The host's time for drafts. It may be hidden behind the forward pass, but need not be.
_STEP_SECONDS = 500e-6  # for a step that has any
_REQUEST_SECONDS = 3e-6  # for each of its requests
_DRAFT_SECONDS = 1.5e-6

# vLLM runs a step as one CUDA graph only if it has no prompt, and all requests have equally many
# drafts. Any other step is taken to be slower by this share.
_NO_GRAPH_SHARE = 0.1

_MIN_GAIN = 0.02  # less may be an error of the estimates
_STEPS_PER_PLAN = 16
_PROBING_SHARE = 0.005  # of the time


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
        self._counts = (max_drafts,) * self.acceptance.prospect_count
        self._planned_requests = 0
        self._steps_until_plan = 0
        self._steps_since_probe = 0
        self._steps_per_probe = _STEPS_PER_PLAN

    def plan(self, requests: int) -> Plan:
        """Return the plan for a step of about that many requests."""
        requests = max(requests, 1)
        self._steps_until_plan -= 1
        if self._steps_until_plan <= 0 or not is_similar_load(requests, self._planned_requests):
            self._planned_requests = requests
            self._plan_anew(requests)

        least = min(self._counts)
        most = max(self._counts)
        self._steps_since_probe += 1
        if self._steps_since_probe >= self._steps_per_probe and least < self.max_drafts:
            self._steps_since_probe = 0
            if most == 0:  # then probes are the only samples
                self.acceptance.fade()
            return Plan(self.max_drafts, self._counts, is_probe=True)
        return Plan(most, None if least == most else self._counts)

    def _plan_anew(self, requests: int) -> None:
        curve = self.costs.curve(requests)
        self._steps_until_plan = _STEPS_PER_PLAN if curve else _STEPS_PER_PLAN // 4
        curve = curve or self.costs.guessed_curve()
        if curve is None:
            fitting = (count for count, most in self._graph_requests.items() if requests <= most)
            self._counts = (max(fitting, default=0),) * self.acceptance.prospect_count
            return

        # Each way has a row, with a count for each prospect. The first is the present one.
        chances = self.acceptance.chances()
        equal = [(count,) * len(chances) for count in self._graph_requests]
        by_chance = (chances >= _MIN_CHANCES[:, None, None]).sum(axis=2)
        ways = np.array([self._counts, *equal, *by_chance])

        shares = self.acceptance.shares()
        is_drafted = np.arange(self.max_drafts) < ways[:, :, None]
        yields = 1 + (chances * is_drafted).sum(axis=2) @ shares  # tokens a request and step
        seconds = self._seconds(curve, requests, ways, ways @ shares, yields / yields[0])
        best = int(np.argmax(yields / seconds))
        self._counts = tuple(ways[best].tolist())

        probed_drafts = min(requests, SAMPLE_SIZE) * (self.max_drafts - ways[best] @ shares)
        probe_seconds = probed_drafts * curve.max_slope + _STEP_SECONDS
        steps = (probe_seconds / seconds[best] + _NO_GRAPH_SHARE) / _PROBING_SHARE
        self._steps_per_probe = int(steps)

    def _seconds(
        self,
        curve: Curve,
        requests: int,
        ways: NDArray[np.int64],
        drafts: NDArray[np.float64],
        paces: NDArray[np.float64],
    ) -> NDArray[np.float64]:
        """Predict a step's time for each way, given its drafts a request and its relative pace."""
        # Requests that end sooner make room for new ones, so the prompts keep pace with the tokens.
        prompts = self.costs.latest_prompt_tokens()
        tokens = requests * (1 + drafts[:, None]) + paces[:, None] * prompts
        seconds: NDArray[np.float64] = curve.at(tokens).mean(axis=1)

        share_without_prompts = np.mean(prompts == 0)
        for index, counts in enumerate(ways.tolist()):
            most = max(counts)
            if min(counts) < most or requests > self._graph_requests.get(most, 0):
                seconds[index] *= 1 + _NO_GRAPH_SHARE * share_without_prompts
            if most:
                on_host = _REQUEST_SECONDS + _DRAFT_SECONDS * drafts[index]
                seconds[index] *= 1 + _MIN_GAIN
                seconds[index] += _STEP_SECONDS + requests * on_host
        return seconds
