"""Tie a refusal to the keyword that caused it.

A problem often shows far from where the schema was read: in a regex, or in the product of two
branches. So terms and shapes carry an *origin*, and work on them runs inside `blamed(origin)`.
"""

from __future__ import annotations

from types import TracebackType
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.errors import Problem, RefusalError


class Origin(NamedTuple):
    """An origin is a keyword in the user's document, for a refusal to name."""

    node: int  # the id() of the schema object that holds it
    keyword: str


# The keywords that are dropped, and why. One such dict is shared by all attempts at a schema.
Problems: TypeAlias = dict[Origin, Problem]


class KeywordError(Exception):
    """A known keyword has caused a problem, so the schema can be read again without it."""

    def __init__(self, origin: Origin, problem: Problem) -> None:
        super().__init__(origin, problem)
        self.origin = origin
        self.problem = problem


class blamed:
    """Refusals raised inside are the fault of this keyword, unless a nearer one took them.

    This is a class, since the algebra's inner loops enter it and `contextmanager` is slower.
    """

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._origin and isinstance(error, RefusalError):
            raise KeywordError(self._origin, error.problems[0]) from None
