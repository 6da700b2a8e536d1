"""Stops the algebra's recursion at a cycle of references, or at too long a chain of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from vllm_structured_plugin.errors import over_limit, refusal
from vllm_structured_plugin.schema.blame import Origin, blamed
from vllm_structured_plugin.schema.keywords import REFERENCES
from vllm_structured_plugin.schema.terms import Term

_Task: TypeAlias = Literal["candidates", "expand", "narrow", "subtract"]


class CycleError(Exception):
    """A term was needed in order to expand that same term."""


class RecursionGuard:
    def __init__(self, max_reference_depth: int) -> None:
        self._max_depth = max_reference_depth
        self._depth = 0
        self._in_progress: set[tuple[_Task, Term]] = set()
        self._last_reference: Origin | None = None

    @contextmanager
    def working_on(self, task: _Task, term: Term) -> Iterator[None]:
        """Raises CycleError if that task is already in progress for that term."""
        work = (task, term)
        if work in self._in_progress:
            raise CycleError
        self._in_progress.add(work)
        try:
            yield
        finally:
            self._in_progress.remove(work)

    @contextmanager
    def inside_keyword(self, origin: Origin) -> Iterator[None]:
        """Blames the keyword for refusals, and counts it if it is a reference."""
        outer_depth = self._depth
        if origin.keyword in REFERENCES:
            self._depth += 1
            self._last_reference = origin
        try:
            with blamed(origin):
                if self._depth > self._max_depth:
                    what = "is part of too long a chain of references"
                    raise over_limit(what, "max_reference_depth", self._max_depth)
                yield
        finally:
            self._depth = outer_depth

    @contextmanager
    def refusing_cycles(self) -> Iterator[None]:
        """Turns a CycleError into a refusal of the reference that was followed last."""
        try:
            yield
        except CycleError:
            with blamed(self._last_reference):
                reason = "leads back to itself before any value is read. Break the cycle."
                raise refusal("unsatisfiable", reason) from None
