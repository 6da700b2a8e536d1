"""Reads a mask's record, be it in the mask table or in the mirror of the workers' table.

`device/records.py` has the layout.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import (
    BASE,
    PATCH_COUNT,
    PATCH_INDEX,
    PATCH_SIZE,
    PATCH_WORD,
    PATCHES,
    UNMASKED,
)
from vllm_structured_plugin.runtime.table import bits
from vllm_structured_plugin.runtime.table.bits import Bitmask, Bitmasks
from vllm_structured_plugin.runtime.table.kernels.support.jit import entry_point, inlined, kernel

UNKNOWN = -1  # what a row holds, if that is no record's mask


@inlined
def patch_at(record: int, number: int) -> int:
    return record + PATCHES + PATCH_SIZE * number


@inlined
def size_of(words: NDArray[np.int32], record: int) -> int:
    return PATCHES + PATCH_SIZE * int(words[record + PATCH_COUNT])


@kernel
def allows(words: NDArray[np.int32], record: int, row_words: int, token: int) -> bool:
    if not 0 <= token < 32 * row_words:
        return False
    if record == UNMASKED:
        return True
    index = bits.word_of(token)
    low = 0
    high = int(words[record + PATCH_COUNT])
    while low < high:
        middle = (low + high) >> 1
        patch = patch_at(record, middle)
        if words[patch + PATCH_INDEX] == index:
            return bool(words[patch + PATCH_WORD] & bits.bit_of(token))
        if words[patch + PATCH_INDEX] < index:
            low = middle + 1
        else:
            high = middle
    return bool(words[words[record + BASE] + index] & bits.bit_of(token))


@kernel
def write(words: NDArray[np.int32], record: int, held: int, row: Bitmask) -> None:
    """Make the row hold the mask. If `held`, which it holds, has the same base, little changes."""
    if record == UNMASKED:
        for index in range(len(row)):
            row[index] = bits.ALL_ALLOWED
        return
    base = words[record + BASE]
    base_row = words[base : base + len(row)]
    if held > UNMASKED and words[held + BASE] == base:
        for number in range(words[held + PATCH_COUNT]):
            index = words[patch_at(held, number) + PATCH_INDEX]
            row[index] = base_row[index]
    else:
        for index in range(len(row)):
            row[index] = base_row[index]
    for number in range(words[record + PATCH_COUNT]):
        patch = patch_at(record, number)
        row[words[patch + PATCH_INDEX]] = words[patch + PATCH_WORD]


@entry_point
def mask_allows(words: NDArray[np.int32], record: int, row_words: int, token: int) -> bool:
    assert UNMASKED <= record < len(words), "the mask is not in the table"
    return allows(words, record, row_words, token)


@entry_point
def expand(
    words: NDArray[np.int32],
    ids: NDArray[np.int32],
    own_rows: Bitmasks,
    held: NDArray[np.int32],
    out: Bitmasks,
) -> None:
    """Write a step's masks as whole rows.

    `held` has the record that each row of `out` holds, or UNKNOWN, and is kept up to date.
    """
    assert len(ids) <= len(out) and len(ids) <= len(held), "there are more masks than rows"
    assert own_rows.shape[1] == out.shape[1], "the rows differ in width"
    for row in range(len(ids)):
        mask = int(ids[row])
        assert -len(own_rows) <= mask < len(words), "the mask is not in the table"
        if mask < 0:
            for index in range(out.shape[1]):
                out[row, index] = own_rows[~mask, index]
            held[row] = UNKNOWN
        elif mask != held[row]:
            write(words, mask, int(held[row]), out[row])
            held[row] = mask
