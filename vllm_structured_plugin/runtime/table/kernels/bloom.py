"""A Bloom filter of one request's entries, which spares most tokens the exact check in Python.

It knows only entries that are JSON strings with no escapes, as nearly all keys are. Of each it
keeps the *stem*: the string without the last bytes that a token might add as it closes one. While
the open string has a new stem and room to grow, no token can make it a repeat.

At anything else it turns UNSURE, until the output has left all scopes. It never decides that
something is a repeat. The request's history in `filters/unique/` does, and first catches up on the
tokens that it missed. The history owns this filter's memory, and kernels get the address.
"""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.runtime.table.ids import DEAD, StateId
from vllm_structured_plugin.runtime.table.kernels import crossings, room, states
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, spelling_of
from vllm_structured_plugin.runtime.table.kernels.room import BACKSLASH, QUOTE
from vllm_structured_plugin.runtime.table.kernels.support.intrinsics import set_word_at, word_at
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

NO_FILTER = 0

# Its words. The first five are those of a `Scan`.
MODE = 0
_HASH = 1
_STEM = 2
_LENGTH = 3
LONGEST = 4
LAG = 5  # how many of the latest tokens the history has not followed
BEHIND = 6  # the state before those
IS_FRESH = 7  # whether that state is outside all scopes, so that the history must start again
MAX_LAG = 8
TAIL_BYTES = 9  # a bit for each byte that a token may have before a closing quote, 32 in a word
_FILTER = 17
_FILTER_WORDS = 512  # after 1,000 entries, about one new stem in 200 seems known
SIZE = _FILTER + _FILTER_WORDS

# The values of MODE.
_BETWEEN = 0
IN_STRING = 1
UNSURE = 2

_EMPTY = 1  # the hash of no bytes
_MULTIPLIER = 1_103_515_245
_MODULUS = 2**31 - 1


class Scan(NamedTuple):
    """This is the part of the filter that changes with each byte. Drafts change only this."""

    mode: int
    hash: int  # of the open string
    stem: int  # the hash of its stem
    length: int  # with its opening quote
    longest: int  # of the earlier entries; 0 if there is none
    drafted: int  # a filter of one word, for the stems that end within the drafts


@kernel
def advance(arena: Arena, tokens: Tokens, state: StateId, token: int, bloom_filter: int) -> StateId:
    """Read a token that is in a scope. Return DEAD if the history has to follow it."""
    target = states.advance(arena, tokens, state, token)
    if target == DEAD:
        return DEAD
    is_in_scope = states.flags_of(arena, state) & at.IN_SCOPE
    scan = scan_of(bloom_filter if is_in_scope else NO_FILTER)
    if not is_in_scope:
        for index in range(_FILTER, SIZE):
            set_word_at(bloom_filter, index, 0)
        set_word_at(bloom_filter, LAG, 0)
        set_word_at(bloom_filter, IS_FRESH, 1)
    scan, may_repeat = read(arena, tokens, state, token, scan, bloom_filter, False)
    set_word_at(bloom_filter, MODE, scan.mode)
    set_word_at(bloom_filter, _HASH, scan.hash)
    set_word_at(bloom_filter, _STEM, scan.stem)
    set_word_at(bloom_filter, _LENGTH, scan.length)
    set_word_at(bloom_filter, LONGEST, scan.longest)
    if may_repeat or word_at(bloom_filter, LAG) >= word_at(bloom_filter, MAX_LAG):
        return DEAD
    fall_behind(bloom_filter, state)
    return target


@inlined
def fall_behind(bloom_filter: int, state: StateId) -> None:
    """Count the token after this state as one that the history has not read."""
    lag = word_at(bloom_filter, LAG)
    if lag == 0:
        set_word_at(bloom_filter, BEHIND, state)
    set_word_at(bloom_filter, LAG, lag + 1)


@inlined
def scan_of(bloom_filter: int) -> Scan:
    """Return the scan at the end of the output. Outside all scopes, pass NO_FILTER."""
    if bloom_filter == NO_FILTER:
        return Scan(_BETWEEN, _EMPTY, _EMPTY, 0, 0, 0)
    return Scan(
        word_at(bloom_filter, MODE),
        word_at(bloom_filter, _HASH),
        word_at(bloom_filter, _STEM),
        word_at(bloom_filter, _LENGTH),
        word_at(bloom_filter, LONGEST),
        0,
    )


