"""A set of Unicode characters is a tuple of sorted, disjoint, inclusive ranges of code points."""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

CharSet: TypeAlias = tuple[tuple[int, int], ...]  # each range is (low, high)

LAST = 0x10FFFF  # Unicode's highest code point
ANY: CharSet = ((0, 0xD7FF), (0xE000, LAST))  # surrogates are not characters
ASCII: CharSet = ((0, 0x7F),)
_NATIVE_UTF32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"


def of(characters: str) -> CharSet:
    return merge((ord(character), ord(character)) for character in characters)


def merge(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """Return the set of some ranges, which may overlap and come in any order."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged:
            last_low, last_high = merged[-1]
            if low <= last_high + 1:
                merged[-1] = (last_low, max(last_high, high))
                continue
        merged.append((low, high))
    return tuple(merged)


def union(*sets: CharSet) -> CharSet:
    if len(sets) == 1:
        return sets[0]
    return merge(span for chars in sets for span in chars)


def intersect(left: CharSet, right: CharSet) -> CharSet:
    common = []
    left_index = right_index = 0
    while left_index < len(left) and right_index < len(right):
        left_low, left_high = left[left_index]
        right_low, right_high = right[right_index]
        low = max(left_low, right_low)
        high = min(left_high, right_high)
        if low <= high:
            common.append((low, high))
        if left_high < right_high:
            left_index += 1
        else:
            right_index += 1
    return tuple(common)


def invert(chars: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in chars)]
    ends = [*(low - 1 for low, _ in chars), LAST]
    gaps = tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)
    return intersect(gaps, ANY)


def subtract(left: CharSet, right: CharSet) -> CharSet:
    return intersect(left, invert(right))


def contains(chars: CharSet, point: int) -> bool:
    ranges_begun = bisect_right(chars, (point, LAST))
    if not ranges_begun:
        return False
    _, high = chars[ranges_begun - 1]
    return point <= high


def as_regex_ranges(chars: CharSet) -> str:
    """Return the set as `re` reads it between [ and ]."""
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in chars)


@cache
def every_code_point() -> str:
    """Return a text with each code point at its own index, so that matches in it are ranges."""
    return array("I", range(LAST + 1)).tobytes().decode(_NATIVE_UTF32, "surrogatepass")
