"""The entry points: the kernels that Python calls, through `Table`.

Each call gets its own fuel, and may raise TableFullError or TooComplexError. A state that it is
given must be in the table, or else DEAD, from which nothing leads on. `handle.py` says what the
first argument is.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import UNMASKED
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.runtime.table.ids import (
    DEAD,
    NO_GROUP,
    NO_MASK,
    NO_SET,
    NO_STATE,
    MaskId,
    SetId,
    StateId,
)
from vllm_structured_plugin.runtime.table.kernels import (
    bloom,
    completions,
    crossings,
    masks,
    outbox,
    records,
    room,
    skipping,
    states,
    steering,
    threads,
)
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.handle import Contents, opened, store
from vllm_structured_plugin.runtime.table.kernels.data.scratch import THREAD_WORDS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    Tokens,
    row_words,
    spelling_of,
    token_count,
)
from vllm_structured_plugin.runtime.table.kernels.outbox import Outbox
from vllm_structured_plugin.runtime.table.kernels.support.jit import (
    entry_point,
    inlined,
)
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.limits import TooComplexError

# The plan of a step has a line for each request, with these columns. A request has a row for each
# of its drafts, and one more. Its caller writes them, but `fill` adds to SPENT and sets MAY_REPEAT.
STATE = 0  # NO_STATE if its rows are filled elsewhere
TOKENS_LEFT = 1  # how many tokens it may still produce
FIRST_FED = 2  # drafts before this one are reasoning, which the constraint does not see
FIRST_MASKED = 3  # rows before this one get FREE_MASK
FREE_MASK = 4  # NO_MASK allows everything
SPENT = 5  # the fuel that its rows took
GROUP = 6  # the samples of one request share the fuel for their slow masks
MAY_REPEAT = 7  # whether its rows may allow a repeated entry, which its matcher must see to
BLOOM_FILTER = 8  # its address, if the request has one
DRAFTS = 9  # and onwards, padded with -1

_FUEL_PER_LISTED_RANGE = 20  # Python sorts them
_MAX_SYNTAX_BYTES = 62  # a bit for each must fit in a signed 64-bit integer


@entry_point
def set_handle(handle: int, contents: Contents) -> None:
    store(handle, contents)


@entry_point
def fill(
    handle: int,
    plan: NDArray[np.int64],
    out: Outbox,
    first_row: int,
    work_limit: int,
) -> tuple[int, int, int, int]:
    """Put each request's masks into the outbox. Those after a forbidden draft allow everything.

    Returns how many masks were new, the most fuel that a request took, how many requests are
    MAY_REPEAT, and the bytes in use.
    """
    arena, tokens = opened(handle)
    scratch = arena.scratch
    fuel = scratch.fuel
    rows_per_request = plan.shape[1] - DRAFTS + 1
    end_row = first_row + len(plan) * rows_per_request
    assert rows_per_request >= 1, "the plan lacks columns"
    assert end_row <= len(out.ids) and end_row <= len(out.own_rows), (
        "the plan has more rows than fit"
    )
    assert out.own_rows.shape[1] == row_words(tokens), "the rows are not as wide as the vocabulary"

    new_masks = 0
    max_spent = 0
    flagged = 0
    for request in range(len(plan)):
        scratch.requests_filled = request
        line = plan[request]
        scratch.fuel = fuel - line[SPENT]
        if line[STATE] != NO_STATE:
            row = first_row + request * rows_per_request
            new_masks += _fill_request(arena, tokens, line, out, row)
        spent = fuel - scratch.fuel - line[SPENT]
        if line[GROUP] == NO_GROUP:
            line[SPENT] += spent
        else:
            line[SPENT] = spent  # its group's work left it less fuel, but is not held against it
            if spent > work_limit:
                _take_from_group(plan[request + 1 :], int(line[GROUP]), int(spent))
        max_spent = max(max_spent, line[SPENT])
        flagged += line[MAY_REPEAT]
    return new_masks, max_spent, flagged, arena.pool.itemsize * scratch.pool_used


@inlined
def _take_from_group(plan: NDArray[np.int64], group: int, fuel: int) -> None:
    for request in range(len(plan)):
        if plan[request, GROUP] == group:
            plan[request, SPENT] += fuel


@inlined
def _fill_request(
    arena: Arena,
    tokens: Tokens,
    line: NDArray[np.int64],
    out: Outbox,
    first_row: int,
) -> int:
    """Fill one request's rows, and return how many masks were new."""
    state = StateId(line[STATE])
    _check(arena, state)
    draft_count = len(line) - DRAFTS
    new_masks = 0
    has_budget = steering.has_budget(int(line[TOKENS_LEFT]))
    # Outside all scopes, it is about those that the output has left.
    bloom_filter = (
        int(line[BLOOM_FILTER]) if states.flags_of(arena, state) & at.IN_SCOPE else bloom.NO_FILTER
    )
    scan = bloom.scan_of(bloom_filter)
    for position in range(draft_count + 1):
        is_free = position < line[FIRST_MASKED]
        if state == DEAD:
            mask = NO_MASK
        elif is_free:
            mask = MaskId(line[FREE_MASK])
        else:
            mask = MaskId(arena.pool[state + at.MASK])
            if mask == NO_MASK or has_budget:
                first_new_id = arena.scratch.pool_used
                tokens_left = int(line[TOKENS_LEFT]) - position
                mask = steering.mask_within(arena, tokens, state, tokens_left)
                new_masks += mask >= first_new_id
            if _may_meet_an_entry(arena, tokens, state, has_budget) and (
                has_budget or bloom.may_be_stuck(arena, tokens, state, scan, bloom_filter)
            ):
                line[MAY_REPEAT] = 1

        assert 0 <= mask < arena.scratch.pool_used, "the mask is not in the table"
        outbox.put(arena, tokens, out, first_row + position, mask)

        if state != DEAD and position < draft_count:
            draft = int(line[DRAFTS + position])
            is_fed = position >= line[FIRST_FED]
            # A state's own mask allows just the tokens that it can advance by.
            has_own_mask = not (is_free or has_budget)
            if not (is_fed and has_own_mask) and not _allows(arena, tokens, mask, draft):
                state = DEAD
            elif is_fed:
                target = states.advance_avoiding(arena, tokens, state, draft, at.IN_SCOPE)
                if target == DEAD:
                    target = states.advance(arena, tokens, state, draft)
                    if target != DEAD:
                        scan, may_repeat = bloom.read(
                            arena, tokens, state, draft, scan, bloom_filter, True
                        )
                        line[MAY_REPEAT] |= may_repeat
                state = target
    return new_masks


