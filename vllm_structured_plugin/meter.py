"""Counts what a compile builds, so that a constraint that explodes is refused early.

A compile runs inside `metered(limit)`, and every loop whose length a client can choose calls
`spend`. Unlike a deadline, the count does not depend on how busy the machine is.
"""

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
    """Count from zero. What is spent inside does not count towards an enclosing meter."""
    token = _current.set(_Meter(limit))
    try:
        yield
    finally:
        _current.reset(token)


def spend(units: int) -> None:
    """Raises RefusalError once the limit is passed. Outside `metered` it does nothing.

    A unit is one state, edge, alternative or instruction. Callers weight dearer or cheaper work
    roughly against that, so changing a weight changes which constraints are accepted.
    """
    meter = _current.get()
    if meter is None:
        return
    meter.used += units
    if meter.used > meter.limit:
        raise over_limit("expands to too many states", "max_expanded_size", meter.limit)
