"""Cuts a compile's problems down to what a server reports, before they leave their process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.compiler.translate import Translation

_MAX_PROBLEMS = 32  # a refusal shows five, and a line of the log three


def truncated(outcome: Translation | RefusalError) -> Translation | RefusalError:
    if isinstance(outcome, RefusalError):
        return _truncated_refusal(outcome)
    dropped: list[Problem] = []
    tools = set()
    for problem in outcome.dropped:
        # Each tool keeps a problem, since the tools that are relaxed are counted.
        if len(dropped) < _MAX_PROBLEMS or problem.tool not in tools:
            dropped.append(problem)
            tools.add(problem.tool)
    return replace(
        outcome,
        dropped=_shortened(dropped, len(outcome.dropped)),
        cautions=(),
        own_refusal=outcome.own_refusal and _truncated_refusal(outcome.own_refusal),
    )


def _truncated_refusal(error: RefusalError) -> RefusalError:
    return RefusalError(*_shortened(error.problems[:_MAX_PROBLEMS], len(error.problems)))


def _shortened(kept: Sequence[Problem], total: int) -> tuple[Problem, ...]:
    short = [problem.shortened() for problem in kept]
    if total > len(short):
        short[-1] = replace(short[-1], unlisted=total - len(short))
    return tuple(short)