@inlined
def _may_meet_an_entry(arena: Arena, tokens: Tokens, state: StateId, has_budget: bool) -> bool:
    flags = states.flags_of(arena, state)
    if has_budget:
        if flags & at.IN_SCOPE:  # then it must keep tokens in hand
            return True
        masks.mask_of(arena, tokens, state)  # a steered mask comes without CROSSINGS
    return bool(flags & at.IN_ENTRY or arena.pool[state + at.CROSSINGS] != crossings.NO_LIST)


@inlined
def _allows(arena: Arena, tokens: Tokens, mask: MaskId, token: int) -> bool:
    record = UNMASKED if mask == NO_MASK else mask + at.RECORD
    return records.allows(arena.pool, record, row_words(tokens), token)


@entry_point
def advance(handle: int, state: StateId, token: int) -> StateId:
    """Return the state after a token, or DEAD."""
    arena, tokens = opened(handle)
    _check(arena, state)
    if state == DEAD:
        return DEAD
    return states.advance(arena, tokens, state, token)


@entry_point
def advance_outside_scopes(handle: int, state: StateId, token: int) -> StateId:
    """Do as `advance` does, but return DEAD if any part of the token is in a scope."""
    arena, tokens = opened(handle)
    _check(arena, state)
    if state == DEAD:
        return DEAD
    return states.advance_avoiding(arena, tokens, state, token, at.IN_SCOPE)


@entry_point
def advance_if_new(handle: int, bloom_filter: int, state: StateId, token: int) -> StateId:
    """Advance an output by a token. Return DEAD also if the Bloom filter suspects a repeat."""
    arena, tokens = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    target = states.advance_avoiding(arena, tokens, state, token, at.IN_SCOPE)
    if bloom_filter == bloom.NO_FILTER:
        return target
    if target == DEAD:
        return bloom.advance(arena, tokens, state, token, bloom_filter)
    bloom.fall_behind(bloom_filter, state)
    return target


@entry_point
def skip(
    handle: int, state: StateId, output: NDArray[np.int64], scopes: NDArray[np.int64]
) -> tuple[int, StateId, int]:
    arena, tokens = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    return skipping.skip(arena, tokens, state, output, scopes)


@entry_point
def step(handle: int, state: StateId, symbol: int) -> StateId:
    """Return the state after a byte or AS_MARKUP, or DEAD."""
    arena, _ = opened(handle)
    _check(arena, state)
    assert 0 <= symbol <= at.AS_MARKUP, "not a symbol"
    if state == DEAD:
        return DEAD
    return states.step(arena, state, symbol)


@entry_point
def before_token(handle: int, state: StateId, token: int) -> StateId:
    arena, tokens = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    assert 0 <= token < token_count(tokens), "not a token"
    return states.before_token(arena, tokens, state, token)


