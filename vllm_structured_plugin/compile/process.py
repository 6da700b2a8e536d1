"""The sandbox's own process. It compiles one constraint at a time, and may be killed at any."""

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
from typing import Any, TypeVar

from vllm_structured_plugin.compile import route
from vllm_structured_plugin.compile.route import Source
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.engines import matcher
from vllm_structured_plugin.errors import MatchError, RefusalError, over_limit, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

Result = TypeVar("Result")

_OWN_STACK = 512 * 2**20
# Half of what a server's thread has, so that what survives here survives there.
_ENGINE_STACK = 4 * 2**20
_GRACE_S = 5


def _serve(connection: Connection, limits: Options, work: Callable[[Any], Any]) -> None:
    connection.send(threading.get_native_id())
    while True:
        job = connection.recv()
        try:
            reply = _within(limits, partial(work, job))
        except RefusalError as error:
            reply = error
        except (MemoryError, SystemError):  # CPython raises either when it cannot allocate
            what = "needs too much memory to compile"
            reply = over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)
        except Exception as error:
            traceback.print_tb(error.__traceback__)
            reply = refusal("crash", f"made the compiler fail with {type(error).__name__}.")
        connection.send(reply)


def _trial(name: matcher.EngineName, vocabulary: Vocabulary) -> Callable[[Source], Source]:
    import numpy as np  # workers for our own compiler start faster without it

    engine = matcher.create(name, vocabulary)

    def try_out(source: Source) -> Source:
        """Do here all that the server will do before the first token."""
        prepared = engine.prepare(source.text, source.syntax)
        trial, row = engine.load(prepared).matcher(), np.zeros(vocabulary.words, np.int32)
        try:
            trial.fill(row)
        except MatchError as error:
            raise refusal("unsupported", f"fails at its first token. {error}") from None
        if not row.any() and not trial.is_complete():
            raise refusal("unsatisfiable", "allows no text at all.")
        return replace(source, text=prepared)

    return try_out


def _within(limits: Options, work: Callable[[], Result]) -> Result:
    """Cap the memory that the work may add. The alarm ends a worker whose parent has died."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(OSError, ValueError):  # without /proc, or under a lower cap already
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + limits.compile_memory_bytes, before[1]))
    signal.alarm(min(math.ceil(limits.compile_timeout_s) + _GRACE_S, 2**31 - 1))
    try:
        return work()
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)  # the scheduler thread comes first
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):  # the parent has gone
        limits, engine = connection.recv()
        work = _trial(*engine) if engine else partial(route.translate, limits=limits)
        gc.freeze()
        gc.set_threshold(50_000)
        if not engine:
            sys.setrecursionlimit(100_000)
        threading.stack_size(_ENGINE_STACK if engine else _OWN_STACK)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_serve, connection, limits, work).result()


if __name__ == "__main__":
    main()
