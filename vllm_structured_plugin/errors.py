"""The errors that this package raises on purpose."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

Category = Literal[
    "invalid", "unsupported", "unsatisfiable", "limit", "timeout", "crash", "busy", "budget"
]


class OptionError(ValueError):
    """An option is unknown, or its value cannot be used."""


class IncompatibleVllmError(RuntimeError):
    """A part of vLLM that the plugin relies on is not as expected."""


class MatchError(RuntimeError):
    """One request's output can no longer be constrained. That request must end."""


@dataclass(frozen=True)
class Problem:
    """One thing about a constraint that cannot be enforced, or that calls for caution."""

    category: Category | Literal["caution"]
    reason: str
    pointer: str | None = None
    keyword: str | None = None
    tool: str | None = None  # if given, `pointer` leads into that tool's own schema

    def __str__(self) -> str:
        place = "" if self.pointer is None else f"{self.pointer or '(root)'}: "
        keyword = "" if self.keyword is None else f'"{self.keyword}" '
        return f"{place}{keyword}{self.reason}"


class RefusalError(ValueError):
    """A constraint is not accepted, for the problems given."""

    _SHOWN = 5

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        parts = []
        for tool, problems in groupby(self.problems[: self._SHOWN], attrgetter("tool")):
            if tool is not None:
                parts.append(f'In the parameters of tool "{tool}", at')
            parts.extend(map(str, problems))
        shown = " ".join(parts)
        hidden = len(self.problems) - self._SHOWN
        return f"{shown} (And {hidden} more.)" if hidden > 0 else shown


def refusal(category: Category, reason: str) -> RefusalError:
    return RefusalError(Problem(category, reason))


def over_limit(what: str, option: str, limit: float) -> RefusalError:
    return refusal("limit", f'{what}: the limit is {limit:,} (server option "{option}").')
