"""Finds the scopes and the entries that a state is in, from the call stacks of its threads.

A scope is a set or a map, and an entry is one of its items or keys. A scope is known by the set of
threads that it returns to. So two branches of a union that read the same text each have their own,
and a repeat ends only the branch that forbids it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table import SetId, StateId, Table, Thread
from vllm_structured_plugin.runtime.table.id_cache import IdCache

_Held = TypeVar("_Held")

_MAX_STATES = 2**16
_MAX_SCOPES = 2**19  # in all that is cached: some 50 MB

_SCOPE_ENDS = (op.END_SCOPE, op.END_LOOSE_SCOPE)
_ENTRY_STARTS = (op.BEGIN_ENTRY, op.BEGIN_LOOSE_ENTRY)
_ENTRY_ENDS = (op.END_ENTRY, op.END_LOOSE_ENTRY)
_LOOSE = (op.END_LOOSE_SCOPE, op.BEGIN_LOOSE_ENTRY, op.END_LOOSE_ENTRY)


class Nesting(NamedTuple):
    """A state's scopes. Each is named by its index, which a clear of the table does not change."""

    scopes: tuple[SetId, ...]
    open: tuple[tuple[int, int], ...]  # each scope that has an open entry, and its notation
    starting: tuple[int, ...]  # those whose entry has no byte yet
    # Those whose entry may end here, also with the state of the threads in which it does.
    ending: tuple[tuple[int, int, StateId], ...]
    separators: tuple[tuple[int, int], ...]  # those that may have one here, with its first byte
    is_quiet: bool  # whether the last three are empty, so that the next byte changes no scope


_OUTSIDE = Nesting((), (), (), (), (), is_quiet=True)


def realigned(
    held: tuple[_Held, ...], old: Nesting, new: Nesting, fresh: Callable[[], _Held]
) -> tuple[_Held, ...]:
    """Carry what is held for each scope over to another state."""
    by_id = dict(zip(old.scopes, held, strict=True))
    return tuple(by_id[scope] if scope in by_id else fresh() for scope in new.scopes)


class _Stacks(NamedTuple):
    """What lies on the stacks of a set's threads."""

    scopes: tuple[SetId, ...] = ()  # each after those around it
    innermost: tuple[SetId, ...] = ()
    open: tuple[tuple[SetId, int], ...] = ()


class Scopes:
    def __init__(self, table: Table, *, with_loose: bool) -> None:
        """Loose scopes, whose repeats are dropped from the text, are no concern of the masks."""
        self.table = table
        self.nestings = table.new_cache(self._find_nesting, _MAX_STATES)
        self.max_entries = table.new_cache(self._find_max_entries)
        self._with_loose = with_loose
        self._stacks = table.new_cache(self._find_stacks, max_size=sys.maxsize)
        # Equal quiet nestings are one object, so that `is` compares them.
        self._quiet: IdCache[Nesting, Nesting] = table.new_cache(lambda nesting: nesting)
        self._scopes_cached = 0

    def without_ending(self, state: StateId, scopes: set[SetId]) -> StateId:
        """Drop the threads in which an entry of one of these scopes ends here."""
        threads = self.table.threads_of(self.table.set_of(state))
        return self.table.state_of(
            thread for thread in threads if scopes.isdisjoint(self._bounded(thread, _ENTRY_ENDS))
        )

    def only_loose_ending(self, state: StateId, scopes: set[SetId]) -> StateId:
        """Keep just the threads in which a loose entry of one of these scopes ends here."""
        threads = self.table.threads_of(self.table.set_of(state))
        ends = (op.END_LOOSE_ENTRY,)
        return self.table.state_of(
            thread for thread in threads if not scopes.isdisjoint(self._bounded(thread, ends))
        )

    def _opcode(self, thread: Thread) -> int:
        opcode = self.table.opcode(thread)
        return op.JUMP if opcode in _LOOSE and not self._with_loose else opcode

    def _find_max_entries(self, scope: SetId) -> int:
        threads = self.table.threads_of(scope)
        return min(self.table.operand(end) for end in threads if self._opcode(end) in _SCOPE_ENDS)

    def _find_nesting(self, state: StateId) -> Nesting:
        table = self.table
        if not table.is_in_scope(table.set_of(state), or_loose=self._with_loose):
            return _OUTSIDE  # as most states of a schema are
        if self._scopes_cached > _MAX_SCOPES:  # a deep state has many
            for cache in (self.nestings, self._stacks, self._quiet):
                cache.clear()
            self._scopes_cached = 0
        stacks = self._stacks[table.set_of(state)]
        self._scopes_cached += 8 + len(stacks.scopes)  # an entry itself is as large as 8 scopes

        index = stacks.scopes.index
        starting: dict[int, None] = {}
        ending: dict[SetId, list[Thread]] = {}
        for thread in table.threads_of(table.set_of(state)) if stacks.open else ():
            starting.update(dict.fromkeys(map(index, self._bounded(thread, _ENTRY_STARTS))))
            for scope in self._bounded(thread, _ENTRY_ENDS):
                ending.setdefault(scope, []).append(thread)
        separators = {
            (index(scope), table.operand(thread)): None
            for thread in (table.readers_of(state) if self._with_loose and stacks.scopes else ())
            if op.reads_a_byte(table.opcode(thread)) and table.next_opcode(thread) == op.SEPARATOR
            for scope in self._stacks[thread.callers].innermost
        }
        notations = dict(stacks.open)
        nesting = Nesting(
            stacks.scopes,
            open=tuple((index(scope), notation) for scope, notation in notations.items()),
            starting=tuple(starting),
            ending=tuple(
                (index(scope), notations[scope], table.state_of(threads))
                for scope, threads in ending.items()
            ),
            separators=tuple(separators),
            is_quiet=not (starting or ending or separators),
        )
        return self._quiet[nesting] if nesting.is_quiet else nesting

    def _bounded(self, thread: Thread, opcodes: tuple[int, ...]) -> tuple[SetId, ...]:
        """Return the thread's innermost scopes, if it is at one of these bounds of an entry."""
        return self._stacks[thread.callers].innermost if self._opcode(thread) in opcodes else ()

    def _find_stacks(self, top: SetId) -> _Stacks:
        """Work upwards without recursion, since a stack is as deep as the output."""
        known = self._stacks
        pending = [top]
        while pending:
            set_id = pending.pop()
            if set_id in known:
                continue
            if not self.table.is_in_scope(set_id, or_loose=self._with_loose):
                known[set_id] = _Stacks()
                continue
            threads = self.table.threads_of(set_id)
            unknown = [thread.callers for thread in threads if thread.callers not in known]
            if unknown:
                pending += (set_id, *unknown)
            else:
                known[set_id] = _merged([self._stack_of(set_id, thread) for thread in threads])
        return known[top]

    def _stack_of(self, set_id: SetId, thread: Thread) -> _Stacks:
        below = self._stacks[thread.callers]
        opcode = self._opcode(thread)
        if opcode in _SCOPE_ENDS:
            return _Stacks((*below.scopes, set_id), (set_id,), below.open)
        if opcode in _ENTRY_STARTS or opcode in _ENTRY_ENDS:
            opened = ((scope, self.table.operand(thread)) for scope in below.innermost)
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
