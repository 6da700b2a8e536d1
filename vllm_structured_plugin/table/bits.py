"""Single tokens in a packed row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


def allows(row: Any, token: int) -> bool:
    return 0 <= token < 32 * len(row) and bool(int(row[token >> 5]) >> (token & 31) & 1)


def set_bit(row: Any, token: int, allowed: bool) -> None:
    if 0 <= token < 32 * len(row) and allows(row, token) != allowed:
        row.view(np.uint32)[token >> 5] ^= np.uint32(1 << (token & 31))


def allow_only(row: Any, tokens: Iterable[int]) -> None:
    row.fill(0)
    for token in tokens:
        set_bit(row, token, True)
