"""Sets of Unicode characters, as sorted, disjoint, inclusive ranges of code points."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache

CharSet = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
ANY: CharSet = ((0, 0xD7FF), (0xE000, LAST))  # surrogates are not characters
ASCII: CharSet = ((0, 0x7F),)


def of(characters: str) -> CharSet:
    return merge((ord(character), ord(character)) for character in characters)


def merge(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return tuple(merged)


@lru_cache(maxsize=4096)
def union(*sets: CharSet) -> CharSet:
    return merge(span for chars in sets for span in chars)


@lru_cache(maxsize=4096)
def intersect(left: CharSet, right: CharSet) -> CharSet:
    common = []
    i = j = 0
    while i < len(left) and j < len(right):
        low, high = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
        if low <= high:
            common.append((low, high))
        if left[i][1] < right[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


@lru_cache(maxsize=4096)
def invert(chars: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in chars)]
    ends = [*(low - 1 for low, _ in chars), LAST]
    gaps = tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)
    return intersect(gaps, ANY)


def subtract(left: CharSet, right: CharSet) -> CharSet:
    return intersect(left, invert(right))


def contains(chars: CharSet, point: int) -> bool:
    index = bisect_right(chars, (point, LAST))
    return index > 0 and chars[index - 1][1] >= point


def partition(sets: Iterable[CharSet]) -> list[CharSet]:
    """Split all characters into classes that none of the sets tells apart."""
    classes = [ANY]
    for chars in dict.fromkeys(sets):
        halves = ((intersect(old, chars), subtract(old, chars)) for old in classes)
        classes = [half for pair in halves for half in pair if half]
    return classes
