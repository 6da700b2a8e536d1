"""States. A state is a set of threads, and its transitions are computed as they are tried.

In a Lark grammar, a name may end after any of its letters, and hundreds of threads would then go
on. They are the same after each letter, whichever keywords are still alive beside the name. So a
thread waits at its ENDING, and what it leads to is a state of its own, which many states share as
their ONWARD. A step is then taken in both.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_SET, NO_STATE, SetId, StateId
from vllm_structured_plugin.runtime.table.kernels import classes, closure, named, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, allocate, burn
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_THREADS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    Tokens,
    spelling_of,
    token_count,
)
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread

_FUEL_PER_STATE = 80  # measured: about 1.3 µs, mostly in cache misses, with its set and class map
_SHOWN_BY_THREADS = at.AT_ENTRY_START | at.AT_ENTRY_END | at.NAMES_TOKENS  # others look for them
_RANGES_PER_FUEL = 4  # comparing a byte with a range is less work than running a thread


@inlined
def set_of(arena: Arena, state: StateId) -> SetId:
    return SetId(arena.pool[state + at.SET])


@inlined
def status(arena: Arena, state: StateId) -> int:
    return int(arena.pool[state + at.STATUS])


@inlined
def onward_of(arena: Arena, state: StateId) -> StateId:
    return StateId(arena.pool[state + at.ONWARD])


@inlined
def flags_of(arena: Arena, state: StateId) -> int:
    return int(arena.pool[state + at.FLAGS])


@inlined
def distance(arena: Arena, state: StateId) -> int:
    """Return the bytes in the state's shortest completion."""
    return int(arena.wide[set_of(arena, state) + at.DISTANCE])


@inlined
def stop_tokens_of(arena: Arena, state: StateId) -> SetId:
    """Return the set whose registers are the tokens that end this state's output."""
    return SetId(arena.wide[set_of(arena, state) + at.STOP_TOKENS])


@inlined
def is_in_table(arena: Arena, state: StateId) -> bool:
    """An id from before the table was cleared fails this, unless a new state has the same."""
    if not at.RESERVED <= state <= arena.scratch.pool_used - at.STATE_SIZE:
        return False
    set_id = set_of(arena, state)
    return NO_SET < 2 * set_id < state and arena.wide[set_id + at.STATE] == state


@kernel
def state_of(arena: Arena, set_id: SetId) -> StateId:
    if set_id == NO_SET:
        return DEAD
    if arena.wide[set_id + at.STATE] != NO_STATE:
        return StateId(arena.wide[set_id + at.STATE])
    ended = _at_endings(arena, set_id)
    if ended == NO_SET:
        return _own_state(arena, set_id)
    onward = _past_endings(arena, ended)
    if ended == set_id or flags_of(arena, onward) & _SHOWN_BY_THREADS:
        return _past_endings(arena, set_id)
    state = _own_state(arena, set_id)
    arena.pool[state + at.ONWARD] = onward
    arena.pool[state + at.STATUS] = max(status(arena, state), status(arena, onward))
    return state


@inlined
def _at_endings(arena: Arena, set_id: SetId) -> SetId:
    count = 0
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        if arena.pool[thread.address + op.OP] == op.ENDING:
            threads.write(arena.scratch.new_set, count, thread)
            count += 1
    if count == threads.size(arena, set_id) and count:
        return set_id
    return threads.intern(arena, arena.scratch.new_set, count) if count else NO_SET


@kernel
def _past_endings(arena: Arena, set_id: SetId) -> StateId:
    """Return the state of the set's threads once none waits at an ENDING, and remember it."""
    if arena.wide[set_id + at.STATE] == NO_STATE:
        closure.begin(arena.scratch)
        _visit_all(arena, set_id)
        onward = closure.finish_past_endings(arena)
        if onward == NO_SET:  # as where a notation's markers rule out all that the grammar allows
            onward = threads.intern(arena, arena.scratch.new_set, 0)
        arena.wide[set_id + at.STATE] = _own_state(arena, onward)
    return StateId(arena.wide[set_id + at.STATE])


