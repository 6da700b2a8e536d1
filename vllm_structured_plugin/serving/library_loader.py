"""Loads grammars into their libraries, so that slow ones cannot hold up quick ones."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries.hosted import Libraries
from vllm_structured_plugin.libraries.interface import NativeGrammar
from vllm_structured_plugin.serving.queue import Queue, Ticket, leave

_QUICK_S = 1.0  # of CPU time; a grammar that needs more starts again among the slow ones
_QUICK_SLOTS = 4
_SLOW_SLOTS = 2


class _Slots:
    """A load blocks a thread, and goes on even if its request is cancelled."""

    def __init__(self, libraries: Libraries, count: int) -> None:
        self.threads = ThreadPoolExecutor(count, "structured-load")
        self._libraries = libraries
        self._queue = Queue(count, slots_for_large=count)

    async def load(self, source: Source, max_cpu_s: float, *, may_shed: bool) -> NativeGrammar:
        ticket = Ticket(is_large=True, may_shed=may_shed)
        try:
            await self._queue.enter(ticket)
            loading = self.threads.submit(self._libraries.load, source, max_cpu_s)
            return await asyncio.wrap_future(loading)
        finally:
            leave(ticket)


class LibraryLoader:
    """Only the compiler's thread may use it."""

    def __init__(self, libraries: Libraries, compile_timeout_s: float) -> None:
        self._compile_timeout_s = compile_timeout_s
        self._quick = _Slots(libraries, _QUICK_SLOTS)
        self._slow = _Slots(libraries, _SLOW_SLOTS)

    async def load(self, source: Source, *, may_shed: bool) -> NativeGrammar:
        """Raises RefusalError."""
        if self._compile_timeout_s > _QUICK_S:
            try:
                return await self._quick.load(source, _QUICK_S, may_shed=may_shed)
            except RefusalError as error:
                if error.problems[0].category != "timeout":
                    raise
        return await self._slow.load(source, self._compile_timeout_s, may_shed=may_shed)

    def close(self) -> None:
        self._quick.threads.shutdown(wait=False)
        self._slow.threads.shutdown(wait=False)
