"""Bounds how many compiles run at once, and how many may wait."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from vllm_structured_plugin.common.errors import host_fault

MAX_WAITING = 2048


@dataclass(eq=False)
class Ticket:
    """One job's claim to a slot."""

    is_large: bool
    may_shed: bool  # whether its client can try again
    queue: Queue | None = None  # the one whose slot it holds


class Queue:
    """A semaphore that serves the newest job first, so that none waits behind a whole burst."""

    def __init__(self, slots: int, *, slots_for_large: int) -> None:
        self._slots = slots
        self._slots_for_large = slots_for_large
        self._running: set[Ticket] = set()
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}  # the oldest first
        self._max_waiting = MAX_WAITING

    def enter_if_free(self, ticket: Ticket) -> bool:
        """Take a slot, and give up any in another queue."""
        large_jobs = sum(running.is_large for running in self._running)
        if len(self._running) == self._slots:
            return False
        if ticket.is_large and large_jobs == self._slots_for_large:
            return False
        leave(ticket)
        self._running.add(ticket)
        ticket.queue = self
        return True

    async def enter(self, ticket: Ticket) -> None:
        """Wait for a slot. Raises RefusalError if the job is shed."""
        if self.enter_if_free(ticket):
            return
        leave(ticket)
        self._waiting[ticket] = asyncio.get_running_loop().create_future()
        turn = self._waiting[ticket]
        self.limit_waiting(self._max_waiting)
        try:
            await turn
        finally:
            self._waiting.pop(ticket, None)

    def release(self, ticket: Ticket) -> None:
        self._running.remove(ticket)
        for waiting, turn in reversed(self._waiting.items()):
            if not turn.done() and self.enter_if_free(waiting):
                self._waiting.pop(waiting).set_result(None)
                break

    def limit_waiting(self, count: int) -> None:
        """Turn away the oldest jobs, which would be served last, while more than so many wait."""
        self._max_waiting = min(count, MAX_WAITING)
        excess = len(self._waiting) - self._max_waiting
        if excess <= 0:
            return
        for ticket in [ticket for ticket in self._waiting if ticket.may_shed][:excess]:
            turn = self._waiting.pop(ticket)
            if not turn.done():
                turn.set_exception(host_fault("has too many constraints to compile"))


def leave(ticket: Ticket) -> None:
    """Give up the ticket's slot, if it has one."""
    queue, ticket.queue = ticket.queue, None
    if queue:
        queue.release(ticket)
