"""The errors that this package raises on purpose."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

# Why a constraint is refused. These are public, as the labels of the metric `refusals_total`.
Category = Literal[
    "invalid",  # it is malformed
    "unsupported",  # it is well formed, but cannot be enforced exactly
    "unsatisfiable",  # no output satisfies it
    "limit",  # it is over one of the server's limits
    "timeout",  # its compile missed the deadline
    "crash",  # its compile failed, or its compile process died
    "busy",  # too many slow compiles are waiting, or the server is shutting down
    "budget",  # its shortest output does not fit the token budget
]

_MOST_PROBLEMS_SHOWN = 5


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
    reason: str  # if there is a keyword, the rest of a sentence that starts with it
    pointer: str | None = None  # a JSON Pointer; "" is the root
    keyword: str | None = None
    tool: str | None = None  # if given, `pointer` leads into that tool's own schema

    def __str__(self) -> str:
        parts = []
        if self.pointer is not None:
            parts.append(f"{self.pointer or '(root)'}:")
        if self.keyword is not None:
            parts.append(f'"{self.keyword}"')
        parts.append(self.reason)
        return " ".join(parts)


class RefusalError(ValueError):
    """A constraint is not accepted, for the problems given."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)  # so that it can be pickled out of a compile process
        self.problems = problems

    def __str__(self) -> str:
        parts = []
        for tool, problems in groupby(self.problems[:_MOST_PROBLEMS_SHOWN], attrgetter("tool")):
            if tool is not None:
                parts.append(f'In the parameters of tool "{tool}", at')
            parts.extend(map(str, problems))
        hidden = len(self.problems) - _MOST_PROBLEMS_SHOWN
        if hidden > 0:
            parts.append(f"(And {hidden} more.)")
        return " ".join(parts)


def refusal(category: Category, reason: str) -> RefusalError:
    return RefusalError(Problem(category, reason))


def over_limit(what: str, option: str, limit: float) -> RefusalError:
    return refusal("limit", f'{what}: the limit is {limit:,} (server option "{option}").')
