"""The grammar libraries run in other processes, where a slow compile or mask can be cut off.

`host.py` is the other end, and `matcher` documents the methods. A matcher here keeps its own tokens
and tells the runner only when it must ask something, so that a step is usually one round trip.
"""

from __future__ import annotations

import itertools
import math
import os
import signal
import time
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from threading import Lock, Semaphore, Thread
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.errors import (
    MatchError,
    RefusalError,
    crashed,
    host_fault,
    shutting_down,
    timed_out,
)
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries.host_protocol import INTERRUPTED, Call, Load, Reply
from vllm_structured_plugin.libraries.interface import (
    NO_TIME_LIMIT,
    Credit,
    TimeLimit,
    TooSlowError,
)

_PROCESSES_BYTES = 6 * 2**20  # what a grammar's keeper and runner add to the grammar's own size
_MAX_UNCACHED = 256  # grammars that only requests hold. Each has processes, so any more must wait.
_MAX_WAIT_S = 600.0  # for one of those to end
_REPLAY_SLACK = 4  # reading an output again may take this many times what it first took
_LOST = "The process that ran this grammar has died. Try again."


class Libraries:
    """It starts each library at its first use. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits, cache_bytes: int) -> None:
        """`cache_bytes` is the size of the cache that keeps their grammars."""
        self.mask_limit = NO_TIME_LIMIT
        self._vocabulary = vocabulary
        self._limits = limits
        self._places = Semaphore(_MAX_UNCACHED + cache_bytes // _PROCESSES_BYTES)
        self._locks = {name: Lock() for name in get_args(LibraryName)}
        self._hosts: dict[LibraryName, _Host] = {}
        self._is_closed = False

    def load(self, source: Source, max_cpu_s: float = math.inf) -> _Grammar:
        """Block until the grammar is compiled. Raises RefusalError."""
        if not self._places.acquire(timeout=_MAX_WAIT_S):
            raise host_fault("is running too many grammars")
        try:
            native = _Grammar(self, source, *self.start_keeper(source, max_cpu_s))
        except RefusalError:
            self._places.release()
            raise
        weakref.finalize(native, self._places.release)
        return native

    def start_keeper(self, source: Source, max_cpu_s: float = math.inf) -> tuple[Connection, int]:
        """Return the connection to the grammar's runner, and the grammar's size."""
        connection = self._connect(source.library)
        cpu_s = min(max_cpu_s, self._limits.compile_timeout_s)
        started = time.monotonic()
        try:
            connection.send(
                Load(source.text, source.syntax, cpu_s, self._limits.compile_memory_bytes)
            )
            outcome: int | RefusalError = connection.recv()
        except (EOFError, OSError):
            # Nothing waits for a keeper's status, but only so late can its deadline have come.
            outcome = timed_out(cpu_s) if time.monotonic() - started >= cpu_s else crashed()
        if isinstance(outcome, RefusalError):
            connection.close()
            raise shutting_down() if self._is_closed else outcome
        return connection, outcome

    def close(self) -> None:
        self._is_closed = True
        for host in list(self._hosts.values()):
            host.end()

    def _connect(self, name: LibraryName) -> Connection:
        """Return a connection to a keeper that has started."""
        try:
            with self._locks[name]:
                if self._is_closed:
                    raise shutting_down()
                if name not in self._hosts or not self._hosts[name].is_alive:
                    self._hosts[name] = _Host(name, self._vocabulary)
                connection = self._hosts[name].connect()
            connection.recv()
        except (EOFError, OSError):
            raise host_fault("could not start a process for this grammar") from None
        return connection


class _Host:
    def __init__(self, name: LibraryName, vocabulary: Vocabulary) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = children.start(f"{__package__}.host", theirs.fileno())
        self._connection.send((name, vocabulary))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def connect(self) -> Connection:
        """Return a connection to a new keeper."""
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return ours

    def end(self) -> None:
        """End the host and all that it has forked."""
        if self.is_alive:
            self._process.kill()
            with suppress(ProcessLookupError):  # it had not yet made its group
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class _Grammar:
    def __init__(
        self, libraries: Libraries, source: Source, connection: Connection, size_bytes: int
    ) -> None:
        self.size_bytes = size_bytes + _PROCESSES_BYTES
        self.generation = 0  # counts the runners that have died, each with all matchers
        self._libraries = libraries
        self._source = source
        self._connection: Connection | None = connection
        self._reloading: Thread | None = None
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()  # a finalizer adds to it, on any thread

    def matcher(self, credit: Credit | None = None) -> _Matcher:
        number = next(self._numbers)
        created = _Matcher(self, number, self._libraries.mask_limit, credit or Credit())
        weakref.finalize(created, self._dropped.append, number)
        return created

    def call(
        self, number: int, undone: int, tokens: list[int], *, wants_mask: bool, deadline_s: float
    ) -> Reply:
        """Ask the runner. Only one thread at a time may do so."""
        if self._connection is None:
            raise self._lost()
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        call = Call(number, undone, tokens, wants_mask, deadline_s, dropped)
        try:
            self._connection.send(tuple(call))
            reply = self._connection.recv()
        except (EOFError, OSError):
            self._connection = None
            self.generation += 1
            raise self._lost() from None
        if reply is INTERRUPTED:
            self.generation += 1
            raise TooSlowError
        if isinstance(reply, str):
            raise MatchError(reply)
        return Reply(*reply)

    def _lost(self) -> MatchError:
        """The grammar is loaded again for later requests. A step cannot wait for that."""
        if self._reloading is None or not self._reloading.is_alive():
            self._reloading = Thread(target=self._reload, name="structured-reload", daemon=True)
            self._reloading.start()
        return MatchError(_LOST)

    def _reload(self) -> None:
        with suppress(RefusalError):
            self._connection, _ = self._libraries.start_keeper(self._source)


class _Matcher:
    def __init__(self, native: _Grammar, number: int, limit: TimeLimit, credit: Credit) -> None:
        self._native = native
        self._number = number
        self._limit = limit
        self._credit = credit
        self._cpu_s = 0.0  # of all its calls
        self._tokens: list[int] = []
        self._known: Reply | None = None  # about the position after all of the tokens
        # The runner has consumed so many of the tokens, and then so many that were rolled back.
        self._sent = 0
        self._undone = 0
        self._generation = native.generation

    def consume(self, token: int) -> bool:
        if self._known is not None and _has_bit(self._known.mask, token):
            self._tokens.append(token)
            self._known = None
        else:
            length = len(self._tokens)
            self._ask([token], wants_mask=False)
            if len(self._tokens) == length:
                return False
        self._credit.used_s = max(self._credit.used_s - self._limit.earned_s, 0.0)
        return True

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._known = None
        if self._sent > len(self._tokens):
            self._undone += self._sent - len(self._tokens)
            self._sent = len(self._tokens)

    def fill(self, row: NDArray[np.int32]) -> None:
        known = self._known
        if known is None or not known.mask:
            known = self._ask([], wants_mask=True)
        row[:] = np.frombuffer(known.mask, np.int32)

    def is_complete(self) -> bool:
        return (self._known or self._ask([], wants_mask=False)).is_complete

    def _ask(self, tried: list[int], *, wants_mask: bool) -> Reply:
        """Bring the runner up to date, and keep those of the tried tokens that it takes."""
        if self._credit.is_spent:
            raise TooSlowError
        if self._generation != self._native.generation:
            # Another request has killed the runner, so this one is not charged for starting over.
            self._generation = self._native.generation
            self._sent = 0
            self._undone = 0
            deadline_s = self._limit.allowance_s + _REPLAY_SLACK * self._cpu_s
            self._send([], wants_mask=False, deadline_s=deadline_s)
        deadline_s = max(self._limit.allowance_s - self._credit.used_s, self._limit.usual_s)
        try:
            reply = self._send(tried, wants_mask=wants_mask, deadline_s=deadline_s)
        except TooSlowError:
            self._credit.is_spent = True
            raise
        self._cpu_s += reply.cpu_s
        if reply.cpu_s > self._limit.usual_s:
            self._credit.used_s += reply.cpu_s
        return reply

    def _send(self, tried: list[int], *, wants_mask: bool, deadline_s: float) -> Reply:
        unsent = self._tokens[self._sent :]
        reply = self._native.call(
            self._number, self._undone, unsent + tried, wants_mask=wants_mask, deadline_s=deadline_s
        )
        if reply.taken < len(unsent):
            raise MatchError("The grammar library rejected a token that its own mask had allowed.")
        self._tokens += tried[: reply.taken - len(unsent)]
        self._sent = len(self._tokens)
        self._undone = 0
        self._known = reply
        return reply


def _has_bit(mask: bytes, token: int) -> bool:
    """The mask's words are little-endian. An empty one has no bits."""
    byte, bit = divmod(token, 8)
    return byte < len(mask) and bool(mask[byte] >> bit & 1)
