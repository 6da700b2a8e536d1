"""Which counts of a repeat are worth a thread.

After "abc", `(\\w+ ?){1,100}` may be in its first, second or third repetition. The thread in the
first can do all that the others can, so they are dropped. Without that, a DFA would have a state
for every range of counts.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import le
from typing import NamedTuple, TypeAlias

# For each repeat that a thread is in, outermost first, the repetitions that it has begun.
Counts: TypeAlias = tuple[int, ...]


class Bounds(NamedTuple):
    least: int
    most: int | None


def needed(repeats: tuple[Bounds, ...], rivals: Iterable[Counts]) -> list[Counts]:
    """Of threads that differ only in their counts, enough to match all that they can."""
    kept = _unbeaten(repeats, rivals)
    for depth, (least, most) in enumerate(repeats):
        if len(kept) > 2 and most is not None and 1 < least < most:
            kept = _without_middles(kept, depth, slack=most - least)
    return kept


def _unbeaten(repeats: tuple[Bounds, ...], rivals: Iterable[Counts]) -> list[Counts]:
    """Once its lower bound is met, a lower count is better. With no upper bound, a higher is."""
    ranked = []
    for counts in rivals:
        owed = []  # threads compare only if these are equal
        rank = []
        for (least, most), count in zip(repeats, counts, strict=True):
            if most is None:
                rank.append(-count)
            else:
                rank.append(count)
                owed.append(max(least - count, 0))
        ranked.append((rank, tuple(owed), counts))
    kept = []
    kept_ranks: dict[Counts, list[list[int]]] = {}
    for rank, key, counts in sorted(ranked):
        better = kept_ranks.setdefault(key, [])
        if not any(all(map(le, other, rank)) for other in better):
            better.append(rank)
            kept.append(counts)
    return kept


def _without_middles(rivals: list[Counts], depth: int, slack: int) -> list[Counts]:
    """Each count allows a range of further repetitions. Two that meet cover those between them."""
    rows: dict[Counts, list[Counts]] = {}
    for counts in sorted(rivals):
        row = rows.setdefault(counts[:depth] + counts[depth + 1 :], [])
        if len(row) >= 2 and counts[depth] - row[-2][depth] <= slack + 1:
            row.pop()
        row.append(counts)
    return [counts for row in rows.values() for counts in row]