@entry_point
def crossing_list(handle: int, state: StateId) -> int:
    arena, tokens = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    masks.mask_of(arena, tokens, state)
    return int(arena.pool[state + at.CROSSINGS])


@entry_point
def free_characters(handle: int, state: StateId) -> int:
    arena, _ = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    return crossings.free_characters(arena, state)


@entry_point
def room_of(handle: int, state: StateId) -> int:
    arena, _ = opened(handle)
    assert states.is_in_table(arena, state), "the state is not in the table"
    return room.of(arena, state)


@entry_point
def is_steered(handle: int, state: StateId, tokens_left: int) -> bool:
    arena, tokens = opened(handle)
    _check(arena, state)
    return state != DEAD and steering.is_steered(arena, tokens, state, tokens_left)


@entry_point
def tokens_needed(handle: int, state: StateId) -> int:
    arena, tokens = opened(handle)
    _check(arena, state)
    if state == DEAD:  # as for any other state that has no completion
        raise TooComplexError
    return completions.tokens_needed(arena, tokens, state)


@entry_point
def syntax_bytes(handle: int, state: StateId, token: int) -> int:
    """Return a bit for each byte of a valid token, set if it is JSON's syntax there."""
    arena, tokens = opened(handle)
    _check(arena, state)
    assert 0 <= token < token_count(tokens), "not a token"
    spelling = spelling_of(tokens, token)
    syntax = 0
    for index in range(min(len(spelling), _MAX_SYNTAX_BYTES)):
        symbol = int(spelling[index])
        if state == DEAD or symbol == at.AS_MARKUP:
            return 0
        if states.reads_as_syntax(arena, state, symbol):
            syntax |= 1 << index
        state = states.step(arena, state, symbol)
    return syntax


@entry_point
def byte_ranges(handle: int, state: StateId, found: NDArray[np.int64]) -> int:
    """List what the state can read, and return the count. `views.py` describes a packed range."""
    arena, _ = opened(handle)
    _check(arena, state)
    pool = arena.pool
    readers = NO_SET if state == DEAD else states.expanded(arena, state)
    count = 0
    for index in range(threads.size(arena, readers)):
        address = threads.member(arena, readers, index).address
        role = pool[address + op.OP]
        while address != op.NO_ADDRESS and op.reads_a_byte(role):
            if count == len(found):
                raise TooComplexError
            low_and_high = pool[address + op.A] << 8 | pool[address + op.B]
            found[count] = address << 24 | role << 16 | low_and_high
            count += 1
            address = op.next_range(pool, address)
    at.burn(arena.scratch, _FUEL_PER_LISTED_RANGE * count)
    return count


@entry_point
def all_but(handle: int, forbidden: NDArray[np.int64]) -> MaskId:
    arena, tokens = opened(handle)
    return masks.all_but(arena, tokens, forbidden)


@entry_point
def start(handle: int, entry: Address, stop_tokens: SetId) -> StateId:
    arena, _ = opened(handle)
    return states.start(arena, entry, stop_tokens)


@entry_point
def intern(handle: int, words: NDArray[np.int64]) -> SetId:
    arena, _ = opened(handle)
    return threads.intern(arena, words, len(words) // THREAD_WORDS)


@entry_point
def state_of(handle: int, set_id: SetId) -> StateId:
    arena, _ = opened(handle)
    return states.state_of(arena, set_id)


@entry_point
def reachable_sets(handle: int, state: StateId, found: NDArray[np.int64]) -> int:
    """List the state's set and all that it returns to. Returns how many; it stops once full."""
    arena, _ = opened(handle)
    _check(arena, state)
    if state == DEAD:
        return 0
    return threads.reachable(arena, states.set_of(arena, state), found)


@entry_point
def restore(
    handle: int,
    sizes: NDArray[np.int64],
    words: NDArray[np.int64],
    new_ids: NDArray[np.int64],
) -> StateId:
    """The arguments are those of a `SavedState`. `new_ids` has room for each set's number."""
    arena, _ = opened(handle)
    new_ids[0] = NO_SET
    first = 0
    for number in range(1, len(new_ids)):
        size = int(sizes[number - 1])
        for index in range(size):
            address, callers, register = threads.read(words, first + index)
            thread = Thread(address, SetId(new_ids[callers]), register)
            threads.write(arena.scratch.new_set, index, thread)
        new_ids[number] = threads.intern(arena, arena.scratch.new_set, size)
        first += size
    return states.state_of(arena, SetId(new_ids[-1]))


@entry_point
def expanded(handle: int, state: StateId) -> SetId:
    arena, _ = opened(handle)
    _check(arena, state)
    if state == DEAD:
        return NO_SET
    return states.expanded(arena, state)


@inlined
def _check(arena: Arena, state: StateId) -> None:
    assert state == DEAD or states.is_in_table(arena, state), "the state is not in the table"
