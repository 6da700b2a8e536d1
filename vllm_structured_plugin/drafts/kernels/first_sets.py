"""A state's FIRST set is the bytes that it can read next. This file also picks the likeliest.

The set is split into *classes*, ranges of bytes that lead to one state, and each class is an edge.
"""

from __future__ import annotations

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.drafts.kernels import (
    gaps,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_SET, StateId
from vllm_structured_plugin.runtime.table.kernels import states, threads
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena, burn
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel
from vllm_structured_plugin.runtime.table.limits import TooComplexError

QUOTE, _COMMA, _BACKSLASH, _CLOSING_BRACE = b'",\\}'
_PLAIN_TEXT = ord("0")  # no marker is likely to have it
_FIRST_NON_ASCII = 0x80
MAX_RECORD_SIZE = records.EDGES + (records.SPECIAL + 1) * records.EDGE_SIZE

_MAX_GUESSABLE_BYTES = 16  # data with more first bytes than this is not guessed at
_MIN_TEXT_BYTES = 96  # more than printable ASCII has
_MIN_RANGE_BYTES = 10  # the digits
_MIN_WIDE_CHOICE = 3
_MAX_RANGES = 2500  # a state with more is not worth drafting for
_FUEL_PER_SET = 40

# A row of `store.roles` has these bits for each byte.
_SYNTAX = 1
_MARKUP = 2
_DATA = 4
_BEGINS_CLASS = 8
_INSIGNIFICANT = 16  # white space that could be left out
_READABLE = _SYNTAX | _MARKUP | _DATA
# Above them is the highest address of a range of syntax or markup that begins with the byte. A
# program is written backwards, so that orders them as the constraint declares them.
_ORDER_SHIFT = 8

# The rows.
_HERE = 0
_ONWARD = 1


@kernel
def describe(arena: Arena, store: Store, node: int, state: StateId) -> None:
    """Write a new node's edges, its FLAGS and its LIKELY_BYTE."""
    store.words[node + records.EDGE_COUNT] = 0
    readers = states.expanded(arena, state)
    if threads.size(arena, readers) == 1:
        address = threads.member(arena, readers, 0).address
        if states.reads_one_byte(arena.pool, address):
            _describe_literal(store, node, arena.pool[address + op.OP], arena.pool[address + op.A])
            return

    _read_roles(arena, store, _HERE, state)
    _mark_whitespace(arena, store, state)
    flags = _add_edges(store, node)
    byte = st.NO_BYTE
    if states.status(arena, state) == at.INCOMPLETE:
        byte = _likeliest_syntax(arena, store, state)
        if byte != st.NO_BYTE:
            flags |= st.EXPECTS_SYNTAX
        else:
            byte = _likeliest_other(arena, store, state, flags)
    else:
        flags &= ~st.HAS_ONE_WAY
    store.notes[node + st.FLAGS] = flags
    store.notes[node + st.LIKELY_BYTE] = byte


@inlined
def _describe_literal(store: Store, node: int, role: int, byte: int) -> None:
    """Most states of a new schema are within a key, where there is just one byte to read."""
    _add_edge(store, node, byte, byte, st.READS_SYNTAX if role == op.SYNTAX else 0)
    flags = st.HAS_DATA
    if role == op.SYNTAX:
        flags = st.EXPECTS_SYNTAX
    elif role == op.MARKUP:
        flags = st.HAS_MARKUP
        _add_edge(store, node, records.SPECIAL, records.SPECIAL, st.IS_IGNORED)
    store.notes[node + st.FLAGS] = flags | st.HAS_ONE_WAY
    store.notes[node + st.LIKELY_BYTE] = byte


@kernel
def _read_roles(arena: Arena, store: Store, row: int, state: StateId) -> None:
    pool = arena.pool
    roles = store.roles[row]
    for byte in range(256):
        roles[byte] = 0
    readers = NO_SET if state == DEAD else states.expanded(arena, state)
    range_count = 0
    for index in range(threads.size(arena, readers)):
        address = threads.member(arena, readers, index).address
        opcode = pool[address + op.OP]
        role = _SYNTAX if opcode == op.SYNTAX else _MARKUP if opcode == op.MARKUP else _DATA
        while address != op.NO_ADDRESS and op.reads_a_byte(opcode):
            low = int(pool[address + op.A])
            high = int(pool[address + op.B])
            for byte in range(low, high + 1):
                roles[byte] |= role
            roles[low] |= _BEGINS_CLASS
            if high < 255:
                roles[high + 1] |= _BEGINS_CLASS
            if role != _DATA and address > roles[low] >> _ORDER_SHIFT:
                roles[low] = address << _ORDER_SHIFT | roles[low] & ((1 << _ORDER_SHIFT) - 1)
            range_count += 1
            if range_count > _MAX_RANGES:
                raise TooComplexError
            address = op.next_range(pool, address)
    burn(arena.scratch, _FUEL_PER_SET + range_count)


@inlined
def _mark_whitespace(arena: Arena, store: Store, state: StateId) -> None:
    roles = store.roles[_HERE]
    kinds = 0
    for byte in range(ord(" ") + 1):
        if gaps.is_whitespace(byte) and roles[byte] & _READABLE == _SYNTAX:
            kinds += 1
    for byte in range(ord(" ") + 1):
        if not gaps.is_whitespace(byte):
            continue
        roles[byte] |= _BEGINS_CLASS
        # No key holds all four kinds. Fewer may be a part of one, like that of "a b".
        if roles[byte] & _READABLE == _SYNTAX and (
            kinds == len(op.WHITESPACE) or _adds_nothing(arena, store, state, byte)
        ):
            roles[byte] |= _INSIGNIFICANT


@kernel
def _adds_nothing(arena: Arena, store: Store, state: StateId, space: int) -> bool:
    """Return whether all that may follow this white space may also come without it."""
    _read_roles(arena, store, _ONWARD, states.step(arena, state, space))
    for byte in range(256):
        is_new = store.roles[_ONWARD, byte] & _READABLE and not store.roles[_HERE, byte] & _READABLE
        if is_new and not gaps.is_whitespace(byte):
            return False
    return True


@kernel
def _add_edges(store: Store, node: int) -> int:
    """Add an edge for each class, and return the node's flags."""
    roles = store.roles[_HERE]
    data_bytes = _count(store, _DATA, 0)
    markup_bytes = _count(store, _MARKUP, 0)
    is_text = data_bytes >= _MIN_TEXT_BYTES and _count(store, _READABLE, _FIRST_NON_ASCII) > 0
    has_exit = _count(store, _SYNTAX | _MARKUP, 0) > 0
    flags = st.IS_TEXT if is_text else 0
    flags |= st.HAS_DATA if data_bytes else 0
    flags |= st.HAS_MARKUP if markup_bytes else 0
    flags |= st.IS_OPEN if data_bytes > 1 or markup_bytes > 1 else 0

    # Escapes, the bytes of a character and the lengths of a text would be many nodes, which tell
    # nothing new. So text ignores them.
    end = _FIRST_NON_ASCII if is_text else 256
    ways = 0
    single_bytes = 0
    low = 0
    while low < end:
        high = low
        while high + 1 < end and not roles[high + 1] & _BEGINS_CLASS:
            high += 1
        role = roles[low]
        if role & _INSIGNIFICANT:
            _add_edge(store, node, low, high, st.READS_SYNTAX | st.IS_WHITESPACE)
            flags |= st.HAS_WHITESPACE
        elif role & _READABLE:
            is_minor = has_exit or (low == high and low == _BACKSLASH)
            edge_flags = st.READS_SYNTAX if role & _SYNTAX else 0
            if is_text and is_minor and role & _READABLE == _DATA:
                edge_flags = st.IS_IGNORED
            _add_edge(store, node, low, high, edge_flags)
            ways += 1
            single_bytes += low == high
            flags |= st.HAS_A_RANGE if high - low + 1 >= _MIN_RANGE_BYTES else 0
        low = high + 1
    if is_text:
        _add_edge(store, node, _FIRST_NON_ASCII, 255, st.IS_IGNORED)
    if markup_bytes:
        _add_edge(store, node, records.SPECIAL, records.SPECIAL, st.IS_IGNORED)

    flags |= st.HAS_ONE_WAY if ways == 1 and single_bytes == 1 and not is_text else 0
    return flags | (st.IS_WIDE_CHOICE if single_bytes >= _MIN_WIDE_CHOICE else 0)


@inlined
def _add_edge(store: Store, node: int, low: int, high: int, flags: int) -> None:
    edge = st.edges_end(store, node)
    is_loop = flags & (st.IS_WHITESPACE | st.IS_IGNORED)
    store.words[edge + records.EDGE_SYMBOLS] = high << records.SYMBOL_BITS | low
    store.words[edge + records.EDGE_TARGET] = node if is_loop else records.NOWHERE
    store.edge_flags[edge] = flags
    store.words[node + records.EDGE_COUNT] += 1


@inlined
def _count(store: Store, role: int, first: int) -> int:
    """Return how many bytes have the role, from the first one on."""
    count = 0
    for byte in range(first, 256):
        count += store.roles[_HERE, byte] & role != 0
    return count


@kernel
def _first_declared(store: Store, row: int, role: int) -> int:
    """Return the first byte with that role, but for a quote or white space, or else NO_BYTE."""
    first = st.NO_BYTE
    highest = 0
    for byte in range(256):
        bits = store.roles[row, byte]
        is_passed_over = bits & _INSIGNIFICANT or (role == _SYNTAX and byte == QUOTE)
        if bits & role and bits >> _ORDER_SHIFT > highest and not is_passed_over:
            first = byte
            highest = bits >> _ORDER_SHIFT
    return first


@inlined
def _likeliest_syntax(arena: Arena, store: Store, state: StateId) -> int:
    roles = store.roles[_HERE]
    if not roles[_COMMA] & _SYNTAX:
        byte = _first_declared(store, _HERE, _SYNTAX)
        return QUOTE if byte == st.NO_BYTE and roles[QUOTE] & _SYNTAX else byte
    if not roles[_CLOSING_BRACE] & _SYNTAX:
        return _COMMA

    # The object goes on if the schema names another key.
    in_key = states.step(arena, state, _COMMA)
    if in_key != DEAD:
        in_key = states.step(arena, in_key, QUOTE)
    _read_roles(arena, store, _ONWARD, in_key)
    return _CLOSING_BRACE if _first_declared(store, _ONWARD, _SYNTAX) == st.NO_BYTE else _COMMA


@inlined
def _likeliest_other(arena: Arena, store: Store, state: StateId, flags: int) -> int:
    if flags & st.IS_TEXT and _count(store, _MARKUP, 0) > 1:
        return _likeliest_in_text(arena, store, state)
    if flags & st.HAS_MARKUP:
        return _first_declared(store, _HERE, _MARKUP)
    likeliest = st.NO_BYTE
    if _count(store, _DATA, 0) <= _MAX_GUESSABLE_BYTES:
        for byte in range(256):
            if store.roles[_HERE, byte] & _DATA and store.roles[_HERE, byte] & _BEGINS_CLASS:
                likeliest = byte
    return likeliest


@inlined
def _likeliest_in_text(arena: Arena, store: Store, state: StateId) -> int:
    """A text's closing marker can begin anew at any byte, but is likelier to go on."""
    _read_roles(arena, store, _ONWARD, states.step(arena, state, _PLAIN_TEXT))
    lowest = going_on = st.NO_BYTE
    for byte in range(255, -1, -1):
        if store.roles[_HERE, byte] & _MARKUP:
            lowest = byte  # a line end, if that may come before the marker
            if going_on == st.NO_BYTE and not store.roles[_ONWARD, byte] & _MARKUP:
                going_on = byte
    return lowest if going_on == st.NO_BYTE else going_on