@inlined
def _visit_all(arena: Arena, set_id: SetId) -> None:
    for index in range(threads.size(arena, set_id)):
        address, callers, register = threads.member(arena, set_id, index)
        closure.visit(arena.scratch, address, callers, register)


@kernel
def _own_state(arena: Arena, set_id: SetId) -> StateId:
    if arena.wide[set_id + at.STATE] == NO_STATE:
        state = allocate(arena, at.STATE_SIZE)
        record = arena.pool[state : state + at.STATE_SIZE]
        for field in range(at.STATE_SIZE):
            record[field] = 0
        record[at.SET] = set_id
        record[at.FLAGS] = arena.wide[set_id + at.WITHIN]
        for index in range(threads.size(arena, set_id)):
            address = threads.member(arena, set_id, index).address
            if address == at.AT_BOTTOM:
                record[at.STATUS] = at.COMPLETE
            elif address == at.AT_FINISH:
                record[at.STATUS] = at.FINISHED
            elif arena.pool[address + op.OP] == op.BEGIN_ENTRY:
                record[at.FLAGS] |= at.AT_ENTRY_START
            elif arena.pool[address + op.OP] == op.END_ENTRY:
                record[at.FLAGS] |= at.AT_ENTRY_END
            elif op.reads_a_token(arena.pool[address + op.OP]):
                record[at.FLAGS] |= at.NAMES_TOKENS
        arena.wide[set_id + at.STATE] = state
        burn(arena.scratch, _FUEL_PER_STATE)
    return StateId(arena.wide[set_id + at.STATE])


@kernel
def start(arena: Arena, entry: Address, stop_tokens: SetId) -> StateId:
    bottom = _marker_set(arena, at.AT_BOTTOM, stop_tokens)
    closure.begin(arena.scratch)
    closure.visit(arena.scratch, entry, bottom, 0)
    return state_of(arena, closure.finish(arena))


@inlined
def _marker_set(arena: Arena, marker: Address, stop_tokens: SetId) -> SetId:
    threads.write(arena.scratch.new_set, 0, Thread(marker, stop_tokens, 0))
    return threads.intern(arena, arena.scratch.new_set, 1)


@kernel
def expanded(arena: Arena, state: StateId) -> SetId:
    """Return the state's threads, once each has gone on to what it reads."""
    readers = _own_readers(arena, state)
    onward = onward_of(arena, state)
    if onward == NO_STATE:
        return readers
    count = 0
    for set_id in (readers, _own_readers(arena, onward)):
        for index in range(threads.size(arena, set_id)):
            thread = threads.member(arena, set_id, index)
            if arena.pool[thread.address + op.OP] != op.ENDING and count < MAX_THREADS:
                threads.write(arena.scratch.new_set, count, thread)
                count += 1
    return threads.intern(arena, arena.scratch.new_set, count)


@kernel
def _own_readers(arena: Arena, state: StateId) -> SetId:
    if arena.pool[state + at.EXPANDED] == NO_SET:
        set_id = set_of(arena, state)
        while _has_waiting(arena, set_id):  # a shortcut may follow an entry
            set_id = _past_waiting(arena, set_id)
        arena.pool[state + at.EXPANDED] = set_id
    return SetId(arena.pool[state + at.EXPANDED])


@inlined
def _has_waiting(arena: Arena, set_id: SetId) -> bool:
    for index in range(threads.size(arena, set_id)):
        if threads.waits_to_expand(arena, threads.member(arena, set_id, index)):
            return True
    return False


@inlined
def _past_waiting(arena: Arena, set_id: SetId) -> SetId:
    closure.begin(arena.scratch)
    for index in range(threads.size(arena, set_id)):
        thread = threads.member(arena, set_id, index)
        address = thread.address
        if threads.waits_to_expand(arena, thread):
            address = op.next_address(arena.pool, address)
        closure.visit(arena.scratch, address, thread.callers, thread.register)
    readers = closure.finish(arena)
    if readers == NO_SET:  # in EXPANDED that would mean "not computed", so store an empty set
        return threads.intern(arena, arena.scratch.new_set, 0)
    return readers


