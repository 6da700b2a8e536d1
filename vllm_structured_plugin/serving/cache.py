"""Keeps what compiles came to, within a number of bytes."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from cachetools import TLRUCache

from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.serving.compiled import Compiled

# A refusal is kept as its problems: an exception would keep its traceback's frames alive.
Outcome = Compiled | tuple[Problem, ...]

# Allowances for the objects around an entry's code, and around a problem's texts.
_ENTRY_BYTES = 1024
_PROBLEM_BYTES = 256
# A fault of the host says nothing of the constraint. And close to a limit, time and memory also
# depend on what the compile process had cached.
_LIFETIME_S = {"busy": 0, "timeout": 300, "crash": 300}


class Entry(NamedTuple):
    outcome: Outcome
    obstacle: Problem | None = None  # what kept the constraint from compiling in full


class _Kept(NamedTuple):
    outcome: Outcome
    size_bytes: int
    lifetime_s: float


class Cache:
    """For one thread at a time."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: TLRUCache[bytes, _Kept] = TLRUCache(
            max_bytes,
            ttu=lambda _key, kept, now: now + kept.lifetime_s,
            getsizeof=lambda kept: kept.size_bytes,
        )

    @property
    def size_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: bytes) -> Outcome | None:
        kept = self._entries.get(key)
        return None if kept is None else kept.outcome

    def put(self, key: bytes, entry: Entry) -> None:
        kept = _Kept(entry.outcome, _size_bytes(entry.outcome), _lifetime_s(entry))
        if kept.lifetime_s > 0 and kept.size_bytes <= self._entries.maxsize:
            self._entries[key] = kept


def _lifetime_s(entry: Entry) -> float:
    if entry.obstacle is None:
        return math.inf
    return _LIFETIME_S.get(entry.obstacle.category, math.inf)


def _size_bytes(outcome: Outcome) -> int:
    if not isinstance(outcome, Compiled):
        return _ENTRY_BYTES + _problem_bytes(outcome)
    size = _ENTRY_BYTES + _problem_bytes(outcome.dropped + outcome.cautions)
    if isinstance(outcome.target, Program):
        return size + outcome.target.size_bytes
    if outcome.template is not None:
        size += outcome.template.size_bytes
    return size + sys.getsizeof(outcome.target.text)


def _problem_bytes(problems: tuple[Problem, ...]) -> int:
    return sum(_PROBLEM_BYTES + sys.getsizeof(f"{problem.tool} {problem}") for problem in problems)
