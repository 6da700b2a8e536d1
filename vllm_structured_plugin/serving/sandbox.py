"""Compiles in other processes, where a crash is survivable and the GIL is not the scheduler's.

A tool that is not strict must never fail a request. So there are two ways to try again with less,
one for each step that can fail:

- A grammar library refuses a grammar that we wrote. Our compiler had finished, so it has already
  written the simpler grammars to try next: `Translation.fallback`.
- A compile is too slow or too large. It may have been killed and have left nothing, so the whole
  constraint is compiled once more, with tighter limits on those tools.

A fault of the host says nothing about the constraint, and is no reason for either.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple, get_args

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Constraint, LibraryName
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source, Translation
from vllm_structured_plugin.serving.pool import Pool
from vllm_structured_plugin.serving.protocol import LibrarySetup, Setup

logger = logging.getLogger("vllm.structured_plugin")


class Outcome(NamedTuple):
    translation: Translation
    obstacle: Problem | None = None  # what stopped the first try, if this is a later one


class Sandbox:
    def __init__(self, vocabulary: Vocabulary, limits: Limits, *, is_brief: bool) -> None:
        self._own_pool: Pool[Translation] = Pool(Setup(limits, is_brief, library=None))
        self._library_pools: dict[LibraryName, Pool[Source]] = {
            name: Pool(Setup(limits, is_brief, LibrarySetup(name, vocabulary)))
            for name in get_args(LibraryName)
        }

    def warm_up(self) -> None:
        self._own_pool.fleet.keep_one_ready()

    async def translate(self, constraint: Constraint, *, may_shed: bool) -> Outcome:
        """Raises RefusalError."""
        try:
            return await self._translate_with_fallbacks(constraint, may_shed)
        except RefusalError as error:
            problem = error.problems[0]
            if not _may_succeed_if_hurried(constraint, problem):
                raise
        logger.warning(
            "Constraint %s could not be compiled in full (%s). Its tools that are not strict are "
            "cut down.",
            constraint.digest,
            problem.category,
        )
        hurried = replace(constraint, style=replace(constraint.style, has_reduced_limits=True))
        outcome = await self._translate_with_fallbacks(hurried, may_shed)
        return outcome._replace(obstacle=problem)

    def close(self) -> None:
        self._own_pool.fleet.close()
        for pool in self._library_pools.values():
            pool.fleet.close()

    async def _translate_with_fallbacks(self, constraint: Constraint, may_shed: bool) -> Outcome:
        translation = await self._own_pool.run(constraint, may_shed=may_shed)
        obstacle = None
        while isinstance(translation.target, Source):
            source = translation.target
            try:
                prepared = await self._library_pools[source.library].run(source, may_shed=may_shed)
            except RefusalError as error:
                if translation.fallback is None or error.is_host_fault:
                    raise
                if isinstance(translation.fallback, RefusalError):
                    raise translation.fallback from None
                translation = translation.fallback
                obstacle = obstacle or error.problems[0]
            else:
                return Outcome(replace(translation, target=prepared, fallback=None), obstacle)
        return Outcome(translation, obstacle)


def _may_succeed_if_hurried(constraint: Constraint, problem: Problem) -> bool:
    if problem.category not in ("timeout", "crash", "limit"):
        return False
    if problem.tool:  # only a strict tool is ever blamed, and hurrying leaves those as they are
        return False
    return constraint.style.best_effort_tools and marks.has_lenient_tool(constraint.text)
