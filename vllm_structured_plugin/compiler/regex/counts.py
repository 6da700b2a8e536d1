"""Drop the threads whose repeat counts are dominated by those of another thread.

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
    min_count: int
    max_count: int | None


def needed(repeats: tuple[Bounds, ...], candidates: Iterable[Counts]) -> list[Counts]:
    """Keep enough of the threads that differ only in their counts to match all that they can."""
    kept = _undominated(repeats, candidates)
    for depth, (min_count, max_count) in enumerate(repeats):
        if len(kept) > 2 and max_count is not None and 1 < min_count < max_count:
            kept = _without_middles(kept, depth, slack=max_count - min_count)
    return kept


def _undominated(repeats: tuple[Bounds, ...], candidates: Iterable[Counts]) -> list[Counts]:
    """Keep the best counts: the lowest past the lower bound, or with no upper bound the highest."""
    ranked = []
    for counts in candidates:
        missing = []  # threads compare only if these are equal
        rank = []
        for (min_count, max_count), count in zip(repeats, counts, strict=True):
            if max_count is None:
                rank.append(-count)
            else:
                rank.append(count)
                missing.append(max(min_count - count, 0))
        ranked.append((rank, tuple(missing), counts))
    kept = []
    kept_ranks: dict[Counts, list[list[int]]] = {}
    for rank, key, counts in sorted(ranked):
        better = kept_ranks.setdefault(key, [])
        if not any(all(map(le, other, rank)) for other in better):
            better.append(rank)
            kept.append(counts)
    return kept


def _without_middles(candidates: list[Counts], depth: int, slack: int) -> list[Counts]:
    """Drop a count if its two neighbours allow all the further repetitions that it does."""
    rows: dict[Counts, list[Counts]] = {}
    for counts in sorted(candidates):
        row = rows.setdefault(counts[:depth] + counts[depth + 1 :], [])
        if len(row) >= 2 and counts[depth] - row[-2][depth] <= slack + 1:
            row.pop()
        row.append(counts)
    return [counts for row in rows.values() for counts in row]
