"""A compile process. It does one job at a time, and may be killed in the middle of any.

It runs either our own compiler or one grammar library. `handle.py` starts it and talks to it.
"""

from __future__ import annotations

import gc
import mmap
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.errors import (
    MatchError,
    RefusalError,
    host_fault,
    over_limit,
    refusal,
)
from vllm_structured_plugin.compiler import translate as route
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries import interface
from vllm_structured_plugin.serving import protocol, truncation
from vllm_structured_plugin.serving.protocol import LibrarySetup, Reply, Setup

_Job = TypeVar("_Job")

# Our compiler recurses over a schema. The options bound how deeply; Python's defaults must not.
_OWN_STACK_BYTES = 512 * 2**20
_OWN_RECURSION_LIMIT = 100_000
# Half of what a server's thread has, so that what survives here survives there.
_LIBRARY_STACK_BYTES = 4 * 2**20
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compile builds many small objects, and keeps most
# The scheduler thread comes first. At 5 a compile still gets a quarter of a core that is busy.
_NICENESS = 5
_MAX_TIMER_S = 10**8  # the most that `setitimer` takes everywhere
_RECEIVE_BYTES = 2**16


class _Memory(NamedTuple):
    mapped_bytes: int
    resident_bytes: int


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._received = bytearray()

    def receive(self) -> bytearray:
        while (pickled := protocol.take(self._received)) is None:
            data = self._socket.recv(_RECEIVE_BYTES)
            if not data:
                raise EOFError
            self._received += data
        return pickled

    def reply(self, outcome: object, memory: _Memory) -> None:
        reply = Reply(outcome, time.process_time(), memory.resident_bytes)
        self._socket.sendall(protocol.encode(reply))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    # This signal ends us at a job's deadline, whatever the server had set for it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no core file
    os.nice(_NICENESS)
    channel = _Channel(int(sys.argv[1]))
    with suppress(EOFError, OSError):  # the parent has gone
        setup: Setup = pickle.loads(channel.receive())
        if setup.library is None:
            sys.setrecursionlimit(_OWN_RECURSION_LIMIT)
            translate = partial(route.translate, limits=setup.limits)
            _serve_on_a_thread(channel, setup, translate, _OWN_STACK_BYTES)
        else:
            prepare = _load_library(setup.library)
            _serve_on_a_thread(channel, setup, prepare, _LIBRARY_STACK_BYTES)


def _load_library(library: LibrarySetup) -> Callable[[Source], Source]:
    import numpy as np  # a process for our own compiler starts faster without it

    loaded = interface.create(library.name, library.vocabulary)

    def prepare(source: Source) -> Source:
        """Do here all that the server will do before the first token."""
        prepared = loaded.prepare(source.text, source.syntax)
        trial = loaded.load(prepared).matcher()
        first_mask = np.zeros(library.vocabulary.words, np.int32)
        try:
            trial.fill(first_mask)
        except MatchError as error:
            raise refusal("unsupported", f"fails at its first token. {error}") from None
        if not first_mask.any() and not trial.is_complete():
            raise refusal("unsatisfiable", "allows no text at all.")
        return replace(source, text=prepared)

    return prepare


def _serve_on_a_thread(
    channel: _Channel, setup: Setup, work: Callable[[_Job], object], stack_bytes: int
) -> None:
    """Only a new thread's stack can be given a size."""
    gc.freeze()  # what has been loaded so far stays for good, and need not be scanned
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    threading.stack_size(stack_bytes)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, channel, setup, work).result()


def _serve(channel: _Channel, setup: Setup, work: Callable[[_Job], object]) -> None:
    outcome: object = None
    while True:
        memory = _memory()
        channel.reply(outcome, memory)
        job = pickle.loads(channel.receive())
        outcome = _outcome(partial(work, job), setup.limits, memory)
        if setup.is_brief:
            outcome = truncation.of_outcome(outcome)


def _outcome(work: Callable[[], object], limits: Limits, memory: _Memory) -> object:
    try:
        return _run_within(limits, work, memory)
    except RefusalError as error:
        return RefusalError(
            *error.problems
        )  # without the traceback, which holds all that was built
    except (MemoryError, SystemError):  # CPython raises either when it cannot allocate
        pass
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without the message, which may quote a client
        return refusal("crash", f"made the compiler fail with {type(error).__name__}.")
    if not _could_map(limits.compile_memory_bytes):
        return host_fault("is short of memory")
    what = "needs too much memory to compile"
    return over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)


def _run_within(limits: Limits, work: Callable[[], object], memory: _Memory) -> object:
    """Cap the memory that the work may add, and the CPU time that it may take."""
    usual_caps = resource.getrlimit(resource.RLIMIT_AS)
    _, hard_cap = usual_caps
    if memory.mapped_bytes:
        with suppress(OSError, ValueError):  # under a lower cap already
            cap = memory.mapped_bytes + limits.compile_memory_bytes
            resource.setrlimit(resource.RLIMIT_AS, (cap, hard_cap))
    signal.setitimer(signal.ITIMER_PROF, min(limits.compile_timeout_s, _MAX_TIMER_S))
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual_caps)


def _could_map(size_bytes: int) -> bool:
    """If not, it was the host that denied a job its memory, and not our cap."""
    try:
        mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def _memory() -> _Memory:
    """Zero, without /proc."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as figures:
            mapped, resident, *_ = figures.read().split()
    except OSError:
        return _Memory(0, 0)
    return _Memory(int(mapped) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE)


if __name__ == "__main__":
    main()
