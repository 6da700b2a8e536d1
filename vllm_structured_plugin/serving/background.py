"""The one thread on which all of a process's compiles wait, however many there are."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from contextvars import Context
from threading import Thread, current_thread

Work = Coroutine[None, None, None]


class Background:
    """An event loop of our own. Its thread starts at first use, which is after vLLM has forked."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        """`clean_up` runs at the end, and must make the other tasks finish."""
        self._clean_up = clean_up
        # Not epoll, whose state a forked child would share, and could change.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._tasks: dict[Work, asyncio.Task[None]] = {}
        self._is_stopping = asyncio.Event()
        self._thread = Thread(target=self._run, name="structured-compile", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self, work: Work) -> None:
        """For one thread at a time, and not after `stop`."""
        if not self.has_started:
            self._thread.start()
        # In an empty context, since the caller's would keep its request alive.
        self._loop.call_soon_threadsafe(self._create_task, work, context=Context())

    def cancel(self, work: Work) -> None:
        self._loop.call_soon_threadsafe(self._cancel_task, work)

    def stop(self) -> None:
        if not self.has_started:  # nor could it be, if the interpreter is exiting
            self._clean_up()
            self._loop.close()
            return
        self._loop.call_soon_threadsafe(self._is_stopping.set)
        if current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join()

    def _create_task(self, work: Work) -> None:
        self._tasks[work] = self._loop.create_task(work)
        self._tasks[work].add_done_callback(lambda _: self._tasks.pop(work))

    def _cancel_task(self, work: Work) -> None:
        if task := self._tasks.get(work):
            task.cancel()

    def _run(self) -> None:
        self._loop.run_until_complete(self._until_stopped())
        self._loop.close()

    async def _until_stopped(self) -> None:
        await self._is_stopping.wait()
        self._clean_up()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
