"""An *outline*: a state's view of all its scopes, with what it takes to drop from them."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.scopes.views import View, Views
from vllm_structured_plugin.runtime.table.ids import SetId, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import IN_LOOSE_SCOPE, IN_SCOPE
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.table import Table

_MAX_STATES = 2**16  # about which anything is remembered


class Outline(NamedTuple):
    view: View
    separators: tuple[tuple[int, int], ...]  # each scope that may have one here, and its first byte
    is_quiet: bool  # whether the next byte can neither end an entry nor begin a separator


class _EveryView(Views):
    _kinds = IN_SCOPE | IN_LOOSE_SCOPE
    _scope_ends = (op.END_SCOPE, op.END_LOOSE_SCOPE)
    _entry_starts = (op.BEGIN_ENTRY, op.BEGIN_LOOSE_ENTRY)
    _entry_ends = (op.END_ENTRY, op.END_LOOSE_ENTRY)

    def innermost(self, thread: Thread) -> tuple[SetId, ...]:
        return self._stacks_of(thread.callers).innermost


class Outlines(dict[StateId, Outline]):
    """Found as they are asked for, and shared by a table's requests."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.views = _EveryView(table)
        self._most: dict[SetId, int] = {}

    def __missing__(self, state: StateId) -> Outline:
        if len(self) > _MAX_STATES:
            self.clear()
            self._most.clear()
        view = self.views[state]
        separators = self._separators(state, view) if view.scopes else ()
        outline = self[state] = Outline(view, separators, not (separators or view.ending))
        return outline

    def max_entries(self, scope: SetId) -> int:
        if scope not in self._most:
            pool = self.table.pool
            self._most[scope] = min(
                pool[thread.address + op.A]
                for thread in self.table.threads_of(scope)
                if pool[thread.address + op.OP] in (op.END_SCOPE, op.END_LOOSE_SCOPE)
            )
        return self._most[scope]

    def loose_ends(self, state: StateId, scopes: set[SetId]) -> StateId:
        """Of just the threads in which a loose entry of one of these scopes ends here."""
        table = self.table
        return table.state_of(
            thread
            for thread in table.threads_of(table.set_of(state))
            if table.pool[thread.address + op.OP] == op.END_LOOSE_ENTRY
            and not scopes.isdisjoint(self.views.innermost(thread))
        )

    def is_held_in(self, state: StateId, scope: SetId) -> bool:
        """Whether every way on lies within the scope. A thread may have callers outside it too."""
        table = self.table
        pending = [thread.callers for thread in table.readers_of(state)]
        seen = {scope}
        while pending:
            callers = pending.pop()
            if callers < scope:  # a set is younger than all that it returns to
                return False
            if callers not in seen:
                seen.add(callers)
                pending += (thread.callers for thread in table.threads_of(callers))
        return True

    def _separators(self, state: StateId, view: View) -> tuple[tuple[int, int], ...]:
        pool = self.table.pool
        found = {
            (view.scopes.index(scope), pool[thread.address + op.A]): None
            for thread in self.table.readers_of(state)
            if op.reads_a_byte(pool[thread.address + op.OP])
            and pool[op.next_address(pool, thread.address) + op.OP] == op.SEPARATOR
            for scope in self.views.innermost(thread)
        }
        return tuple(found)
