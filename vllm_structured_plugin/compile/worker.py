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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from vllm_structured_plugin.compile import route
from vllm_structured_plugin.compile.protocol import Signal, out_of_memory
from vllm_structured_plugin.compile.route import Source, Translation
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.engines import matcher
from vllm_structured_plugin.errors import MatchError, RefusalError, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

Result = TypeVar("Result")

_OWN_STACK = 512 * 2**20
# Half of what a server's thread has, so that what survives here survives there.
_ENGINE_STACK = 4 * 2**20
_GRACE_S = 5


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._engines: dict[str, matcher.Engine] = {}
        self._vocabulary: Vocabulary | None = None

    def serve(self) -> None:
        self._connection.send(Signal.READY)
        while True:
            constraint, limits = self._connection.recv()
            reply: Translation | RefusalError
            try:
                reply = self._compile(constraint, limits)
            except RefusalError as error:
                reply = route.named(constraint, error)
            except MemoryError:
                reply = route.named(constraint, out_of_memory(limits))
            except Exception as error:
                traceback.print_tb(error.__traceback__)
                reply = refusal("crash", f"The compiler failed with {type(error).__name__}.")
            self._connection.send(reply)

    def _compile(self, constraint: Constraint, limits: Options) -> Translation:
        found = _within(limits, lambda: route.translate(constraint, limits))
        source = found.target
        if not isinstance(source, Source):
            return found
        if source.engine not in self._engines:
            self._connection.send(Signal.NEEDS_VOCABULARY)
            self._vocabulary = self._connection.recv()
            self._engines[source.engine] = matcher.create(source.engine, self._vocabulary)
            self._connection.send(Signal.READY)
        threading.stack_size(_ENGINE_STACK)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(int).result()  # start the thread before memory is capped
            text = _within(limits, lambda: thread.submit(self._try, source).result())
        return replace(found, target=replace(source, text=text))

    def _try(self, source: Source) -> str:
        """Do here all that the server will do before the first token."""
        import numpy as np  # the other constraints start faster without it

        assert self._vocabulary
        engine, row = self._engines[source.engine], np.zeros(self._vocabulary.words, np.int32)
        prepared = engine.prepare(source.text, source.syntax)
        trial = engine.load(prepared).matcher()
        try:
            trial.fill(row)
        except MatchError as error:
            raise refusal("unsupported", f"fails at its first token. {error}") from None
        if not row.any() and not trial.is_complete():
            raise refusal("unsatisfiable", "allows no text at all.")
        return prepared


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
    def serve() -> None:
        with suppress(EOFError, OSError):  # the parent has gone
            _Worker(Connection(int(sys.argv[1]))).serve()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)  # the scheduler thread comes first
    gc.freeze()
    gc.set_threshold(50_000)
    sys.setrecursionlimit(100_000)
    threading.stack_size(_OWN_STACK)
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