@inlined
def reads_as_syntax(arena: Arena, state: StateId, byte: int) -> bool:
    pool = arena.pool
    readers = expanded(arena, state)
    for index in range(threads.size(arena, readers)):
        address = threads.member(arena, readers, index).address
        if pool[address + op.OP] != op.SYNTAX:
            continue
        while address != op.NO_ADDRESS:
            if pool[address + op.A] <= byte <= pool[address + op.B]:
                return True
            address = op.next_range(pool, address)
    return False


@inlined
def class_map_of(arena: Arena, state: StateId) -> int:
    """Return the class map. It is built at the first step, which many states never take."""
    if arena.pool[state + at.CLASS_MAP] == 0:
        _build_class_map(arena, state)
    return int(arena.pool[state + at.CLASS_MAP])


@kernel
def _build_class_map(arena: Arena, state: StateId) -> None:
    pool = arena.pool
    onward = onward_of(arena, state)
    if onward != NO_STATE and pool[onward + at.CLASS_MAP] == 0:
        pool[onward + at.CLASS_MAP] = classes.build(arena, _own_readers(arena, onward), 0)
    beside = 0 if onward == NO_STATE else int(pool[onward + at.CLASS_MAP])
    pool[state + at.CLASS_MAP] = classes.build(arena, _own_readers(arena, state), beside)


@inlined
def step(arena: Arena, state: StateId, symbol: int) -> StateId:
    """Return the state after a symbol, or DEAD."""
    return step_by(arena, state, class_map_of(arena, state), symbol)


@inlined
def step_by(arena: Arena, state: StateId, class_map: int, symbol: int) -> StateId:
    """Do as `step` does, for a loop that has looked the state's class map up."""
    transition = classes.transition_at(arena, class_map, symbol)
    if arena.pool[transition] == NO_STATE:
        arena.pool[transition] = _compute_transition(arena, state, symbol)
    return StateId(arena.pool[transition])


@kernel
def _compute_transition(arena: Arena, state: StateId, symbol: int) -> StateId:
    assert is_in_table(arena, state), "a transition from what is no state"
    onward = onward_of(arena, state)
    if onward == NO_STATE:
        return _own_transition(arena, state, symbol, DEAD)
    transition = classes.transition_at(arena, int(arena.pool[onward + at.CLASS_MAP]), symbol)
    if arena.pool[transition] == NO_STATE:
        arena.pool[transition] = _own_transition(arena, onward, symbol, DEAD)
    return _own_transition(arena, state, symbol, StateId(arena.pool[transition]))


