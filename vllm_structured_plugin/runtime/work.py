"""Charges each request for its masks, so that none holds up the others for long."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from vllm_structured_plugin.libraries.interface import Credit, TimeLimit
from vllm_structured_plugin.runtime.table.limits import OVERRUN_ALLOWANCE

_TOKENS_PER_EXTRA_OVERRUN = 100  # a long output meets new states all along
_QUIET_TOKENS = 2  # since its latest overrun, for a request to count as a bystander
# A step is crowded if its requests together take more than the overrun allowance. In such steps,
# a request may take this share of the work limit for each token, on average.
_CROWDED_SHARE = 0.2

_group_numbers = itertools.count(1)


@dataclass
class SampleGroup:
    """The samples of one request share a work limit, or `n` would multiply a step's wait."""

    number: int = field(default_factory=lambda: next(_group_numbers))  # for the mask table
    credit: Credit = field(default_factory=Credit)  # for a grammar library


@dataclass(slots=True)
class Account:
    """A cost is in multiples of the work limit, and `length` is that of the output, in tokens."""

    overruns: float = 0.0
    overran_at: int = 0
    crowding: float = 0.0  # what it has taken beyond its share of crowded steps
    crowded_at: int = 0

    def charge_overrun(self, cost: float, length: int) -> bool:
        """Charge for a step that was over the limit. Return False if too many have been."""
        self.overruns += cost
        self.overran_at = length
        return self.overruns <= OVERRUN_ALLOWANCE + length / _TOKENS_PER_EXTRA_OVERRUN

    def charge_crowding(self, cost: float, length: int) -> bool:
        """Charge for a part of a crowded step. Return False if the request has had its share."""
        share = _CROWDED_SHARE * max(length - self.crowded_at, 0)
        self.crowding = max(self.crowding - share, 0) + cost
        self.crowded_at = length
        return self.crowding <= OVERRUN_ALLOWANCE + _CROWDED_SHARE

    def reset(self, length: int) -> None:
        """Forget the charges after a clear of the table, unless this request may have caused it."""
        if length - self.overran_at >= _QUIET_TOKENS:
            self.overruns = self.crowding = 0.0


def time_limit(mask_budget_ms: float) -> TimeLimit:
    """Return the rule of `Account.charge_overrun` in CPU time, for a grammar library."""
    usual_s = mask_budget_ms / 1000
    return TimeLimit(usual_s, usual_s * OVERRUN_ALLOWANCE, usual_s / _TOKENS_PER_EXTRA_OVERRUN)
