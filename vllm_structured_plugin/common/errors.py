"""The errors that this package raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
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
    "crash",  # it made the compiler fail, or its compile process die
    "busy",  # the host's fault, and not the constraint's: see `host_fault`
    "budget",  # its shortest output does not fit the token budget
]

_MAX_PROBLEMS_SHOWN = 5
# In characters. A client chooses the keys in a pointer, and a reason may quote any of its values.
_MAX_POINTER_LENGTH = 400
_MAX_NAME_LENGTH = 100
_MAX_REASON_LENGTH = 800  # a grammar library's own message takes up to 600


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
    unlisted: int = 0  # how many more problems came after it, and were not kept

    def shortened(self) -> Problem:
        """Return a copy that is fit to be sent to a client, whatever it quotes."""
        return replace(
            self,
            reason=excerpt(self.reason, _MAX_REASON_LENGTH),
            pointer=self.pointer and excerpt(self.pointer, _MAX_POINTER_LENGTH),
            keyword=self.keyword and excerpt(self.keyword),
            tool=self.tool and excerpt(self.tool),
        )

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

    @property
    def is_host_fault(self) -> bool:
        return self.problems[0].category == "busy"

    def __str__(self) -> str:
        parts = []
        shown = map(Problem.shortened, self.problems[:_MAX_PROBLEMS_SHOWN])
        for tool, problems in groupby(shown, attrgetter("tool")):
            if tool is not None:
                parts.append(f'In tool "{tool}", at')
            parts.extend(map(str, problems))
        hidden = count(self.problems) - _MAX_PROBLEMS_SHOWN
        if hidden > 0:
            parts.append(f"(And {hidden} more.)")
        return " ".join(parts)


def count(problems: Iterable[Problem]) -> int:
    """Count the problems, with those that were not kept."""
    return sum(1 + problem.unlisted for problem in problems)


def excerpt(text: str, longest: int = _MAX_NAME_LENGTH) -> str:
    """Cut the middle out of a long text, and escape surrogates, which cannot be sent."""
    if len(text) > longest:
        kept = (longest - len("...")) // 2
        text = f"{text[:kept]}...{text[-kept:]}"
    return text.encode(errors="backslashreplace").decode()


def refusal(category: Category, reason: str) -> RefusalError:
    return RefusalError(Problem(category, reason))


def host_fault(what: str) -> RefusalError:
    """Return a refusal that is not the constraint's fault. It is never cached."""
    return refusal("busy", f"The server {what}. Try again.")


def shutting_down() -> RefusalError:
    return host_fault("is shutting down")


def over_limit(what: str, option: str, limit: float) -> RefusalError:
    return refusal("limit", f'{what}: the limit is {limit:,} (server option "{option}").')


def timed_out(compile_timeout_s: float) -> RefusalError:
    reason = (
        f"took over {compile_timeout_s:g} s to compile (server option "
        '"compile_timeout_s"). Make it smaller or simpler.'
    )
    return refusal("timeout", reason)


def crashed() -> RefusalError:
    reason = (
        "stopped the compiler, by nesting too deeply or by needing more memory than the "
        'server option "compile_memory_bytes" allows. Make it smaller or simpler.'
    )
    return refusal("crash", reason)
