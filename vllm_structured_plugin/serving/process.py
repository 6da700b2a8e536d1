"""A compile process. It does one job at a time, and may be killed in the middle of any.

It runs either our own compiler or one grammar library. `handle.py` is the other end.
"""

from __future__ import annotations

import gc
import io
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
from typing import TypeVar

import psutil

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.errors import (
    MatchError,
    RefusalError,
    host_fault,
    over_limit,
    refusal,
)
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source, Translation, translate
from vllm_structured_plugin.libraries import loading
from vllm_structured_plugin.serving.protocol import HEADER_BYTES, Setup, Usage
from vllm_structured_plugin.serving.truncation import truncated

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


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    # This signal ends us at a job's deadline, whatever the server had set for it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no core file
    os.nice(_NICENESS)
    channel = socket.socket(fileno=int(sys.argv[1])).makefile("rwb")
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # the parent has gone
        setup: Setup = pickle.load(channel)
        if setup.library and setup.vocabulary:
            threading.stack_size(_LIBRARY_STACK_BYTES)
            serve = partial(_serve, channel, setup, _load_library(setup.library, setup.vocabulary))
        else:
            sys.setrecursionlimit(_OWN_RECURSION_LIMIT)
            threading.stack_size(_OWN_STACK_BYTES)
            serve = partial(_serve, channel, setup, partial(translate, limits=setup.limits))
        gc.freeze()  # what has been loaded so far stays for good, and need not be scanned
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        with ThreadPoolExecutor(1) as thread:  # only a new thread's stack can be given a size
            thread.submit(serve).result()


def _load_library(name: LibraryName, vocabulary: Vocabulary) -> Callable[[Source], Translation]:
    import numpy as np  # a process for our own compiler starts faster without it

    loaded = loading.load_library(name, vocabulary)

    def prepare(source: Source) -> Translation:
        """Do here all that the server will do before the first token."""
        prepared = loaded.prepare(source.text, source.syntax)
        trial = loaded.load(prepared).matcher()
        first_mask = np.zeros(vocabulary.words, np.int32)
        try:
            trial.fill(first_mask)
        except MatchError as error:
            raise refusal("unsupported", f"fails at its first token. {error}") from None
        if not first_mask.any() and not trial.is_complete():
            raise refusal("unsatisfiable", "allows no text at all.")
        return Translation(replace(source, text=prepared))

    return prepare


def _serve(channel: io.BufferedRWPair, setup: Setup, work: Callable[[_Job], Translation]) -> None:
    outcome: Translation | RefusalError | None = None
    while True:
        usage = _usage()
        reply = pickle.dumps((outcome, usage))
        channel.write(len(reply).to_bytes(HEADER_BYTES) + reply)
        channel.flush()
        job = pickle.load(channel)
        outcome = _outcome(partial(work, job), setup.limits, usage)
        if setup.truncates:
            outcome = truncated(outcome)


def _outcome(
    work: Callable[[], Translation], limits: Limits, usage: Usage
) -> Translation | RefusalError:
    try:
        return _run_within(limits, work, usage)
    except RefusalError as error:
        # A new error has no traceback, which would hold all that was built.
        return RefusalError(*error.problems)
    except (MemoryError, SystemError):  # CPython raises either when it cannot allocate
        pass
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without the message, which may quote a client
        return refusal("crash", f"made the compiler fail with {type(error).__name__}.")
    if not _could_map(limits.compile_memory_bytes):
        return host_fault("is short of memory")
    what = "needs too much memory to compile"
    return over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)


def _run_within(limits: Limits, work: Callable[[], Translation], usage: Usage) -> Translation:
    """Cap the memory that the work may add, and the CPU time that it may take."""
    usual_caps = resource.getrlimit(resource.RLIMIT_AS)
    _, hard_cap = usual_caps
    with suppress(OSError, ValueError):  # it is under a lower cap already
        cap = usage.mapped_bytes + limits.compile_memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard_cap))
    signal.setitimer(signal.ITIMER_PROF, min(limits.compile_timeout_s, _MAX_TIMER_S))
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual_caps)


def _could_map(size_bytes: int) -> bool:
    """Tell our own cap from a host that has no memory to give."""
    try:
        mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def _usage() -> Usage:
    memory = psutil.Process().memory_info()
    return Usage(time.process_time(), memory.vms, memory.rss)


if __name__ == "__main__":
    main()
