"""Repair `[\\x4e00-\\x9fff]`, which its author means as a range of Chinese characters.

To Python and JavaScript `\\x` takes two digits, so this is "N", "0", a range from "0" on, and "f".
Nobody means that: it takes in all digits and letters of ASCII, and no Chinese at all.
"""

from __future__ import annotations

import re

_CLASS = re.compile(r"\[(?:[^]\\]|\\.)*+\]?|\\.", re.DOTALL)
_ESCAPE = re.compile(r"\\x([0-9a-fA-F]{3,6})|\\.", re.DOTALL)
_RANGE = re.compile(r"\\x([0-9a-fA-F]{2,6})-\\x([0-9a-fA-F]{3,6})|\\.", re.DOTALL)


def repaired(text: str) -> str:
    """Write `\\u` or `\\U` for each long escape in a class that has such a range."""
    return _CLASS.sub(_repaired_class, text) if "-\\x" in text else text


def _repaired_class(found: re.Match[str]) -> str:
    ranges = [ends.groups() for ends in _RANGE.finditer(found[0]) if ends[1]]
    if not any(_is_wide(low, high) for low, high in ranges):
        return found[0]
    return _ESCAPE.sub(_repaired_escape, found[0])


def _is_wide(low: str, high: str) -> bool:
    """`[\\x30-\\x39ab]` is meant as it reads, but `[\\x20-\\xD7FF]` would list "F" twice."""
    surplus = high[2:]
    return len(low) > 2 or len(set(surplus)) < len(surplus)


def _repaired_escape(escape: re.Match[str]) -> str:
    if escape[1] is None:
        return escape[0]
    point = int(escape[1], 16)
    return rf"\u{point:04x}" if point <= 0xFFFF else rf"\U{point:08x}"
