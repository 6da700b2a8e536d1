"""The epsilon closure: runs threads through the instructions that read nothing.

Call `begin`, then `visit` for each thread to start from, then `finish`.

Unlike the interpreter's, this closure stops at shortcuts and at the bounds of entries, so that a
state shows them. It also stops at an ENDING: see `states.py`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import NO_SET, SetId
from vllm_structured_plugin.runtime.table.kernels import threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.data.scratch import (
    MAX_THREADS,
    VISITED_SLOTS,
    Scratch,
)
from vllm_structured_plugin.runtime.table.kernels.pruning import IS_SET, prune
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import bit_count, call_back
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.limits import TableFullError, TooComplexError

_CALLS_PER_FUEL = 4  # sorting a pending call is less work than running a thread
# A closure's first threads are searched in turn, since each slot would miss the CPU's cache.
_FEW_THREADS = 12
# The first tries are among a few slots, which stay in that cache.
_NEAR_SLOTS = 256
_FIRST_FAR_TRY = 3


# A slot of `visited_slots` packs a closure's number with an index into `visited`. A slot with the
# number of an earlier closure is free.
@inlined
def _slot_value(closure_number: int, index: int) -> int:
    return closure_number * MAX_THREADS + index


@inlined
def _closure_number_in(slot_value: int) -> int:
    return slot_value // MAX_THREADS


@inlined
def _index_in(slot_value: int) -> int:
    return slot_value % MAX_THREADS


@inlined
def begin(scratch: Scratch) -> None:
    scratch.closure_number += 1
    scratch.visited_count = 0


@kernel
def visit(scratch: Scratch, address: Address, callers: SetId, register: int) -> None:
    """Add a thread to the closure, unless it is there."""
    thread = Thread(address, callers, register)
    count = scratch.visited_count
    for index in range(min(count, _FEW_THREADS)):
        if threads.read(scratch.visited, index) == thread:
            return
    if count >= _FEW_THREADS and not _claim_slot(scratch, thread):
        return
    threads.write(scratch.visited, count, thread)
    scratch.visited_count = count + 1


@inlined
def _claim_slot(scratch: Scratch, thread: Thread) -> bool:
    """Take a slot for a thread that is about to be added. Return False if it has one."""
    frame = threads.frame(thread.address, thread.callers)
    hashed = threads.mix(threads.mix(frame) + thread.register)
    slot = hashed % _NEAR_SLOTS
    tries = 0
    while True:
        tries += 1
        slot = (hashed if tries == _FIRST_FAR_TRY else slot + 1) % VISITED_SLOTS
        slot_value = scratch.visited_slots[slot]
        if _closure_number_in(slot_value) != scratch.closure_number:
            break
        if threads.read(scratch.visited, _index_in(slot_value)) == thread:
            return False
    if scratch.visited_count == MAX_THREADS:
        raise TooComplexError
    scratch.visited_slots[slot] = _slot_value(scratch.closure_number, scratch.visited_count)
    return True


@inlined
def finish(arena: Arena) -> SetId:
    """Run the visited threads until each waits. Returns their set, or NO_SET if none is left."""
    return _run(arena, False)


@inlined
def finish_past_endings(arena: Arena) -> SetId:
    """Do as `finish` does, but let no thread wait at an ENDING."""
    return _run(arena, True)


@kernel
def _run(arena: Arena, passes_endings: bool) -> SetId:
    scratch = arena.scratch
    done = 0
    waiting = 0
    pending_calls = 0
    ended = 0
    ending = 0  # of all the threads in this round
    while done < scratch.visited_count:
        thread = threads.read(scratch.visited, done)
        done += 1
        opcode = arena.pool[thread.address + op.OP]
        reads = op.reads_a_byte(opcode) or op.reads_a_token(opcode)
        stays = opcode == at.MARKER or (opcode == op.ENDING and not passes_endings)
        if reads or stays or threads.waits_to_expand(arena, thread):
            waiting = _append(scratch.waiting, waiting, thread)
        elif opcode == op.CALL and not op.is_tail_call(arena.pool, thread.address):
            pending_calls = _append(scratch.pending_calls, pending_calls, thread)
        elif opcode == op.ENDING and arena.pool[thread.address + op.A] != ending:
            ended = _append(scratch.ended, ended, thread)
        else:
            _visit_successors(arena, thread, ending)
        # Calls come last, when as many callers of each rule as possible are known.
        while pending_calls > 0 and done == scratch.visited_count:
            pending_calls = _call_one_rule(arena, pending_calls)
        if ended > 0 and done == scratch.visited_count:
            burn(scratch, done)
            done = 0
            ending = int(arena.pool[threads.read(scratch.ended, 0).address + op.A])
            ended = _begin_round(arena, ended, ending)
    burn(scratch, done)
    if waiting == 0:
        return NO_SET
    return threads.intern(arena, scratch.waiting, prune(arena, scratch.waiting, waiting))


@inlined
def _append(words: NDArray[np.int64], count: int, thread: Thread) -> int:
    if count == MAX_THREADS:
        raise TooComplexError
    threads.write(words, count, thread)
    return count + 1


@kernel
def _begin_round(arena: Arena, ended: int, ending: int) -> int:
    """Visit only the threads with this ending. Returns how many with another one are left."""
    scratch = arena.scratch
    begin(scratch)
    burn(scratch, ended // _CALLS_PER_FUEL)
    left = 0
    for index in range(ended):
        thread = threads.read(scratch.ended, index)
        if arena.pool[thread.address + op.A] == ending:
            visit(scratch, thread.address, thread.callers, thread.register)
        else:
            left = _append(scratch.ended, left, thread)
    return left


@inlined
def _visit_successors(arena: Arena, thread: Thread, ending: int) -> None:
    pool = arena.pool
    scratch = arena.scratch
    address, callers, register = thread
    opcode = pool[address + op.OP]
    operand = int(pool[address + op.A])
    then = op.next_address(pool, address)
    if opcode == op.RETURN:
        burn(scratch, threads.size(arena, callers))
        for index in range(threads.size(arena, callers)):
            caller = threads.member(arena, callers, index)
            visit(scratch, caller.address, caller.callers, caller.register)
    elif opcode == op.CALL:  # a tail call
        visit(scratch, op.target_address(pool, address), callers, 0)
    elif opcode in (op.JUMP, op.END_SCOPE, op.END_LOOSE_SCOPE, op.ENDING):
        visit(scratch, then, callers, register)
    elif opcode == op.UNLESS_ENDING:
        if not op.rules_out_ending(pool, address, ending):
            visit(scratch, then, callers, register)
    elif opcode == op.FORK:
        visit(scratch, then, callers, register)
        visit(scratch, op.target_address(pool, address), callers, register)
    elif opcode == op.COUNT:
        if register == threads.FORGOTTEN:
            visit(scratch, then, callers, register)
        elif register < operand:
            visit(scratch, then, callers, register + int(pool[address + op.B]))
    elif opcode == op.FEWER:
        if bit_count(register & ~IS_SET) < operand:
            visit(scratch, then, callers, register)
    elif opcode == op.CLAIM:
        if not register & (1 << operand):
            visit(scratch, then, callers, register | (1 << operand) | IS_SET)
    elif opcode == op.SET_BIT:
        visit(scratch, then, callers, register | (1 << operand) | IS_SET)
    elif opcode == op.CLEAR_BIT:
        visit(scratch, then, callers, register & ~(1 << operand) | IS_SET)
    elif opcode == op.UNLESS_BIT:
        if not register & (1 << operand):
            visit(scratch, then, callers, register)
    elif opcode == op.REMAINDER:
        visit(scratch, then, callers, (register + int(pool[address + op.B])) % operand)
    elif opcode == op.IMPORT:
        call_back(scratch.bind_import, address)
        if pool[address + op.OP] != op.JUMP:
            raise TableFullError
        visit(scratch, op.next_address(pool, address), callers, register)
    else:
        assert opcode in (op.FAIL, op.SEPARATOR), "the closure does not know the instruction"


@kernel
def _call_one_rule(arena: Arena, pending_calls: int) -> int:
    """Make all pending calls of one rule. Returns how many calls of other rules are left.

    All callers of a rule share one thread in it, which keeps ambiguity from multiplying.
    """
    pool = arena.pool
    scratch = arena.scratch
    burn(scratch, pending_calls // _CALLS_PER_FUEL)
    rule = op.target_address(pool, threads.read(scratch.pending_calls, 0).address)
    caller_count = 0
    left = 0
    for index in range(pending_calls):
        thread = threads.read(scratch.pending_calls, index)
        if op.target_address(pool, thread.address) == rule:
            caller = Thread(op.next_address(pool, thread.address), thread.callers, thread.register)
            threads.write(scratch.new_set, caller_count, caller)
            caller_count += 1
        else:
            threads.write(scratch.pending_calls, left, thread)
            left += 1
    caller_count = prune(arena, scratch.new_set, caller_count)
    visit(scratch, rule, threads.intern(arena, scratch.new_set, caller_count), 0)
    return left
