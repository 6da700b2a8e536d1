"""A compile process. It does one job at a time, and may be killed in the middle of any.

It runs either our own compiler or one grammar library. `handle.py` starts it and talks to it.
"""

from __future__ import annotations

import gc
import math
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_structured_plugin.compile import route
from vllm_structured_plugin.compile.handle import Job, LibrarySetup, Result, Setup
from vllm_structured_plugin.compile.route import Source
from vllm_structured_plugin.compile_limits import Limits
from vllm_structured_plugin.engines import matcher
from vllm_structured_plugin.errors import MatchError, RefusalError, over_limit, refusal

# Our compiler recurses over a schema. The options bound how deeply; Python's defaults must not.
_OWN_STACK_BYTES = 512 * 2**20
_OWN_RECURSION_LIMIT = 100_000
# Half of what a server's thread has, so that what survives here survives there.
_LIBRARY_STACK_BYTES = 4 * 2**20
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compile builds many small objects, and keeps most
_NICENESS = 5  # the scheduler thread comes first
_ALARM_AFTER_DEADLINE_S = 5
_LONGEST_ALARM_S = 2**31 - 1  # `signal.alarm` takes a C int


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no core file
    os.nice(_NICENESS)
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):  # the parent has gone
        setup: Setup = connection.recv()
        if setup.library is None:
            sys.setrecursionlimit(_OWN_RECURSION_LIMIT)
            translate = partial(route.translate, limits=setup.limits)
            _serve_on_a_thread(connection, setup.limits, translate, _OWN_STACK_BYTES)
        else:
            prepare = _load_library(setup.library)
            _serve_on_a_thread(connection, setup.limits, prepare, _LIBRARY_STACK_BYTES)


def _load_library(library: LibrarySetup) -> Callable[[Source], Source]:
    import numpy as np  # a process for our own compiler starts faster without it

    loaded = matcher.create(library.name, library.vocabulary)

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
    connection: Connection, limits: Limits, work: Callable[[Job], Result], stack_bytes: int
) -> None:
    """Only a new thread's stack can be given a size."""
    gc.freeze()  # what has been loaded so far stays for good, and need not be scanned
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    threading.stack_size(stack_bytes)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, connection, limits, work).result()


def _serve(connection: Connection, limits: Limits, work: Callable[[Job], Result]) -> None:
    connection.send(threading.get_native_id())
    while True:
        job = connection.recv()
        connection.send(_reply(job, limits, work))


def _reply(job: Job, limits: Limits, work: Callable[[Job], Result]) -> Result | RefusalError:
    try:
        return _run_within(limits, partial(work, job))
    except RefusalError as error:
        return error
    except (MemoryError, SystemError):  # CPython raises either when it cannot allocate
        what = "needs too much memory to compile"
        return over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without the message, which may quote a client
        return refusal("crash", f"made the compiler fail with {type(error).__name__}.")


def _run_within(limits: Limits, work: Callable[[], Result]) -> Result:
    """Cap the memory that the work may add, and the time that it may take."""
    usual_caps = resource.getrlimit(resource.RLIMIT_AS)
    _, hard_cap = usual_caps
    with suppress(OSError, ValueError):  # without /proc, or under a lower cap already
        cap = _mapped_bytes() + limits.compile_memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard_cap))
    # The parent kills us at the deadline. The alarm does so if the parent has died.
    alarm_s = math.ceil(limits.compile_timeout_s) + _ALARM_AFTER_DEADLINE_S
    signal.alarm(min(alarm_s, _LONGEST_ALARM_S))
    try:
        return work()
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, usual_caps)


def _mapped_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return pages * resource.getpagesize()


if __name__ == "__main__":
    main()
