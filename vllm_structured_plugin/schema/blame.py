"""Ties a refusal to the keyword that caused it."""

from __future__ import annotations

from types import TracebackType

from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.schema.terms import Origin


class KeywordError(Exception):
    """A problem whose cause is known, so that the schema can be read again without it."""

    def __init__(self, origin: Origin, problem: Problem) -> None:
        super().__init__(origin, problem)
        self.origin = origin
        self.problem = problem


class blamed:
    """Refusals raised inside are the fault of this keyword, unless a nearer one took them."""

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._origin and isinstance(error, RefusalError):
            raise KeywordError(self._origin, error.problems[0]) from None
