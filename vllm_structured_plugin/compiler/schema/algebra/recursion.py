"""Stop the algebra's recursion at a cycle of references, or at too long a chain of them."""

from __future__ import annotations

from typing import Literal, NoReturn, TypeAlias

from vllm_structured_plugin.common.errors import over_limit, refusal
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, blamed
from vllm_structured_plugin.compiler.schema.keywords import REFERENCES
from vllm_structured_plugin.compiler.schema.terms import Term

Task: TypeAlias = Literal["candidates", "expand", "narrow", "subtract", "shadowed"]
Work: TypeAlias = tuple[Task, Term]


class CycleError(Exception):
    """A term was needed in order to expand that same term."""


class RecursionGuard:
    def __init__(self, max_reference_depth: int) -> None:
        self._max_depth = max_reference_depth
        self._depth = 0
        self._in_progress: set[Work] = set()
        self._last_reference: Origin | None = None

    def begin(self, work: Work) -> None:
        """Raise CycleError if the work is already in progress. Otherwise `end` must follow."""
        if work in self._in_progress:
            raise CycleError
        self._in_progress.add(work)

    def end(self, work: Work) -> None:
        self._in_progress.remove(work)

    def enter(self, origin: Origin) -> None:
        """Count the keyword if it is a reference. Unless this raises, `leave` must follow."""
        if origin.keyword in REFERENCES:
            self._last_reference = origin
            if self._depth == self._max_depth:
                what = "is part of too long a chain of references"
                raise over_limit(what, "max_reference_depth", self._max_depth)
            self._depth += 1

    def leave(self, origin: Origin) -> None:
        if origin.keyword in REFERENCES:
            self._depth -= 1

    def refuse_cycle(self) -> NoReturn:
        """Blame the reference that was followed last."""
        reason = "leads back to itself before any value is read. Break the cycle."
        with blamed(self._last_reference):
            raise refusal("unsatisfiable", reason) from None
