"""Compiles in other processes, where a crash is survivable and the GIL is not the scheduler's.

A tool that is not strict must never fail a request. So there are two ways to try again with less,
one for each step that can fail:

- A grammar library refuses a grammar that we wrote. Our compiler had finished, so it has already
  written the simpler grammars to try next: `Translation.fallback`.
- A compile is too slow or too large. It may have been killed and have left nothing, so the whole
  constraint is compiled once more, with tighter limits on those tools: `JsonStyle.is_hurried`.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple, get_args

from vllm_structured_plugin import marks
from vllm_structured_plugin.compile.handle import LibrarySetup, Setup
from vllm_structured_plugin.compile.pool import Pool
from vllm_structured_plugin.compile.route import Source, Translation
from vllm_structured_plugin.compile_limits import Limits
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.engines.matcher import LibraryName
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.vocabulary import Vocabulary

logger = logging.getLogger("vllm.structured_plugin")


class Outcome(NamedTuple):
    translation: Translation
    hurried_by: Problem | None = None  # what stopped the first compile, if this is the second


class Sandbox:
    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._own_pool: Pool[Constraint, Translation] = Pool(Setup(limits, library=None))
        self._library_pools: dict[LibraryName, Pool[Source, Source]] = {
            name: Pool(Setup(limits, LibrarySetup(name, vocabulary)))
            for name in get_args(LibraryName)
        }

    def translate(self, constraint: Constraint) -> Outcome:
        """Blocks until the constraint is compiled, or raises RefusalError."""
        try:
            return Outcome(self._translate_with_fallbacks(constraint))
        except RefusalError as error:
            problem = error.problems[0]
            if not _may_succeed_if_hurried(constraint, problem):
                raise
        # Logged here, since it may happen in the engine alone, where no request is logged.
        logger.warning(
            "Constraint %s could not be compiled in full (%s). Its tools that are not strict are "
            "cut down.",
            constraint.digest,
            problem.category,
        )
        hurried = replace(constraint, style=replace(constraint.style, is_hurried=True))
        return Outcome(self._translate_with_fallbacks(hurried), hurried_by=problem)

    def close(self) -> None:
        self._own_pool.close()
        for pool in self._library_pools.values():
            pool.close()

    def _translate_with_fallbacks(self, constraint: Constraint) -> Translation:
        translation = self._own_pool.run(constraint)
        while isinstance(translation.target, Source):
            source = translation.target
            try:
                prepared = self._library_pools[source.library].run(source)
            except RefusalError as error:
                # "busy" says nothing about the grammar, and is no reason to enforce less of it.
                if translation.fallback is None or error.problems[0].category == "busy":
                    raise
                if isinstance(translation.fallback, RefusalError):
                    raise translation.fallback from None
                translation = translation.fallback
            else:
                return replace(translation, target=prepared, fallback=None)
        return translation


def _may_succeed_if_hurried(constraint: Constraint, problem: Problem) -> bool:
    if problem.category not in ("timeout", "crash", "limit"):
        return False
    if problem.tool:  # only a strict tool is ever blamed, and hurrying leaves those as they are
        return False
    return constraint.style.forgives_tools and marks.has_lenient_tool(constraint.text)
