"""A request's *tally*: a rough record of its entries, which spares most tokens a look from Python.

It knows only entries that are JSON strings with no escapes, as nearly all keys are. Of each it
keeps the *stem* in a Bloom filter: the string, less the last bytes that a token might add as it
closes one. While the open string has a new stem and room to grow, no token can make it a repeat.

At anything else it turns *unsure*, until the output has left all scopes. It never decides that
something is a repeat: `decoding/distinct/` does, and first catches up on the tokens that it missed.

Its ledger owns its memory, and kernels get the address.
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

NO_TALLY = 0

# Its words. The first five are those of a `Pen`.
MODE = 0
_HASH = 1
_STEM = 2
_LENGTH = 3
LONGEST = 4
LAG = 5  # how many of the latest tokens the ledger has not followed
BEHIND = 6  # the state before those
IS_FRESH = 7  # whether that state is outside all scopes, so that the ledger must start again
MAX_LAG = 8
TAIL_BYTES = 9  # a bit for each byte that a token may have before a closing quote, 32 in a word
_FILTER = 17
_FILTER_WORDS = 512  # after 1,000 entries, about one new stem in 200 seems known
SIZE = _FILTER + _FILTER_WORDS

# The values of MODE.
_BETWEEN = 0
_IN_STRING = 1
UNSURE = 2

_EMPTY = 1  # the hash of no bytes
_MULTIPLIER = 1_103_515_245
_MODULUS = 2**31 - 1


class Pen(NamedTuple):
    """The part that changes with each byte. Drafts change only this."""

    mode: int
    hash: int  # of the open string
    stem: int  # the hash of its stem
    length: int  # with its opening quote
    longest: int  # of the earlier entries; 0 if there is none
    drafted: int  # a filter of one word, for the stems that end within the drafts


@kernel
def advance(arena: Arena, tokens: Tokens, state: StateId, token: int, tally: int) -> StateId:
    """For a token that is in a scope. If this is DEAD, the ledger has to follow it."""
    target = states.advance(arena, tokens, state, token)
    if target == DEAD:
        return DEAD
    pen = pen_at(arena, state, tally)
    if not _is_in_scope(arena, state):
        for index in range(_FILTER, SIZE):
            set_word_at(tally, index, 0)
        set_word_at(tally, LAG, 0)
        set_word_at(tally, IS_FRESH, 1)
    pen, may_repeat = read(arena, tokens, state, token, pen, tally, False)
    set_word_at(tally, MODE, pen.mode)
    set_word_at(tally, _HASH, pen.hash)
    set_word_at(tally, _STEM, pen.stem)
    set_word_at(tally, _LENGTH, pen.length)
    set_word_at(tally, LONGEST, pen.longest)
    if may_repeat or word_at(tally, LAG) >= word_at(tally, MAX_LAG):
        return DEAD
    fall_behind(tally, state)
    return target


@inlined
def fall_behind(tally: int, state: StateId) -> None:
    """By the token that follows this state."""
    lag = word_at(tally, LAG)
    if lag == 0:
        set_word_at(tally, BEHIND, state)
    set_word_at(tally, LAG, lag + 1)


@inlined
def pen_at(arena: Arena, state: StateId, tally: int) -> Pen:
    """For the state that the output has come to."""
    mode = _BETWEEN
    hashed = _EMPTY
    stem = _EMPTY
    length = 0
    longest = 0
    if _is_in_scope(arena, state) and tally == NO_TALLY:
        mode = UNSURE
        longest = 1
    elif _is_in_scope(arena, state):
        mode = word_at(tally, MODE)
        hashed = word_at(tally, _HASH)
        stem = word_at(tally, _STEM)
        length = word_at(tally, _LENGTH)
        longest = word_at(tally, LONGEST)
    return Pen(mode, hashed, stem, length, longest, 0)


@kernel
def read(
    arena: Arena, tokens: Tokens, state: StateId, token: int, pen: Pen, tally: int, is_draft: bool
) -> tuple[Pen, bool]:
    """The pen after a valid token, and whether an entry that ends in it may be a repeat."""
    mode, hashed, stem, length, longest, drafted = pen
    may_repeat = False
    for symbol in spelling_of(tokens, token):
        was_at_start = states.flags_of(arena, state) & at.AT_ENTRY_START
        state = states.step(arena, state, int(symbol))
        if state == DEAD:  # a stop token, which is not read as its bytes
            break
        place = states.flags_of(arena, state)
        bounds = place & (at.AT_ENTRY_START | at.AT_ENTRY_END)

        if mode == _IN_STRING:
            if not place & at.IN_ENTRY:  # it is a named key after all
                mode = _BETWEEN
            elif symbol == QUOTE and bounds == at.AT_ENTRY_END:
                may_repeat |= _may_hold(tally, drafted, stem)
                if is_draft:
                    drafted |= _bits_of(stem)
                else:
                    _add(tally, stem)
                longest = max(longest, length)
                mode = _BETWEEN
            elif bounds or symbol in (QUOTE, BACKSLASH) or symbol >= at.AS_MARKUP:
                mode = UNSURE
            else:
                hashed = (hashed + int(symbol)) * _MULTIPLIER % _MODULUS
                length += 1
                if not _is_tail_byte(tally, int(symbol)):
                    stem = hashed
        elif mode == _BETWEEN and place & at.IN_ENTRY:
            is_gap = bounds == at.AT_ENTRY_START and (symbol <= ord(" ") or not was_at_start)
            if was_at_start and symbol == QUOTE and not bounds:
                mode = _IN_STRING
                hashed = _EMPTY
                stem = _EMPTY
                length = 1
            elif not is_gap:
                mode = UNSURE

        if mode == UNSURE and place & at.AT_ENTRY_END:
            may_repeat |= longest > 0
            longest = max(longest, 1)
    return Pen(mode, hashed, stem, length, longest, drafted), may_repeat


@kernel
def may_be_stuck(arena: Arena, tokens: Tokens, state: StateId, pen: Pen, tally: int) -> bool:
    """Whether the state's mask may allow a token after which only a repeat could follow."""
    listed = arena.pool[state + at.CROSSINGS]
    if listed != crossings.NO_LIST and (pen.longest or arena.pool[listed + at.LIST_ENDS_AN_ENTRY]):
        if pen.mode == UNSURE:
            return True
        if room.after_crossing(arena, tokens, state) <= max(pen.longest, pen.length):
            return True
    place = states.flags_of(arena, state)
    if not place & at.IN_ENTRY or pen.longest == 0:
        return False
    if pen.mode == UNSURE:
        return True
    if pen.mode == _IN_STRING:
        is_cramped = pen.length + room.of(arena, state) <= pen.longest
        return is_cramped or _may_hold(tally, pen.drafted, pen.stem)
    if place & at.AT_ENTRY_START:
        is_cramped = room.after_quote(arena, state) < pen.longest
        return is_cramped or _may_hold(tally, pen.drafted, _EMPTY)
    return False


@inlined
def _is_in_scope(arena: Arena, state: StateId) -> bool:
    return bool(states.flags_of(arena, state) & at.IN_SCOPE)


@inlined
def _is_tail_byte(tally: int, byte: int) -> bool:
    return tally == NO_TALLY or bool(word_at(tally, TAIL_BYTES + byte // 32) >> byte % 32 & 1)


@inlined
def _may_hold(tally: int, drafted: int, stem: int) -> bool:
    bits = _bits_of(stem)
    if drafted & bits == bits:
        return True
    return tally != NO_TALLY and word_at(tally, _word_of(stem)) & bits == bits


@inlined
def _add(tally: int, stem: int) -> None:
    set_word_at(tally, _word_of(stem), word_at(tally, _word_of(stem)) | _bits_of(stem))


@inlined
def _word_of(stem: int) -> int:
    return _FILTER + (stem >> 16) % _FILTER_WORDS


@inlined
def _bits_of(stem: int) -> int:
    """Two of a word's, and never its sign."""
    return 1 << stem % 63 | 1 << (stem >> 8) % 63
