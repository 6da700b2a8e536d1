"""Keeps the outcomes of compiles, within a number of bytes."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from cachetools import TLRUCache

from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.serving.compiled import CompiledGrammar

# A refusal is kept as its problems, since an exception would keep its traceback's frames alive.
Outcome = CompiledGrammar | tuple[Problem, ...]

# These are allowances for the objects around an entry's code, and around a problem's texts.
_ENTRY_BYTES = 1024
_PROBLEM_BYTES = 256

# A fault of the host says nothing of the constraint. And close to a limit, time and memory also
# depend on what the compile process had cached.
_LIFETIME_S: dict[str | None, float] = {"busy": 0, "timeout": 300, "crash": 300}


class Entry(NamedTuple):
    outcome: Outcome
    obstacle: str | None = None  # the category of what kept the constraint from compiling in full

    @property
    def size_bytes(self) -> int:
        outcome = self.outcome
        if not isinstance(outcome, CompiledGrammar):
            return _ENTRY_BYTES + _problem_bytes(outcome)
        size = _ENTRY_BYTES + _problem_bytes(outcome.dropped + outcome.cautions)
        if isinstance(outcome.target, Program):
            return size + outcome.target.size_bytes
        if outcome.native is not None:
            size += outcome.native.size_bytes
        return size + sys.getsizeof(outcome.target.text)


def new_cache(max_bytes: int) -> TLRUCache[bytes, Entry]:
    return TLRUCache(
        max_bytes,
        ttu=lambda _key, entry, now: now + _LIFETIME_S.get(entry.obstacle, math.inf),
        getsizeof=lambda entry: entry.size_bytes,
    )


def _problem_bytes(problems: tuple[Problem, ...]) -> int:
    return sum(_PROBLEM_BYTES + sys.getsizeof(f"{problem.tool} {problem}") for problem in problems)
