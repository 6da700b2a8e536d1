"""Holds what `check` has found: a result for each constraint, and the totals over them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vllm_structured_plugin.cli.trace import Mismatch
from vllm_structured_plugin.common.constraint import Change, Kind
from vllm_structured_plugin.common.errors import Problem

Status = Literal["exact", "relaxed", "offered", "refused", "unreadable"]


@dataclass
class Result:
    source: str
    status: Status
    problems: tuple[Problem, ...] = ()
    is_traffic: bool = False
    count: int = 1  # how often the traffic holds it

    # These are set for a constraint that reached the compiler.
    kind: Kind | None = None
    digest: str | None = None

    # These are set for one that compiled.
    runs_on: str | None = None  # "table", or the name of a grammar library
    changes: frozenset[Change] = frozenset()
    cautions: tuple[Problem, ...] = ()
    mismatch: Mismatch | None = None  # where it forbids the text that was tried

    @property
    def is_compiled(self) -> bool:
        return self.status in ("exact", "relaxed", "offered")

    @property
    def has_passed(self) -> bool:
        return self.status == "exact" and self.mismatch is None

    @property
    def needs_attention(self) -> bool:
        """Tools that are only offered are many, and all have one cause."""
        if self.status == "offered" and not self.problems:
            return False
        return bool(self.cautions) or not self.has_passed


class Reason(NamedTuple):
    """A reason is a kind of problem. The fields are public: they are keys in the JSON report."""

    status: Status
    category: str
    keyword: str | None


@dataclass
class Report:
    """The totals count distinct constraints unless they say otherwise, commonest first."""

    text: str | None  # the output to try, if one was given
    results: list[Result] = field(default_factory=list)
    unconstrained_requests: int = 0

    @property
    def is_ok(self) -> bool:
        """Return whether all passed. Finding none fails, as the input may have been misread."""
        return bool(self.results) and all(result.has_passed for result in self.results)

    @property
    def with_repeats(self) -> int:
        return sum(result.count for result in self.results)

    @property
    def only_offered(self) -> int:
        """Count the tools that vLLM would not send, including repeats."""
        return sum(result.count for result in self.with_status("offered"))

    @property
    def cautioned(self) -> int:
        return sum(1 for result in self.results if result.cautions)

    def with_status(self, status: Status) -> list[Result]:
        return [result for result in self.results if result.status == status]

    def reasons(self) -> dict[Reason, int]:
        counts: Counter[Reason] = Counter()
        for result in self.results:
            reasons = dict.fromkeys(
                Reason(result.status, problem.category, problem.keyword)
                for problem in result.problems
            )
            counts.update(reasons.keys())  # each once, however many locations it has
        return dict(counts.most_common())

    def changes(self) -> dict[Change, int]:
        changes = (change for result in self.results for change in sorted(result.changes))
        return dict(Counter(changes).most_common())

    def runs_on(self) -> dict[str, int]:
        names = (result.runs_on for result in self.results if result.runs_on)
        return dict(Counter(names).most_common())
