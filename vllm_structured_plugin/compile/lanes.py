"""Bounds how many compiles run at once."""

from __future__ import annotations

from threading import Event, Lock


class Lane:
    """A semaphore that serves the newest waiter first, so none queues behind a whole burst."""

    def __init__(self, width: int) -> None:
        self._free = width
        self._lock = Lock()
        self._waiting: list[Event] = []

    def enter(self, most_waiting: int | None = None) -> bool:
        """False, at once, if it would have to wait with that many waiting already."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            if most_waiting is not None and len(self._waiting) >= most_waiting:
                return False
            turn = Event()
            self._waiting.append(turn)
        return turn.wait()

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.pop().set()
            else:
                self._free += 1
