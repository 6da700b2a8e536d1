"""A grammar library that runs in other processes, where a slow mask can be cut off.

`host.py` is the other end, and `matcher` documents the methods. A matcher here keeps its own tokens
and tells the runner only when it must ask something, so that a step is usually one round trip.
"""

from __future__ import annotations

import itertools
import subprocess
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from threading import Lock, Semaphore, Thread

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.errors import MatchError, RefusalError, host_fault
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.host_protocol import INTERRUPTED, Call, Reply
from vllm_structured_plugin.libraries.interface import Credit, TimeLimit, TooSlowError

_PROCESSES_BYTES = 6 * 2**20  # what a grammar's keeper and runner add to the grammar's own size
_MAX_UNCACHED = 256  # grammars that only requests hold. Each has processes, so any more must wait.
_MAX_WAIT_S = 600.0  # for one of those to end
_REPLAY_SLACK = 4  # reading an output again may take this many times what it first took
_LOST = "The process that ran this grammar has died. Try again."


class HostedLibrary:
    def __init__(
        self, name: LibraryName, vocabulary: Vocabulary, limit: TimeLimit, cache_bytes: int
    ) -> None:
        """`cache_bytes` is the size of the cache that keeps templates."""
        self.limit = limit
        self._setup = (name, vocabulary)
        self._places = Semaphore(_MAX_UNCACHED + cache_bytes // _PROCESSES_BYTES)
        self._lock = Lock()
        self._host: _Host | None = None

    def load(self, prepared: str) -> _Grammar:
        """Block until the grammar is loaded. Raises RefusalError if the host is at fault."""
        if not self._places.acquire(timeout=_MAX_WAIT_S):
            raise host_fault("is running too many grammars")
        try:
            native = _Grammar(self, prepared)
        except RefusalError:
            self._places.release()
            raise
        weakref.finalize(native, self._places.release)
        return native

    def start_keeper(self, prepared: str) -> tuple[Connection, int]:
        """Return the connection to the grammar's runner, and the grammar's size."""
        try:
            with self._lock:
                if self._host is None or not self._host.is_alive:
                    self._host = _Host(*self._setup)
                connection = self._host.connect()
            connection.send_bytes(prepared.encode())
            return connection, connection.recv()
        except (EOFError, OSError):
            raise host_fault("could not start a process for this grammar") from None


class _Host:
    def __init__(self, name: LibraryName, vocabulary: Vocabulary) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = children.start(f"{__package__}.host", theirs.fileno())
        weakref.finalize(self, _end, self._process)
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


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class _Grammar:
    def __init__(self, library: HostedLibrary, prepared: str) -> None:
        connection, size_bytes = library.start_keeper(prepared)
        self.size_bytes = size_bytes + _PROCESSES_BYTES
        self.generation = 0  # counts the runners that have died, each with all matchers
        self._library = library
        self._prepared = prepared
        self._connection: Connection | None = connection
        self._reloading: Thread | None = None
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()  # a finalizer adds to it, on any thread

    def matcher(self, credit: Credit | None = None) -> _Matcher:
        number = next(self._numbers)
        created = _Matcher(self, number, self._library.limit, credit or Credit())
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
            self._connection, _ = self._library.start_keeper(self._prepared)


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
