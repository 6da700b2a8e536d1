"""A memo for what is computed from the table's ids. `Table.new_cache` makes one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class IdCache(dict[Key, Value]):
    """It is emptied when it is full, and when the table is cleared."""

    def __init__(self, compute: Callable[[Key], Value], max_size: int) -> None:
        self._compute = compute
        self._max_size = max_size

    def __missing__(self, key: Key) -> Value:
        if len(self) >= self._max_size:
            self.clear()
        value = self[key] = self._compute(key)
        return value