@kernel
def _own_transition(arena: Arena, state: StateId, symbol: int, beside: StateId) -> StateId:
    """Move the state's own threads on, and add those of another state."""
    pool = arena.pool
    scratch = arena.scratch
    readers = _own_readers(arena, state)
    if symbol < at.AS_MARKUP and _is_within_literal(arena, readers):
        return _along_literal(arena, threads.member(arena, readers, 0))
    range_count = 0
    closure.begin(scratch)
    for index in range(threads.size(arena, readers)):
        address, callers, register = threads.member(arena, readers, index)
        if not op.reads_a_byte(pool[address + op.OP]):
            continue
        if symbol >= at.AS_MARKUP:
            if classes.survives(pool[address + op.OP], symbol):
                closure.visit(scratch, address, callers, register)
            continue
        while address != op.NO_ADDRESS:
            if pool[address + op.A] <= symbol <= pool[address + op.B]:
                closure.visit(scratch, op.next_address(pool, address), callers, register)
            range_count += 1
            address = op.next_range(pool, address)
    burn(scratch, 1 + range_count // _RANGES_PER_FUEL)
    if scratch.visited_count == 0:
        return beside
    if beside != DEAD:
        _visit_all(arena, set_of(arena, beside))
    return state_of(arena, closure.finish(arena))


@inlined
def _is_within_literal(arena: Arena, readers: SetId) -> bool:
    """Return whether the one thread can read only one byte, and then only one more."""
    if threads.size(arena, readers) != 1:
        return False
    pool = arena.pool
    address = threads.member(arena, readers, 0).address
    if not reads_one_byte(pool, address):
        return False
    following = op.next_address(pool, address)
    return following > address and reads_one_byte(pool, following)


@inlined
def reads_one_byte(pool: NDArray[np.int32], address: Address) -> bool:
    if not op.reads_a_byte(pool[address + op.OP]) or pool[address + op.A] != pool[address + op.B]:
        return False
    return op.next_range(pool, address) == op.NO_ADDRESS


@inlined
def _along_literal(arena: Arena, reader: Thread) -> StateId:
    """Most states of a new schema are these, so they skip the closure and the search for an equal.

    One that is stored twice does not multiply: it has one way on, and any loop goes backwards.
    """
    following = Thread(op.next_address(arena.pool, reader.address), reader.callers, reader.register)
    threads.write(arena.scratch.new_set, 0, following)
    return state_of(arena, threads.append(arena, arena.scratch.new_set, 1))


@inlined
def advance(arena: Arena, tokens: Tokens, state: StateId, token: int) -> StateId:
    """Return the state after a token, or DEAD."""
    return advance_avoiding(arena, tokens, state, token, 0)


@inlined
def advance_avoiding(
    arena: Arena, tokens: Tokens, state: StateId, token: int, avoided: int
) -> StateId:
    """Do as `advance` does, but return DEAD if a state on the way has one of these FLAGS."""
    if not 0 <= token < token_count(tokens) or flags_of(arena, state) & avoided:
        return DEAD
    stop_tokens = stop_tokens_of(arena, state)
    is_end = _is_stop_token(arena, stop_tokens, token)
    if is_end and status(arena, state) != at.INCOMPLETE:
        return _finished(arena, stop_tokens)

    spelling = spelling_of(tokens, token)
    if len(spelling) == 0:
        return DEAD
    unnamed = state
    state = before_token(arena, tokens, state, token)
    is_named = state != unnamed
    for symbol in spelling:
        if is_end and symbol == at.AS_MARKUP:
            state = step(arena, state, at.AS_END_MARKUP)
        else:
            state = step(arena, state, int(symbol))
        if state == DEAD or flags_of(arena, state) & avoided:
            return DEAD
    # Within the value an ordinary stop token is just text. A special one may be the last of a tag's
    # markup, as some chat formats have it, and may stand wherever the program names it.
    is_special = spelling[0] == at.AS_MARKUP
    if not (is_end and is_special):
        return state
    if status(arena, state) == at.COMPLETE:
        return _finished(arena, stop_tokens)
    return state if is_named else DEAD


@inlined
def before_token(arena: Arena, tokens: Tokens, state: StateId, token: int) -> StateId:
    """Return the state in which to read the token's symbols. Mostly it is the same one."""
    if not flags_of(arena, state) & at.NAMES_TOKENS:
        return state
    return _before_named(arena, tokens, state, token)


@kernel
def _before_named(arena: Arena, tokens: Tokens, state: StateId, token: int) -> StateId:
    spelling = spelling_of(tokens, token)
    is_special = len(spelling) > 0 and spelling[0] == at.AS_MARKUP
    is_special_stop = is_special and _is_stop_token(arena, stop_tokens_of(arena, state), token)
    set_id = named.before_symbols(arena, tokens, set_of(arena, state), token, is_special_stop)
    return state_of(arena, set_id)


@inlined
def _is_stop_token(arena: Arena, stop_tokens: SetId, token: int) -> bool:
    for index in range(threads.size(arena, stop_tokens)):
        if threads.member(arena, stop_tokens, index).register == token:
            return True
    return False


@kernel
def _finished(arena: Arena, stop_tokens: SetId) -> StateId:
    return state_of(arena, _marker_set(arena, at.AT_FINISH, stop_tokens))
