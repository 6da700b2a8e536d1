"""`[\\x4e00-\\x9fff]`, which its author means as a range of Chinese characters.

To Python and JavaScript `\\x` takes two digits, so this is "N", "0", a range from "0" on, and "f".
Nobody means that: it takes in all digits and letters of ASCII, and no Chinese at all.
"""

from __future__ import annotations

import re

_ESCAPE = re.compile(r"\\x([0-9a-fA-F]{3,5})-\\x([0-9a-fA-F]{3,5})|\\.", re.DOTALL)


def mended(text: str) -> str:
    """With `\\u` or `\\U` at both ends of such a range."""
    return _ESCAPE.sub(_mended_range, text) if "-\\x" in text else text


def _mended_range(escape: re.Match[str]) -> str:
    if escape[1] is None:
        return escape[0]
    low, high = (int(digits, 16) for digits in escape.groups())
    return f"{_spelled(low)}-{_spelled(high)}"


def _spelled(point: int) -> str:
    return rf"\u{point:04x}" if point <= 0xFFFF else rf"\U{point:08x}"
