"""Starts, lends and ends the compile processes of one pool."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Generic

from vllm_structured_plugin.common.errors import shutting_down
from vllm_structured_plugin.serving import affinity
from vllm_structured_plugin.serving.handle import LostProcessError, ProcessHandle, Result
from vllm_structured_plugin.serving.protocol import Setup

# docs/operating.md gives these figures to operators.
_MAX_IDLE = 4
_MAX_IDLE_OF_A_LIBRARY = 1


class Fleet(Generic[Result]):
    """Our own compiler starts quickly, so a process is kept ready. A library takes seconds."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._starts_quickly = setup.library is None
        self._most_idle = _MAX_IDLE if self._starts_quickly else _MAX_IDLE_OF_A_LIBRARY
        self._idle: list[ProcessHandle[Result]] = []  # the least recently used first
        self._busy: set[ProcessHandle[Result]] = set()
        self._reaping: set[asyncio.Task[None]] = set()
        self.is_closed = False

    def keep_one_ready(self) -> None:
        if self._starts_quickly and not self._idle and not self.is_closed:
            with suppress(OSError):  # the next job tries again, and reports it
                self._idle.append(ProcessHandle(self._setup))

    def borrow(self, text: str) -> ProcessHandle[Result]:
        """The process that is best placed to compile this. Raises LostProcessError."""
        if self.is_closed:
            raise shutting_down()
        pieces = affinity.pieces_of(text)
        process = self._take_idle(pieces) or self._start()
        process.history.add(pieces)
        self._busy.add(process)
        return process

    def give_back(self, process: ProcessHandle[Result]) -> None:
        self._busy.remove(process)
        if self.is_closed:
            return
        if not process.is_reusable:
            self._end(process)
            self.keep_one_ready()
            return
        self._idle.append(process)
        if len(self._idle) > self._most_idle:
            self._end(self._idle.pop(0))

    def close(self) -> None:
        """Returns once the processes have gone."""
        self.is_closed = True
        for process in (*self._idle, *self._busy):
            process.kill()
            process.wait()

    def _take_idle(self, pieces: frozenset[int]) -> ProcessHandle[Result] | None:
        while self._idle:
            # Of equals, the most recently used has the most in its caches.
            process = max(reversed(self._idle), key=lambda idle: idle.history.overlap(pieces))
            self._idle.remove(process)
            if process.is_alive:
                return process
            self._end(process)
        return None

    def _start(self) -> ProcessHandle[Result]:
        try:
            return ProcessHandle(self._setup)
        except OSError as error:
            raise LostProcessError(f"it could not be started: {error}") from None

    def _end(self, process: ProcessHandle[Result]) -> None:
        process.kill()
        reaping = asyncio.create_task(process.reap())
        self._reaping.add(reaping)
        reaping.add_done_callback(self._reaping.discard)
