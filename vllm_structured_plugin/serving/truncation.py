"""Cuts a compile's problems down to what a server tells, before they leave the compile process."""

from __future__ import annotations

from dataclasses import replace

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.compiler.translate import Translation

_MAX_PROBLEMS = 32  # a refusal shows five, and a line of the log three


def of_outcome(outcome: object) -> object:
    if isinstance(outcome, RefusalError):
        return _of_refusal(outcome)
    if isinstance(outcome, Translation):
        return _of_translation(outcome)
    return outcome


def _of_refusal(error: RefusalError) -> RefusalError:
    kept = list(error.problems[:_MAX_PROBLEMS])
    return RefusalError(*_shortened(kept, len(error.problems)))


def _of_translation(translation: Translation) -> Translation:
    fallback = translation.fallback
    if isinstance(fallback, RefusalError):
        fallback = _of_refusal(fallback)
    elif fallback is not None:
        fallback = _of_translation(fallback)
    dropped = _of_dropped(translation.dropped)
    return replace(translation, dropped=dropped, cautions=(), fallback=fallback)


def _of_dropped(dropped: tuple[Problem, ...]) -> tuple[Problem, ...]:
    """Each tool keeps a problem, since the tools that are relaxed are counted."""
    kept: list[Problem] = []
    tools = set()
    for problem in dropped:
        if len(kept) < _MAX_PROBLEMS or problem.tool not in tools:
            kept.append(problem)
            tools.add(problem.tool)
    return _shortened(kept, len(dropped))


def _shortened(kept: list[Problem], total: int) -> tuple[Problem, ...]:
    short = [problem.shortened() for problem in kept]
    if total > len(short):
        short[-1] = replace(short[-1], unlisted=total - len(short))
    return tuple(short)
