"""Split all characters into the classes that a regex tells apart.

A set of classes is an integer with a bit for each, so that set operations take one step, however
many ranges the characters have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.charset import CharSet

Classes: TypeAlias = int
Part: TypeAlias = tuple[Classes, tuple[Classes, ...]]  # some classes, and the sets that hold them


class Alphabet:
    def __init__(self, sets: Iterable[CharSet]) -> None:
        distinct = list(dict.fromkeys((charset.ANY, *sets)))
        ranges_by_holders = _ranges_by_holders(distinct)
        self._ranges = list(ranges_by_holders.values())  # of each class
        of_sets = [0] * len(distinct)
        for index, holders in enumerate(ranges_by_holders):
            spend(holders.bit_count() // 8)
            for holder in _bits(holders):
                of_sets[holder] |= 1 << index
        self._classes = dict(zip(distinct, of_sets, strict=True))
        self._chars = dict(zip(of_sets, distinct, strict=True))
        self.everything = self._classes[charset.ANY]

    def classes(self, chars: CharSet) -> Classes:
        """Return the classes of one of the sets that the alphabet was made from."""
        return self._classes[chars]

    def unread_by(self, edges: Iterable[tuple[Classes, object]]) -> Classes:
        others = self.everything
        for classes, _ in edges:
            others &= ~classes
        return others

    def chars(self, classes: Classes) -> CharSet:
        if classes not in self._chars:
            chars = charset.merge(span for index in _bits(classes) for span in self._ranges[index])
            spend(len(chars) // 8)
            self._chars[classes] = chars
        return self._chars[classes]


def disjoint_parts(sets: Iterable[Classes]) -> list[Part]:
    """Cut the sets where they overlap."""
    parts: list[Part] = []
    covered = 0
    for classes in sets:
        if classes & covered:
            spend(len(parts) // 16)
            cut = []
            for part, holders in parts:
                if part & classes:
                    cut.append((part & classes, (*holders, classes)))
                if part & ~classes:
                    cut.append((part & ~classes, holders))
            parts = cut
        if classes & ~covered:
            parts.append((classes & ~covered, (classes,)))
        covered |= classes
    return parts


def _ranges_by_holders(sets: list[CharSet]) -> dict[int, list[tuple[int, int]]]:
    """Group ranges by the sets that hold them. A key has a bit for each of those sets."""
    flips: defaultdict[int, int] = defaultdict(int)  # the sets that begin or end at a code point
    for index, chars in enumerate(sets):
        spend(len(chars) // 8)
        for low, high in chars:
            flips[low] ^= 1 << index
            flips[high + 1] ^= 1 << index
    ranges: dict[int, list[tuple[int, int]]] = {}
    holders = 0
    for low, end in pairwise(sorted(flips)):
        holders ^= flips[low]
        if holders:
            ranges.setdefault(holders, []).append((low, end - 1))
    return ranges


def _bits(number: int) -> Iterator[int]:
    while number:
        lowest = number & -number
        yield lowest.bit_length() - 1
        number ^= lowest
