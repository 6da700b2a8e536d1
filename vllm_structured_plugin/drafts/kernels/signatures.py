"""Lets one state stand in for many that differ only in their registers.

Where keys or a set's items come in any order, each subset that was taken has states of its own.
They are far too many to put on the automaton.
"""

from __future__ import annotations

from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.runtime.table.ids import NO_SET, SetId, StateId
from vllm_structured_plugin.runtime.table.kernels import states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.pruning import IS_SET
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.kernels.threads import Thread

_FUEL_PER_THREAD = 4


@kernel
def of(arena: Arena, store: Store, state: StateId) -> int:
    """Return a hash that states share if their threads are at the same instructions."""
    top = states.set_of(arena, state)
    store.unsigned_sets[0] = top
    depth = 1
    while depth:
        set_id = SetId(store.unsigned_sets[depth - 1])
        signature = 0
        unsigned = NO_SET
        burn(arena.scratch, _FUEL_PER_THREAD * threads.size(arena, set_id))
        for index in range(threads.size(arena, set_id)):
            address, callers, _ = threads.member(arena, set_id, index)
            below = st.look_up(store, _key(callers))
            # Below the program lie a request's stop tokens, which are in the registers.
            if at.is_marker(address) or (below == 0 and depth == st.MAX_DEPTH):
                below = callers
            elif below == 0:
                unsigned = callers
            signature += st.mix(st.mix(0, address), below) >> 20  # so that the sum fits

        if unsigned == NO_SET:
            st.enter(store, _key(set_id), signature | 1)
            depth -= 1
        else:
            store.unsigned_sets[depth] = unsigned
            depth += 1
    return st.look_up(store, _key(top))


@kernel
def as_if_first(arena: Arena, choice: StateId, option: StateId) -> StateId:
    """Return the state that an option would have if no item of its set had been taken."""
    taken = IS_SET - 1
    at_choice = states.set_of(arena, choice)
    for index in range(threads.size(arena, at_choice)):
        register = threads.member(arena, at_choice, index).register
        if register >= IS_SET:
            taken &= register

    set_id = states.set_of(arena, option)
    count = threads.size(arena, set_id)
    is_in_set = False
    for index in range(count):
        address, callers, register = threads.member(arena, set_id, index)
        if register >= IS_SET:
            is_in_set = True
            register &= ~taken
        threads.write(arena.scratch.new_set, index, Thread(address, callers, register))
    if not is_in_set:
        return option
    return states.state_of(arena, threads.intern(arena, arena.scratch.new_set, count))


@inlined
def _key(set_id: SetId) -> int:
    return st.key_of(st.SIGNATURE_OF_SET, set_id, 0)
