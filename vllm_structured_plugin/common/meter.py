"""Count what a compile builds, so that a constraint that explodes is refused early.

A compile runs inside `metered(limit)`, and every loop whose length a client can choose calls
`spend`. Unlike a deadline, the count does not depend on how busy the machine is.

Nor may it depend on what was compiled before. So a function that spends is cached with `cached`,
whose results cost the same whether they are computed or found.
"""

from __future__ import annotations

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from operator import attrgetter
from threading import Lock
from typing import Generic, ParamSpec, TypeVar

from vllm_structured_plugin.common.errors import over_limit

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ENTRY_BYTES = 128  # added to each entry's size, for its bill and its slot in the cache
_units = attrgetter("units")


class _Call:
    """A call is a function and its arguments. They may be long, so they are hashed once."""

    __slots__ = ("_hash", "_parts", "units")

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)
        self.units = 0  # what it spent, without the cached calls that it made

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._parts == other._parts


@dataclass(frozen=True)
class _Entry(Generic[_Result]):
    call: _Call
    result: _Result
    bill: frozenset[_Call]  # the call, and every cached call that its result took
    size: int


@dataclass
class _Meter:
    limit: float
    used: int = 0
    paid: set[_Call] = field(default_factory=set)

    def add(self, units: int) -> None:
        self.used += units
        if self.used > self.limit:
            raise over_limit("expands to too many states", "max_expanded_size", self.limit)

    def pay(self, bill: frozenset[_Call]) -> None:
        if due := bill - self.paid:
            self.paid |= due
            self.add(sum(map(_units, due)))


class _Cache(Generic[_Result]):
    """This cache evicts the least recently used entries."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[_Call, _Entry[_Result]] = OrderedDict()
        self._lock = Lock()

    def get(self, call: _Call) -> _Entry[_Result] | None:
        with self._lock:
            entry = self._entries.get(call)
            if entry is not None:
                self._entries.move_to_end(entry.call)
        return entry

    def put(self, entry: _Entry[_Result]) -> None:
        with self._lock:
            if entry.size > self._max_bytes or entry.call in self._entries:
                return
            self._entries[entry.call] = entry
            self._bytes += entry.size
            while self._bytes > self._max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self._bytes -= oldest.size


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
    """Count the units, and raise RefusalError past the limit. Outside `metered`, do nothing.

    A unit is one state, edge, alternative or instruction. Callers weight slower or quicker work
    roughly against that, so changing a weight changes which constraints are accepted.
    """
    meter = _current.get()
    if meter is not None:
        meter.add(units)


def require(units: int) -> None:
    """Refuse at once if so many units, which are sure to be spent, are more than the limit."""
    meter = _current.get()
    if meter is not None and units > meter.limit:
        meter.add(units)


def cached(
    max_bytes: int,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Cache a function's results. Each meter pays once for each result that it uses.

    `max_bytes` bounds the arguments and results as they are pickled. In memory a program takes
    about as much as that, and an automaton up to twenty times more.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        cache: _Cache[_Result] = _Cache(max_bytes)

        @wraps(function)
        def look_up(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            call = _Call(function, args, *kwargs.items())
            meter = _current.get() or _Meter(math.inf)
            entry = cache.get(call)
            if entry is None:
                # A meter of its own makes the cost the same whichever compile comes first.
                own_meter = _Meter(meter.limit)
                token = _current.set(own_meter)
                try:
                    result = function(*args, **kwargs)
                finally:
                    _current.reset(token)
                call.units = own_meter.used - sum(map(_units, own_meter.paid))
                size = _ENTRY_BYTES + len(pickle.dumps((args, kwargs, result)))
                entry = _Entry(call, result, frozenset({call, *own_meter.paid}), size)
                cache.put(entry)
            meter.pay(entry.bill)
            return entry.result

        return look_up

    return decorate
