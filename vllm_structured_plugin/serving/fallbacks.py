"""Tries a failed compile again with less, since a tool that is not strict must not fail a request.

If the compile is too slow or too large, it runs once more with reduced limits on those tools. A
fault of the host says nothing about the constraint, and is no reason for that.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.compiler.translate import Translation, with_field_name
from vllm_structured_plugin.serving.pool import Pool

logger = logging.getLogger("vllm.structured_plugin")


async def translate(
    pool: Pool, constraint: Constraint, *, may_shed: bool
) -> tuple[Translation, str | None]:
    """Also return the category of what stopped an earlier try, if any. Raises RefusalError."""
    try:
        return await pool.run(constraint, may_shed=may_shed), None
    except RefusalError as error:
        if error.is_host_fault:
            raise
        translation, _ = await translate(
            pool, _with_reduced_limits(constraint, error), may_shed=may_shed
        )
        return translation, error.problems[0].category


def _with_reduced_limits(constraint: Constraint, error: RefusalError) -> Constraint:
    """Raise the error, unless reduced limits may get the constraint past it."""
    problem = error.problems[0]
    style = constraint.style
    # Only a strict tool is ever blamed, and its limits stay as they are.
    is_about_size = problem.category in ("timeout", "crash", "limit") and not problem.tool
    can_reduce = style.best_effort_tools and not style.has_reduced_limits
    if not (is_about_size and can_reduce and marks.has_non_strict_tool(constraint.text)):
        raise with_field_name(constraint, error)
    logger.warning(
        "Constraint %s could not be compiled in full (%s). Its tools that are not strict are "
        "cut down.",
        constraint.digest,
        problem.category,
    )
    return replace(constraint, style=replace(style, has_reduced_limits=True))
