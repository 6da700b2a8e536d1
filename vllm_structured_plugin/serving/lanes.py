"""Bounds how many compiles run at once."""

from __future__ import annotations

import asyncio


class Lane:
    """A semaphore that serves the newest waiter first, so none queues behind a whole burst."""

    def __init__(self, places: int) -> None:
        self._free_places = places
        # Each waiter's turn, which says whether it got a place, and whether it may be shed.
        self._waiting: dict[asyncio.Future[bool], bool] = {}

    def enter_if_free(self) -> bool:
        if self._free_places == 0:
            return False
        self._free_places -= 1
        return True

    async def enter(self, *, may_shed: bool, max_waiting: int) -> bool:
        """Wait for a place. False if this waiter was shed."""
        if self.enter_if_free():
            return True
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = may_shed
        if may_shed:
            self.shed(max_waiting)
        try:
            return await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled() and turn.result():  # it was given a place just before
                self.leave()
            raise

    def leave(self) -> None:
        while self._waiting:
            turn, _ = self._waiting.popitem()
            if not turn.cancelled():
                turn.set_result(True)  # the place goes straight to that waiter
                return
        self._free_places += 1

    def shed(self, max_waiting: int) -> None:
        """Turn away the oldest waiters, who would be served last, until only that many are left."""
        excess = len(self._waiting) - max_waiting
        if excess <= 0:
            return
        sheddable = [turn for turn, may_shed in self._waiting.items() if may_shed]
        for turn in sheddable[:excess]:
            del self._waiting[turn]
            if not turn.cancelled():
                turn.set_result(False)
