"""Sets the logits that a mask forbids to minus infinity, in a Triton kernel.

One program does one block of one row. It reads the block's words from the mask's base row, and
replaces those that the mask patches. It never reads the logits.
"""

import triton
import triton.language as tl

from vllm_structured_plugin.device import records

BLOCK_WORDS = 256  # 8,192 tokens, as in vLLM's own kernel

# A kernel may read only the globals that are constexpr.
_BASE = tl.constexpr(records.BASE)
_PATCH_COUNT = tl.constexpr(records.PATCH_COUNT)
_PATCHES = tl.constexpr(records.PATCHES)
_PATCH_INDEX = tl.constexpr(records.PATCH_INDEX)
_PATCH_WORD = tl.constexpr(records.PATCH_WORD)
_PATCH_SIZE = tl.constexpr(records.PATCH_SIZE)
_UNMASKED = tl.constexpr(records.UNMASKED)


def blocks_of(token_count: int) -> int:
    return -(-token_count // (32 * BLOCK_WORDS))


# Where the logits lie and how they are padded must not cost a compile in the middle of serving.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["logits_stride", "token_count"],
    do_not_specialize_on_alignment=["logits", "logit_starts"],
)
def apply_masks(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    token_count: tl.tensor,
    logit_starts: tl.tensor,  # for each request of the batch, and then where the last one ends
    lines: tl.tensor,  # for each constrained request: its index in the batch, and then its ids
    table: tl.tensor,
    own_rows: tl.tensor,
    row_words: tl.tensor,
    ROWS_PER_REQUEST: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    line = lines + tl.program_id(0) // ROWS_PER_REQUEST * (1 + ROWS_PER_REQUEST)
    position = tl.program_id(0) % ROWS_PER_REQUEST
    request = tl.load(line)
    mask = tl.load(line + 1 + position)
    logit_row = tl.load(logit_starts + request) + position
    # Only the device knows how many of a request's drafts are verified.
    if (mask == _UNMASKED) | (logit_row >= tl.load(logit_starts + request + 1)):
        return

    first_word = tl.program_id(1) * BLOCK_WORDS
    if mask < 0:
        indices = first_word + tl.arange(0, BLOCK_WORDS)
        row = own_rows + (-1 - mask).to(tl.int64) * row_words
        words = tl.load(row + indices, mask=indices < row_words, other=0)
    else:
        words = table_words(table, mask, row_words, first_word, BLOCK_WORDS)

    tokens = 32 * first_word + tl.arange(0, 32 * BLOCK_WORDS)
    tl.store(
        logits + logit_row.to(tl.int64) * logits_stride + tokens,
        float("-inf"),
        mask=forbidden_tokens(words, BLOCK_WORDS) & (tokens < token_count),
    )


@triton.jit  # type: ignore[untyped-decorator]
def forbidden_tokens(words: tl.tensor, BLOCK_WORDS: tl.constexpr) -> tl.tensor:
    is_forbidden = ((words[:, None] >> tl.arange(0, 32)[None, :]) & 1) == 0
    return tl.reshape(is_forbidden, (32 * BLOCK_WORDS,))


@triton.jit  # type: ignore[untyped-decorator]
def table_words(
    table: tl.tensor,
    mask: tl.tensor,
    row_words: tl.tensor,
    first_word: tl.tensor,
    BLOCK_WORDS: tl.constexpr,
) -> tl.tensor:
    """Return a block of the mask's base row, with its patches applied."""
    record = table + mask
    indices = first_word + tl.arange(0, BLOCK_WORDS)
    row = table + tl.load(record + _BASE)
    words = tl.load(row + indices, mask=indices < row_words, other=0)

    # The patches are sorted, so each word finds its own by a binary search. No lane has to exchange
    # anything with another, and a mask without patches skips it all.
    patches = record + _PATCHES
    count = tl.load(record + _PATCH_COUNT)
    if count > 0:
        found = tl.zeros((BLOCK_WORDS,), tl.int32)  # the last patch at or before the word, or 0
        while count > 1:
            half = count // 2
            middle = tl.load(patches + (found + half) * _PATCH_SIZE + _PATCH_INDEX)
            found += tl.where(middle <= indices, half, 0)
            count -= half
        patch = patches + found * _PATCH_SIZE
        is_patched = tl.load(patch + _PATCH_INDEX) == indices
        words = tl.where(is_patched, tl.load(patch + _PATCH_WORD), words)
    return words
