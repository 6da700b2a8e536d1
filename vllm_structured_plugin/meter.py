"""Counts what a compile builds, so that a constraint that explodes is refused early.

A compile runs inside `metered(limit)`, and every loop whose length a client can choose calls
`spend`. Unlike a deadline, the count does not depend on how busy the machine is.

Nor may it depend on what was compiled before. So a function that spends is cached with `cached`,
whose results cost the same whether they are computed or found.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from threading import Lock
from typing import Generic, NamedTuple, ParamSpec, TypeVar

from cachetools import LRUCache

from vllm_structured_plugin.errors import over_limit

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ENTRY_BYTES = 128  # added to each entry's size, for its bill and its place in the cache


class _Call:
    """A cached function with its arguments. They may be long, so they are hashed once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._parts == other._parts


@dataclass(frozen=True)
class _Entry(Generic[_Result]):
    result: _Result
    bill: _Bill
    size: int


class _Bill(NamedTuple):
    """What it took to compute a result."""

    call: _Call
    units: int  # without those of the cached calls that it made
    parts: tuple[_Bill, ...]  # of those calls


@dataclass
class _Meter:
    limit: float
    used: int = 0
    paid: dict[_Call, _Bill] = field(default_factory=dict)

    def add(self, units: int) -> None:
        self.used += units
        if self.used > self.limit:
            raise over_limit("expands to too many states", "max_expanded_size", self.limit)

    def pay(self, bill: _Bill) -> None:
        if bill.call not in self.paid:
            self.paid[bill.call] = bill
            self.add(bill.units)
            for part in bill.parts:
                self.pay(part)

    def bill(self, call: _Call) -> _Bill:
        parts = tuple(self.paid.values())
        return _Bill(call, self.used - sum(part.units for part in parts), parts)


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
    if meter is not None:
        meter.add(units)


def cached(
    most_bytes: int,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Cache a function's results. Each meter pays once for each result that it uses.

    `most_bytes` bounds the arguments and results as they are pickled. In memory a program takes
    about as much as that, and an automaton up to twenty times more.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        entries: LRUCache[_Call, _Entry[_Result]] = LRUCache(most_bytes, lambda entry: entry.size)
        lock = Lock()

        @wraps(function)
        def look_up(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            call = _Call(function, args, *kwargs.items())
            meter = _current.get() or _Meter(math.inf)
            with lock:
                entry = entries.get(call)
            if entry is None:
                # On a meter of its own, so that the bill is the same whoever comes first.
                own_meter = _Meter(meter.limit)
                token = _current.set(own_meter)
                try:
                    result = function(*args, **kwargs)
                finally:
                    _current.reset(token)
                size = _ENTRY_BYTES + len(pickle.dumps((args, kwargs, result)))
                entry = _Entry(result, own_meter.bill(call), size)
                if size <= most_bytes:
                    with lock:
                        entries[call] = entry
            meter.pay(entry.bill)
            return entry.result

        return look_up

    return decorate
