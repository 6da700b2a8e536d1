"""The one loop that walks a request's drafts, and lets each of its filters narrow each row.

A request has a row for the token after each number of drafts, from none to all. A filter is a
generator function. It narrows the row that it is given, and yields. It is resumed with that row's
draft, once the row has moved on to the next position. For example:

    def forbid_doubles(row):
        while True:
            draft = yield
            row.forbid([draft])
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

from vllm_structured_plugin.runtime.table import bits
from vllm_structured_plugin.runtime.table.bits import Bitmask, set_bit

Narrowing: TypeAlias = Generator[None, int, None]
Filter: TypeAlias = Callable[["Row"], Narrowing]


class RowPlan(NamedTuple):
    """How one request's rows differ from the masks of its states, in one step."""

    # A request that is still reasoning meets its constraint at some later draft.
    first_fed: int = 0  # the first draft that the constraint sees
    first_masked: int = 0  # the first row that it masks
    forbidden: tuple[int, ...] = ()  # the only tokens that the rows before that forbid
    filters: Sequence[Filter] = ()


class RowStore(Protocol):
    """Holds the bitmasks. `Row` documents the methods."""

    def allows(self, index: int, token: int) -> bool: ...
    def read(self, index: int) -> Bitmask: ...
    def edit(self, index: int) -> Bitmask: ...
    def overwrite(self, index: int) -> Bitmask: ...
    def allow_all(self, first: int, end: int) -> None: ...


class Row:
    """The row that is being narrowed. `position` is the number of drafts before it."""

    def __init__(self, store: RowStore, first: int, plan: RowPlan) -> None:
        self.position = 0
        self.is_given_up = False  # a filter sets this to leave it and all later rows open
        self._store = store
        self._first = first
        self._plan = plan

    @property
    def is_masked(self) -> bool:
        """Whether the constraint masks this row."""
        return self.position >= self._plan.first_masked

    @property
    def follows_fed_draft(self) -> bool:
        """Whether the constraint sees the draft before this row."""
        return self.position > self._plan.first_fed

    def allows(self, token: int) -> bool:
        return self._store.allows(self._first + self.position, token)

    def read(self) -> Bitmask:
        """Return a bitmask that must not be changed, and is valid until the next `read`."""
        return self._store.read(self._first + self.position)

    def edit(self) -> Bitmask:
        """Return the bitmask to change. It then travels to the workers whole, not as an id."""
        return self._store.edit(self._first + self.position)

    def overwrite(self) -> Bitmask:
        """Do as `edit` does, for a caller that writes all of the bitmask."""
        return self._store.overwrite(self._first + self.position)

    def forbid(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            set_bit(self.edit(), token, False)

    def narrow_to(self, narrower: Bitmask, permitted: Bitmask | None) -> None:
        """Replace the bitmask, unless the sampler, which allows `permitted`, would find nothing."""
        if (narrower if permitted is None else narrower & permitted).any():
            self.overwrite()[:] = narrower


def narrow(store: RowStore, rows: range, drafts: Sequence[int], plan: RowPlan) -> None:
    """Run the plan's filters. The rows that sampling cannot reach are left open."""
    row = Row(store, rows.start, plan)
    running = [start(row) for start in plan.filters]
    try:
        _resume(running, row, None)
        for draft in drafts[: len(rows) - 1]:
            if row.is_given_up or not row.allows(draft):
                break
            row.position += 1
            _resume(running, row, draft)
    finally:
        for narrowing in running:
            narrowing.close()
    reached = row.position if row.is_given_up else row.position + 1
    if reached < len(rows):
        store.allow_all(rows.start + reached, rows.stop)


def narrow_one(bitmask: Bitmask, filters: Sequence[Filter]) -> None:
    """Run filters on the bitmask for the next token."""
    narrow(_OneRow(bitmask), range(1), (), RowPlan(filters=filters))


def _resume(running: list[Narrowing], row: Row, draft: int | None) -> None:
    for narrowing in running:
        if row.is_given_up:
            return
        try:
            narrowing.send(cast(int, draft))  # None starts a generator
        except StopIteration:  # a filter returns when it has no more to do
            continue


class _OneRow:
    def __init__(self, bitmask: Bitmask) -> None:
        self._bitmask = bitmask

    def allows(self, index: int, token: int) -> bool:
        return bits.allows(self._bitmask, token)

    def read(self, index: int) -> Bitmask:
        return self._bitmask

    edit = overwrite = read

    def allow_all(self, first: int, end: int) -> None:
        self._bitmask.fill(bits.ALL_ALLOWED)
