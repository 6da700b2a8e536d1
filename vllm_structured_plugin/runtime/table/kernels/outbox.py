"""Gives each of a step's rows the id that its mask has for the workers, and adds those they lack.

A mask is copied as soon as a row has it. So a clear of the mask table, even within a step, does
not concern the workers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import BASE, UNMASKED
from vllm_structured_plugin.runtime.table.bits import Bitmasks
from vllm_structured_plugin.runtime.table.ids import NO_MASK, MaskId
from vllm_structured_plugin.runtime.table.kernels import records
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data.arena import Arena
from vllm_structured_plugin.runtime.table.kernels.data.tokens import Tokens, row_words
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

OWN_ROW = -1  # in `ids`: the mask is in `own_rows`, at the same index

# The fields of `marks`.
USED = 0  # of `words`
LIMIT = 1  # on USED, in this step
HAS_OWN_ROWS = 2  # may this step have any?
EPOCH = 3  # new after each clear, and never that of another outbox
ROW_ADDRESSES = 4  # and onwards: where each of the vocabulary's rows lies in `words`, or NOT_SENT

NOT_SENT = 0
NO_EPOCH = -1  # of an outbox with no `words`


class Outbox(NamedTuple):
    words: NDArray[np.int32]  # what the workers' table will hold once they have this step
    marks: NDArray[np.int64]
    ids: NDArray[np.int32]  # for each row
    own_rows: Bitmasks


@inlined
def put(arena: Arena, tokens: Tokens, outbox: Outbox, row: int, mask: MaskId) -> None:
    """NO_MASK allows everything."""
    if mask == NO_MASK:
        outbox.ids[row] = UNMASKED
    elif arena.pool[mask + at.SENT_IN] == outbox.marks[EPOCH]:
        outbox.ids[row] = arena.pool[mask + at.SENT_AS]
    else:
        _put_new(arena, tokens, outbox, row, mask)


@kernel
def _put_new(arena: Arena, tokens: Tokens, outbox: Outbox, row: int, mask: MaskId) -> None:
    pool = arena.pool
    record = mask + at.RECORD
    width = row_words(tokens)
    size = records.size_of(pool, record)
    if outbox.marks[USED] + width + size > outbox.marks[LIMIT]:
        records.write(pool, record, records.UNKNOWN, outbox.own_rows[row])
        outbox.ids[row] = OWN_ROW
        outbox.marks[HAS_OWN_ROWS] = True
        return

    base = int(pool[record + BASE])
    if base > mask:  # the row is its own
        sent_base = _append(outbox, pool, base, width)
    else:
        mark = ROW_ADDRESSES + (base - at.RESERVED) // width
        if outbox.marks[mark] == NOT_SENT:
            outbox.marks[mark] = _append(outbox, pool, base, width)
        sent_base = int(outbox.marks[mark])
    sent = _append(outbox, pool, record, size)
    outbox.words[sent + BASE] = sent_base
    pool[mask + at.SENT_IN] = outbox.marks[EPOCH]
    pool[mask + at.SENT_AS] = sent
    outbox.ids[row] = sent


@kernel
def _append(outbox: Outbox, pool: NDArray[np.int32], first: int, count: int) -> int:
    start = int(outbox.marks[USED])
    source = pool[first : first + count]
    target = outbox.words[start : start + count]
    for index in range(count):
        target[index] = source[index]
    outbox.marks[USED] = start + count
    return start
