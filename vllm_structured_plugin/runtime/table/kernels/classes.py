"""Byte classes. A state keeps one transition for each run of symbols that it cannot tell apart.

A transition for every symbol would take a kilobyte, and most states tell only a few runs apart.
So a state has a *class map*: for each block of 32 symbols, one 64-bit word with

- in its low half, a bit for each symbol at which a new class begins;
- in its high half, where the transition of the last class before the block lies in the pool.

The transitions follow the map. Those of classes that no thread reads are DEAD from the start.
"""

from __future__ import annotations

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_STATE, SetId
from vllm_structured_plugin.runtime.table.kernels import threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import (
    Arena,
    allocate,
    allocate_wide,
    burn,
)
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import bit_count
from vllm_structured_plugin.runtime.table.kernels.support.jit import CHECKED, inlined, kernel

_BLOCK_BITS = 5
_LAST_IN_BLOCK = 31
_BOUNDARIES = 2**32 - 1  # the low half of a block's word
_BLOCKS = 9  # eight for the bytes, and one for AS_MARKUP and AS_END_MARKUP
_STEPS_PER_FUEL = 4  # marking a range or a class is less work than running a thread


@inlined
def transition_at(arena: Arena, class_map: int, symbol: int) -> int:
    """Return where in the pool the state after this symbol lies."""
    block = int(arena.wide[class_map + (symbol >> _BLOCK_BITS)])
    return (block >> 32) + bit_count(block & _up_to(symbol))


@inlined
def next_class(arena: Arena, class_map: int, symbol: int) -> int:
    """Return the first symbol of the class after this one's, which must not be AS_END_MARKUP."""
    block = symbol >> _BLOCK_BITS
    boundaries = int(arena.wide[class_map + block]) & _BOUNDARIES & ~_up_to(symbol)
    while boundaries == 0:
        block += 1
        boundaries = int(arena.wide[class_map + block]) & _BOUNDARIES
    below_lowest = (boundaries & -boundaries) - 1
    return (block << _BLOCK_BITS) + bit_count(below_lowest)


@inlined
def _up_to(symbol: int) -> int:
    """Return the bits of the symbol's block, up to and with its own."""
    return (2 << (symbol & _LAST_IN_BLOCK)) - 1


@inlined
def survives(role: int, symbol: int) -> bool:
    """Return whether a special token may spell the next byte of a thread in this role."""
    return role == op.MARKUP or (symbol == at.AS_MARKUP and op.is_free_text(role))


@kernel
def build(arena: Arena, readers: SetId, beside: int) -> int:
    """Return a class map for these threads, and for those of the class map `beside`, if not 0."""
    wide = arena.wide
    class_map = allocate_wide(arena, _BLOCKS)
    for block in range(_BLOCKS):
        wide[class_map + block] = wide[beside + block] & _BOUNDARIES if beside else 0
    _mark_boundaries(arena, class_map, readers)

    before_block = int(arena.scratch.pool_used) - 1
    class_count = 0
    for block in range(_BLOCKS):
        classes_in_block = bit_count(wide[class_map + block])
        wide[class_map + block] |= (before_block + class_count) << 32
        class_count += classes_in_block
    first = allocate(arena, class_count)
    for transition in range(first, first + class_count):
        arena.pool[transition] = DEAD
    _mark_live_classes(arena, class_map, readers)
    if beside:
        _mark_live_beside(arena, class_map, beside)
        burn(arena.scratch, class_count // _STEPS_PER_FUEL)
    return class_map


@inlined
def _mark_live_beside(arena: Arena, class_map: int, beside: int) -> None:
    symbol = 0
    while True:
        if arena.pool[transition_at(arena, beside, symbol)] != DEAD:
            arena.pool[transition_at(arena, class_map, symbol)] = NO_STATE
        if symbol == at.AS_END_MARKUP:
            return
        symbol = next_class(arena, class_map, symbol)


@inlined
def _mark_boundaries(arena: Arena, class_map: int, readers: SetId) -> None:
    pool = arena.pool
    _begin_class(arena, class_map, 0)
    _begin_class(arena, class_map, at.AS_MARKUP)
    _begin_class(arena, class_map, at.AS_END_MARKUP)
    for index in range(threads.size(arena, readers)):
        thread = threads.member(arena, readers, index)
        if CHECKED:
            assert not threads.waits_to_expand(arena, thread), "a shortcut leads to another"
        address = thread.address
        if not op.reads_a_byte(pool[address + op.OP]):
            continue
        while address != op.NO_ADDRESS:
            _begin_class(arena, class_map, int(pool[address + op.A]))
            _begin_class(arena, class_map, int(pool[address + op.B]) + 1)
            address = op.next_range(pool, address)


@inlined
def _begin_class(arena: Arena, class_map: int, symbol: int) -> None:
    arena.wide[class_map + (symbol >> _BLOCK_BITS)] |= 1 << (symbol & _LAST_IN_BLOCK)


@inlined
def _mark_live_classes(arena: Arena, class_map: int, readers: SetId) -> None:
    pool = arena.pool
    for index in range(threads.size(arena, readers)):
        address = threads.member(arena, readers, index).address
        if not op.reads_a_byte(pool[address + op.OP]):
            continue
        for symbol in range(at.AS_MARKUP, at.AS_END_MARKUP + 1):
            if survives(pool[address + op.OP], symbol):
                pool[transition_at(arena, class_map, symbol)] = NO_STATE
        steps = 0
        while address != op.NO_ADDRESS:
            first = transition_at(arena, class_map, int(pool[address + op.A]))
            last = transition_at(arena, class_map, int(pool[address + op.B]))
            for transition in range(first, last + 1):
                pool[transition] = NO_STATE
            steps += 2 + last - first
            address = op.next_range(pool, address)
        burn(arena.scratch, 1 + steps // _STEPS_PER_FUEL)
