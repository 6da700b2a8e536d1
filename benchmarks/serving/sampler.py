"""Plays known outputs as a sampler would, and drafts as the device does.

It is compiled, so that it takes next to no time from the engine that is being measured. A request
has a *slot*: a row of `scripts` with its prompt and then its whole output, and its position there.
"""

import numba

from vllm_structured_plugin.device import records as mask_records
from vllm_structured_plugin.device.drafting import records

MAX_MATCH_LENGTH = 5
NO_ROW = -1


@numba.njit(cache=True)
def sample(scripts, positions, slots, drafts, draft_counts, sampled_counts):
    """Accept the drafts that are right, and take one token more."""
    for index, slot in enumerate(slots):
        count = 0
        while count < draft_counts[index] and (
            drafts[slot, count] == scripts[slot, positions[slot] + count]
        ):
            count += 1
        sampled_counts[index] = count + 1
        positions[slot] += count + 1


@numba.njit(cache=True)
def count_forbidden(scripts, starts, ends, slots, first_rows, ids, table, own_rows):
    """Return how many of the tokens from `starts` to `ends` their masks forbid."""
    forbidden = 0
    for index, slot in enumerate(slots):
        if first_rows[index] == NO_ROW:
            continue
        for position in range(starts[index], ends[index]):
            token = scripts[slot, position]
            mask = ids[first_rows[index] + position - starts[index]]
            forbidden += not _word_of(mask, token >> 5, table, own_rows) >> (token & 31) & 1
    return forbidden


@numba.njit(cache=True)
def _word_of(mask, index, table, own_rows):
    if mask < 0:
        return own_rows[~mask, index]
    if mask == mask_records.UNMASKED:
        return -1
    for number in range(table[mask + mask_records.PATCH_COUNT]):
        patch = mask + mask_records.PATCHES + number * mask_records.PATCH_SIZE
        if table[patch + mask_records.PATCH_INDEX] == index:
            return table[patch + mask_records.PATCH_WORD]
    return table[table[mask + mask_records.BASE] + index]


@numba.njit(cache=True)
def propose(scripts, starts, positions, slots, nodes, words, spellings, drafts):
    """Draft by look-up and by the automaton, as `device/drafting/plain.py` describes."""
    for index, slot in enumerate(slots):
        script = scripts[slot]
        node = nodes[index]
        for token in script[starts[index] : positions[slot]]:
            node = max(_follow(words, spellings, node, token), records.NOWHERE)

        line = drafts[slot]
        is_looking = _look_up(script[: positions[slot]], line)
        for position, found in enumerate(line):
            guess = words[node + records.GUESS]
            if is_looking and found != guess:
                may_lead = words[node + records.KIND] == records.OPEN or guess == records.NO_GUESS
                is_allowed = _follow(words, spellings, node, found) != records.FORBIDDEN
                is_looking = may_lead and is_allowed
            token = found if is_looking else guess
            if token == records.NO_GUESS:
                break
            line[position] = token
            node = _follow(words, spellings, node, token)


@numba.njit(cache=True)
def _look_up(tokens, line):
    """Write what followed the longest and latest match of the last tokens, if there is one."""
    last = len(tokens) - 1
    longest = 0
    following = len(tokens)
    for end in range(last - 1, -1, -1):
        length = 0
        while length < min(MAX_MATCH_LENGTH, end + 1) and (
            tokens[end - length] == tokens[last - length]
        ):
            length += 1
        if length > longest:
            longest = length
            following = end + 1
    for position in range(len(line)):
        line[position] = tokens[min(following + position, last)]
    return longest > 0


@numba.njit(cache=True)
def _follow(words, spellings, node, token):
    if node == records.NOWHERE:
        return node
    if token == words[node + records.GUESS]:
        return words[node + records.AFTER_GUESS]
    for symbol in spellings[spellings[token] : spellings[token + 1]]:
        first = node + records.EDGES
        end = first + words[node + records.EDGE_COUNT] * records.EDGE_SIZE
        node = records.FORBIDDEN
        for edge in range(first, end, records.EDGE_SIZE):
            high, low = divmod(words[edge + records.EDGE_SYMBOLS], 1 << records.SYMBOL_BITS)
            if low <= symbol <= high:
                node = words[edge + records.EDGE_TARGET]
        if node == records.FORBIDDEN:
            break
    return node
