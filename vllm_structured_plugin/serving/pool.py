"""A pool of compile processes, in which slow jobs cannot hold up quick ones.

1. Nobody knows which jobs are slow, so each starts in the quick queue.
2. A job that has taken `_QUICK_S` of CPU time moves to a slot of the slow queue.
3. If none is free, it may go on for as long as an honest text of its length takes.
4. After that its process is killed, and it waits in the slow queue to start again.
5. Once the slow queue holds two minutes of work, it turns away its oldest jobs.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
from collections import deque
from contextlib import suppress

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import host_fault, shutting_down
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Translation
from vllm_structured_plugin.serving.handle import LostProcessError, ProcessHandle
from vllm_structured_plugin.serving.protocol import Setup
from vllm_structured_plugin.serving.queue import Queue, Ticket, leave

logger = logging.getLogger("vllm.structured_plugin")

_QUICK_SLOTS = 4
_QUICK_SLOTS_FOR_LARGE = 2  # these jobs may take seconds, so the others keep slots of their own
_SLOW_SLOTS = 3
_LARGE_TEXT = 8192  # characters: about a dozen tools

_QUICK_S = 0.15  # a usual schema takes a few milliseconds
_S_PER_CHARACTER = 1e-5  # a list of tools takes about a third of this
_MAX_ALLOWANCE_S = 3.0
_POLL_S = 0.05
_MAX_BACKLOG_S = 120

_MAX_IDLE = 4


class Pool:
    """Only the compiler's thread may use it, once that has started."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits, *, truncates: bool) -> None:
        self._limits = limits
        self._pickled_setup = pickle.dumps(Setup(limits, truncates, vocabulary))
        self._quick = Queue(_QUICK_SLOTS, slots_for_large=_QUICK_SLOTS_FOR_LARGE)
        self._slow = Queue(_SLOW_SLOTS, slots_for_large=_SLOW_SLOTS)
        self._latest_slow_s = deque([_QUICK_S], maxlen=_SLOW_SLOTS)
        self._idle: list[ProcessHandle] = []
        self._processes: list[ProcessHandle] = []
        self._is_closed = False

    def warm_up(self) -> None:
        """Have a process ready."""
        if not self._idle and not self._is_closed:
            with suppress(LostProcessError):  # the next job tries again, and reports it
                self._idle.append(self._start())

    async def run(self, job: Constraint, *, may_shed: bool) -> Translation:
        """Translate a constraint. Raises RefusalError."""
        ticket = Ticket(len(job.text) >= _LARGE_TEXT, may_shed)
        has_lost_a_process = False
        try:
            await self._quick.enter(ticket)
            while not self._is_closed:
                try:
                    if translation := await self._attempt(job, ticket):
                        return translation
                    await self._slow.enter(ticket)
                except LostProcessError as error:
                    if self._is_closed:
                        break
                    logger.warning("A compile process was lost: %s.", error)
                    if has_lost_a_process:
                        raise host_fault("has lost its compile process") from None
                    has_lost_a_process = True
            raise shutting_down()
        finally:
            leave(ticket)

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.kill()
            process.child.wait()

    async def _attempt(self, job: Constraint, ticket: Ticket) -> Translation | None:
        """Run the job on one process. Return None if it is slow, and the slow queue is full."""
        allowance_s = min(_QUICK_S + len(job.text) * _S_PER_CHARACTER, _MAX_ALLOWANCE_S)
        process = self._take()
        process.submit(job)
        cpu_s = 0.0
        try:
            while not await process.is_done_within(_POLL_S):
                cpu_s = process.job_cpu_s()  # so that a busy host makes no job look slow
                if ticket.queue is self._quick and cpu_s > _QUICK_S:
                    has_moved = self._slow.enter_if_free(ticket)
                    if not has_moved and cpu_s > allowance_s:
                        return None
            if ticket.queue is self._slow:
                # The least of the latest times keeps one outlier from turning anyone away.
                self._latest_slow_s.append(max(cpu_s, _QUICK_S))
                job_s = min(self._latest_slow_s)
                self._slow.limit_waiting(int(_MAX_BACKLOG_S * _SLOW_SLOTS / job_s))
            return process.result()
        except asyncio.CancelledError:
            # Most jobs are about to end. To wait is cheaper than a new process with empty caches.
            await process.is_done_within(_QUICK_S)
            raise
        finally:
            await self._give_back(process)

    def _take(self) -> ProcessHandle:
        """Return the process that was used last, since it has the most tools in its cache."""
        while self._idle:
            process = self._idle.pop()
            if process.is_alive:
                return process
            process.kill()
        return self._start()

    def _start(self) -> ProcessHandle:
        process = ProcessHandle(self._pickled_setup, self._limits)
        self._processes = [*(other for other in self._processes if other.is_alive), process]
        return process

    async def _give_back(self, process: ProcessHandle) -> None:
        if process.is_reusable:
            self._idle.append(process)
            if len(self._idle) <= _MAX_IDLE:
                return
            process = self._idle.pop(0)
        process.kill()
        self.warm_up()
        await process.has_exited()
