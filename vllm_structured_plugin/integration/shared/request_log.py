"""Tells the operator of a request that is refused or relaxed.

A problem's reason may quote the client, so only its category, keyword and location are logged.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from threading import Lock
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import OptionError, Problem, RefusalError, count
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.integration.shared.messages import Attachment

if TYPE_CHECKING:
    from vllm.sampling_params import BeamSearchParams, SamplingParams

logger = logging.getLogger("vllm.structured_plugin")

_ATTACHED: Attachment[RequestLog] = Attachment("log")
# An agent sends the same tools with every request, so a line stays under 1,000 characters.
_MAX_ID_LENGTH = 100
_MAX_TOOL_LIST_LENGTH = 300
_MAX_PROBLEM_LENGTH = 140
_MAX_PROBLEMS = 3


class RequestLog:
    """This logs and counts each event once, however many prompts or turns a request has."""

    def __init__(self, request_id: str) -> None:
        self._request_id = request_id
        self._reported: set[str] = set()  # "refusal", and the digest of each relaxed constraint
        self._lock = Lock()  # raw prompts and beam searches are admitted in other threads

    @classmethod
    def of(cls, params: SamplingParams | BeamSearchParams, request_id: str) -> RequestLog:
        """Return the log that is attached to the parameters, or a new one."""
        return _ATTACHED.get(params) or cls(request_id)

    def attach(self, params: SamplingParams | BeamSearchParams) -> None:
        """Attach this log. No other request may use these parameters."""
        _ATTACHED.put(params, self)

    def refused(
        self, stats: Stats, constraint: Constraint | None, error: RefusalError | OptionError
    ) -> None:
        if not self._is_first("refusal"):
            return
        if isinstance(error, RefusalError):
            stats.count(f"refusals/{error.problems[0].category}")
            details = _problems(error.problems)
        else:
            stats.count("refusals/option")
            details = "option"
        logger.warning(
            "Request %s: constraint %s is refused: %s",
            _one_line(self._request_id, _MAX_ID_LENGTH),
            constraint.digest if constraint else "(unreadable)",
            details,
        )

    def relaxed(self, stats: Stats, constraint: Constraint, dropped: Sequence[Problem]) -> None:
        digest = constraint.digest
        if not self._is_first(digest):
            return
        tools = list(dict.fromkeys(problem.tool for problem in dropped if problem.tool is not None))
        stats.count("relaxed_constraints")
        stats.count("relaxed_tools", len(tools))
        logger.warning(
            "Request %s: constraint %s is relaxed%s. Dropped: %s",
            _one_line(self._request_id, _MAX_ID_LENGTH),
            digest,
            _in_tools(tools),
            _problems(dropped),
        )

    def _is_first(self, event: str) -> bool:
        with self._lock:
            is_first = event not in self._reported
            self._reported.add(event)
        return is_first


def _in_tools(tools: Sequence[str]) -> str:
    if not tools:
        return ""
    noun = "tool" if len(tools) == 1 else "tools"
    names = _one_line(", ".join(tools), _MAX_TOOL_LIST_LENGTH)
    return f" in {len(tools)} {noun} ({names})"


def _problems(problems: Sequence[Problem]) -> str:
    shown = [_problem(problem) for problem in problems[:_MAX_PROBLEMS]]
    if len(problems) > _MAX_PROBLEMS:
        shown.append(f"and {count(problems) - _MAX_PROBLEMS} more")
    return "; ".join(shown)


def _problem(problem: Problem) -> str:
    words = []
    if problem.tool is not None:
        words.append(f"{problem.tool}:")
    if problem.pointer is not None:
        words.append(problem.pointer or "(root)")
    if problem.keyword is not None:
        words.append(problem.keyword)
    if not words:
        return problem.category
    return f"{_one_line(' '.join(words), _MAX_PROBLEM_LENGTH)} ({problem.category})"


def _one_line(text: str, max_length: int) -> str:
    """Escape what could end a line or control a terminal, and truncate the text."""
    escaped = repr(text[: max_length + 1])[1:-1]  # without the quotes
    return escaped if len(escaped) <= max_length else f"{escaped[:max_length]}..."
