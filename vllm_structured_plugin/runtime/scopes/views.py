"""The scopes and the entries that a state is in, as its threads' callers show them.

A scope is known by the set of threads that it returns to. So two branches of a union that read the
same text each have their own, and a repeat ends only the branch that forbids it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import SetId, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import IN_SCOPE
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.table import Table

_Held = TypeVar("_Held")

_MAX_SIZE = 2**19  # of all that is remembered: some 50 MB
_SIZE_OF_ONE = 8  # and one more for each scope


class View(NamedTuple):
    """Scopes are named by their index in `scopes`, which a clear of the table does not change."""

    scopes: tuple[SetId, ...]
    open: tuple[tuple[int, int], ...]  # each scope that has an open entry, and its notation
    starting: tuple[int, ...]  # those whose entry has no byte yet
    # Those whose entry may end here: also with the state of the threads in which it does.
    ending: tuple[tuple[int, int, StateId], ...]
    is_quiet: bool  # whether none is starting or ending


def realigned(
    held: tuple[_Held, ...], old: View, new: View, fresh: Callable[[], _Held]
) -> tuple[_Held, ...]:
    """From what is held for each scope of one view, the same for another view."""
    by_id = dict(zip(old.scopes, held, strict=True))
    return tuple(by_id[scope] if scope in by_id else fresh() for scope in new.scopes)


class _Stacks(NamedTuple):
    """What lies on the stacks of a set's threads."""

    scopes: tuple[SetId, ...]  # each after those around it
    innermost: tuple[SetId, ...]
    open: tuple[tuple[SetId, int], ...]


_OUTSIDE = _Stacks((), (), ())


class Views(dict[StateId, View]):
    """Found as they are asked for. States with the same quiet view share one object."""

    # The scopes and the entries that it sees. Loose ones are no concern of the masks.
    _kinds = IN_SCOPE
    _scope_ends: tuple[int, ...] = (op.END_SCOPE,)
    _entry_starts: tuple[int, ...] = (op.BEGIN_ENTRY,)
    _entry_ends: tuple[int, ...] = (op.END_ENTRY,)

    def __init__(self, table: Table) -> None:
        self._table = table
        self._stacks: dict[SetId, _Stacks] = {}
        self._quiet: dict[_Stacks, View] = {}
        self._size = 0

    def __missing__(self, state: StateId) -> View:
        if self._size > _MAX_SIZE:
            self.clear()
            self._stacks.clear()
            self._quiet.clear()
            self._size = 0
        view = self[state] = self._find(self._table.set_of(state))
        self._size += _SIZE_OF_ONE + len(view.scopes)
        return view

    def without_ending(self, state: StateId, repeating: set[SetId]) -> StateId:
        """Less the threads in which the entry of one of these scopes ends here."""
        table = self._table
        return table.state_of(
            thread
            for thread in table.threads_of(table.set_of(state))
            if repeating.isdisjoint(self._bounded(thread, self._entry_ends))
        )

    def _find(self, set_id: SetId) -> View:
        stacks = self._stacks_of(set_id)
        starting: dict[SetId, None] = {}
        ending: dict[SetId, list[Thread]] = {}
        for thread in self._table.threads_of(set_id) if stacks.open else ():
            starting.update(dict.fromkeys(self._bounded(thread, self._entry_starts)))
            for scope in self._bounded(thread, self._entry_ends):
                ending.setdefault(scope, []).append(thread)
        is_quiet = not starting and not ending
        if is_quiet and stacks in self._quiet:
            return self._quiet[stacks]

        index = stacks.scopes.index
        notations = dict(stacks.open)
        view = View(
            stacks.scopes,
            open=tuple((index(scope), notation) for scope, notation in notations.items()),
            starting=tuple(map(index, starting)),
            ending=tuple(
                (index(scope), notations[scope], self._table.state_of(threads))
                for scope, threads in ending.items()
            ),
            is_quiet=is_quiet,
        )
        if is_quiet:
            self._quiet[stacks] = view
        return view

    def _bounded(self, thread: Thread, opcodes: tuple[int, ...]) -> tuple[SetId, ...]:
        """The scopes whose entry the thread is at that bound of."""
        if self._table.pool[thread.address + op.OP] not in opcodes:
            return ()
        return self._stacks_of(thread.callers).innermost

    def _stacks_of(self, top: SetId) -> _Stacks:
        """Without recursion, since a stack is as deep as the output."""
        known = self._stacks
        pending = [top]
        while pending:
            set_id = pending.pop()
            if set_id in known:
                continue
            if not self._table.is_in_scope(set_id, self._kinds):
                known[set_id] = _OUTSIDE
                continue
            threads = self._table.threads_of(set_id)
            unknown = [thread.callers for thread in threads if thread.callers not in known]
            if unknown:
                pending += (set_id, *unknown)
            else:
                known[set_id] = _merged([self._of_thread(set_id, thread) for thread in threads])
        return known[top]

    def _of_thread(self, set_id: SetId, thread: Thread) -> _Stacks:
        below = self._stacks[thread.callers]
        opcode = self._table.pool[thread.address + op.OP]
        if opcode in self._scope_ends:
            return _Stacks((*below.scopes, set_id), (set_id,), below.open)
        if opcode in self._entry_starts or opcode in self._entry_ends:
            notation = self._table.pool[thread.address + op.A]
            opened = ((scope, notation) for scope in below.innermost)
            return _Stacks(below.scopes, below.innermost, (*below.open, *opened))
        return below


def _merged(each: list[_Stacks]) -> _Stacks:
    different = list(dict.fromkeys(each)) if len(each) > 1 else each
    if len(different) == 1:
        return different[0]
    return _Stacks(
        tuple(dict.fromkeys(scope for stacks in different for scope in stacks.scopes)),
        tuple(dict.fromkeys(scope for stacks in different for scope in stacks.innermost)),
        tuple(dict.fromkeys(entry for stacks in different for entry in stacks.open)),
    )
