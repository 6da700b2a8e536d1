"""Bounds how many compiles run at once."""

from __future__ import annotations

from threading import Event, Lock


class Lane:
    """A semaphore that serves the newest waiter first, so none queues behind a whole burst."""

    def __init__(self, places: int) -> None:
        self._free_places = places
        self._lock = Lock()
        self._waiting: list[Event] = []

    def enter(self, most_waiting: int | None = None) -> bool:
        """Wait for a place. False, at once, if there is none and that many are waiting already."""
        with self._lock:
            if self._free_places > 0:
                self._free_places -= 1
                return True
            if most_waiting is not None and len(self._waiting) >= most_waiting:
                return False
            turn = Event()
            self._waiting.append(turn)
        turn.wait()
        return True

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.pop().set()  # the place goes straight to that waiter
            else:
                self._free_places += 1
