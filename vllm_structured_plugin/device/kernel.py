"""Sets the logits that a mask forbids to minus infinity, in a Triton kernel.

One program does one block of one row. It reads the block's words from the mask's base row, and
replaces those that the mask patches. It never reads the logits.
"""

import triton
import triton.language as tl

from vllm_structured_plugin.device import records

BLOCK_WORDS = 256  # 8,192 tokens, as in vLLM's own kernel
PATCHES_AT_ONCE = 16  # about what a block has within a string

# A kernel may read only the globals that are constexpr.
_BASE = tl.constexpr(records.BASE)
_PATCH_COUNT = tl.constexpr(records.PATCH_COUNT)
_PATCHES = tl.constexpr(records.PATCHES)
_PATCH_INDEX = tl.constexpr(records.PATCH_INDEX)
_PATCH_WORD = tl.constexpr(records.PATCH_WORD)
_PATCH_SIZE = tl.constexpr(records.PATCH_SIZE)
_MAX_PATCHES = tl.constexpr(records.MAX_PATCHES)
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
    PATCHES_AT_ONCE: tl.constexpr,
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
        words = table_words(table, mask, row_words, first_word, BLOCK_WORDS, PATCHES_AT_ONCE)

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
    PATCHES_AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Return a block of the mask's base row, with its patches applied."""
    record = table + mask
    indices = first_word + tl.arange(0, BLOCK_WORDS)
    row = table + tl.load(record + _BASE)
    words = tl.load(row + indices, mask=indices < row_words, other=0)

    patches = record + _PATCHES
    end_word = first_word + BLOCK_WORDS
    # The patches are sorted, so counting finds those of this block.
    numbers = tl.arange(0, _MAX_PATCHES)
    exists = numbers < tl.load(record + _PATCH_COUNT)
    patch_indices = tl.load(
        patches + numbers * _PATCH_SIZE + _PATCH_INDEX, mask=exists, other=end_word
    )
    done = tl.sum((patch_indices < first_word).to(tl.int32))
    end = tl.sum((patch_indices < end_word).to(tl.int32))

    while done < end:
        chunk = done + tl.arange(0, PATCHES_AT_ONCE)
        patch = patches + chunk * _PATCH_SIZE
        patch_index = tl.load(patch + _PATCH_INDEX, mask=chunk < end, other=-1)
        word = tl.load(patch + _PATCH_WORD, mask=chunk < end, other=0)
        # At most one patch hits a word, so the sum picks it out.
        is_hit = indices[:, None] == patch_index[None, :]
        words ^= tl.sum(tl.where(is_hit, words[:, None] ^ word[None, :], 0), axis=1)
        done += PATCHES_AT_ONCE
    return words