@kernel
def read(
    arena: Arena,
    tokens: Tokens,
    state: StateId,
    token: int,
    scan: Scan,
    bloom_filter: int,
    is_draft: bool,
) -> tuple[Scan, bool]:
    """Return the scan after a valid token, and whether it may have ended a repeat."""
    mode, hashed, stem, length, longest, drafted = scan
    may_repeat = False
    state = states.before_token(arena, tokens, state, token)
    for symbol in spelling_of(tokens, token):
        was_at_start = states.flags_of(arena, state) & at.AT_ENTRY_START
        state = states.step(arena, state, int(symbol))
        if state == DEAD:  # a stop token, which is not read as its bytes
            break
        flags = states.flags_of(arena, state)
        bounds = flags & (at.AT_ENTRY_START | at.AT_ENTRY_END)

        if mode == IN_STRING:
            if not flags & at.IN_ENTRY:  # it is a named key after all
                mode = _BETWEEN
            elif symbol == QUOTE and bounds == at.AT_ENTRY_END:
                may_repeat |= _may_hold(bloom_filter, drafted, stem)
                if is_draft:
                    drafted |= _bits_of(stem)
                else:
                    _add(bloom_filter, stem)
                longest = max(longest, length)
                mode = _BETWEEN
            elif bounds or symbol in (QUOTE, BACKSLASH) or symbol >= at.AS_MARKUP:
                mode = UNSURE
            else:
                hashed = (hashed + int(symbol)) * _MULTIPLIER % _MODULUS
                length += 1
                if not _is_tail_byte(bloom_filter, int(symbol)):
                    stem = hashed
        elif mode == _BETWEEN and flags & at.IN_ENTRY:
            is_gap = bounds == at.AT_ENTRY_START and (symbol <= ord(" ") or not was_at_start)
            if was_at_start and symbol == QUOTE and not bounds:
                mode = IN_STRING
                hashed = _EMPTY
                stem = _EMPTY
                length = 1
            elif not is_gap:
                mode = UNSURE

        if mode == UNSURE and flags & at.AT_ENTRY_END:
            may_repeat |= longest > 0
            longest = max(longest, 1)
    return Scan(mode, hashed, stem, length, longest, drafted), may_repeat


@kernel
def may_be_stuck(
    arena: Arena, tokens: Tokens, state: StateId, scan: Scan, bloom_filter: int
) -> bool:
    """Return whether the state's mask may allow a token after which only a repeat could follow."""
    listed = arena.pool[state + at.CROSSINGS]
    if listed != crossings.NO_LIST and (scan.longest or arena.pool[listed + at.LIST_ENDS_AN_ENTRY]):
        if scan.mode == UNSURE:
            return True
        if room.after_crossing(arena, tokens, state) <= max(scan.longest, scan.length):
            return True
    flags = states.flags_of(arena, state)
    if not flags & at.IN_ENTRY or scan.longest == 0:
        return False
    if scan.mode == UNSURE:
        return True
    if scan.mode == IN_STRING:
        is_cramped = scan.length + room.of(arena, state) <= scan.longest
        return is_cramped or _may_hold(bloom_filter, scan.drafted, scan.stem)
    if flags & at.AT_ENTRY_START:
        is_cramped = room.after_quote(arena, state) < scan.longest
        return is_cramped or _may_hold(bloom_filter, scan.drafted, _EMPTY)
    return False


@inlined
def _is_tail_byte(bloom_filter: int, byte: int) -> bool:
    return bloom_filter == NO_FILTER or bool(
        word_at(bloom_filter, TAIL_BYTES + byte // 32) >> byte % 32 & 1
    )


@inlined
def _may_hold(bloom_filter: int, drafted: int, stem: int) -> bool:
    bits = _bits_of(stem)
    if drafted & bits == bits:
        return True
    return bloom_filter != NO_FILTER and word_at(bloom_filter, _word_of(stem)) & bits == bits


@inlined
def _add(bloom_filter: int, stem: int) -> None:
    set_word_at(
        bloom_filter, _word_of(stem), word_at(bloom_filter, _word_of(stem)) | _bits_of(stem)
    )


@inlined
def _word_of(stem: int) -> int:
    return _FILTER + (stem >> 16) % _FILTER_WORDS


@inlined
def _bits_of(stem: int) -> int:
    """Two of a word's, and never its sign."""
    return 1 << stem % 63 | 1 << (stem >> 8) % 63
