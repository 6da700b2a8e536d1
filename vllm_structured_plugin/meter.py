"""Counts what a compile builds, so that a constraint that explodes is refused early."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from vllm_structured_plugin.errors import over_limit


@dataclass
class _Meter:
    limit: int
    used: int = 0


_current: ContextVar[_Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metered(limit: int) -> Iterator[None]:
    token = _current.set(_Meter(limit))
    try:
        yield
    finally:
        _current.reset(token)


def spend(units: int) -> None:
    """A unit is one state, edge, alternative or instruction."""
    if meter := _current.get():
        meter.used += units
        if meter.used > meter.limit:
            raise over_limit("expands to too many states", "max_expanded_size", meter.limit)
