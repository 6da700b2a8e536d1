"""These Triton kernels walk the draft automaton. `plain.py` shows what each computes.

`nodes` has a row for each request of the batch, with the node before each of its drafts.
`spellings` begins with where each token's symbols lie in it, and then where the last one's end.
"""

import triton
import triton.language as tl

from vllm_structured_plugin.device import records as mask_records
from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.device.kernel import forbidden_tokens, table_words

# A kernel may read only the globals that are constexpr.
_GUESS = tl.constexpr(records.GUESS)
_AFTER_GUESS = tl.constexpr(records.AFTER_GUESS)
_KIND = tl.constexpr(records.KIND)
_MASK = tl.constexpr(records.MASK)
_EDGE_COUNT = tl.constexpr(records.EDGE_COUNT)
_EDGES = tl.constexpr(records.EDGES)
_EDGE_SYMBOLS = tl.constexpr(records.EDGE_SYMBOLS)
_EDGE_TARGET = tl.constexpr(records.EDGE_TARGET)
_EDGE_SIZE = tl.constexpr(records.EDGE_SIZE)
_SYMBOL_BITS = tl.constexpr(records.SYMBOL_BITS)
_LOW_SYMBOL = tl.constexpr((1 << records.SYMBOL_BITS) - 1)
_NO_GUESS = tl.constexpr(records.NO_GUESS)
_FORBIDDEN = tl.constexpr(records.FORBIDDEN)
_NOWHERE = tl.constexpr(records.NOWHERE)
_OPEN = tl.constexpr(records.OPEN)
_SURE = tl.constexpr(records.SURE)
_FORBIDDEN_LOGIT = tl.constexpr(records.FORBIDDEN_LOGIT)
_MIN_GUESS_LOGIT = tl.constexpr(records.MIN_GUESS_LOGIT)
_UNMASKED = tl.constexpr(mask_records.UNMASKED)
_EDGES_AT_ONCE = tl.constexpr(32)  # a warp


@triton.jit  # type: ignore[untyped-decorator]
def locate(
    nodes: tl.tensor,
    starts: tl.tensor,  # each request's node before the step
    sampled: tl.tensor,  # a row for each request
    sampled_counts: tl.tensor,
    words: tl.tensor,
    spellings: tl.tensor,
    token_count: tl.tensor,
    DRAFTS: tl.constexpr,
) -> None:
    """Walk the tokens that a step has produced, to the node before the first draft."""
    request = tl.program_id(0)
    node = tl.load(starts + request)
    count = tl.load(sampled_counts + request)
    done = tl.zeros_like(count)
    while (done < count) & (node != _NOWHERE):
        token = tl.load(sampled + request * (DRAFTS + 1) + done)
        node = tl.maximum(_follow(words, spellings, token_count, node, token), _NOWHERE)
        done += 1
    tl.store(nodes + request * DRAFTS, node)


@triton.jit  # type: ignore[untyped-decorator]
def improve(
    drafts: tl.tensor,  # a row for each request, with what n-gram look-up has found
    scores: tl.tensor,  # for each request: 0 if it has found nothing
    nodes: tl.tensor,
    words: tl.tensor,
    spellings: tl.tensor,
    token_count: tl.tensor,
    DRAFTS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    node = tl.load(nodes + request * DRAFTS)
    if node == _NOWHERE:
        return
    line = drafts + request * DRAFTS
    is_looking = tl.load(scores + request) > 0
    position = tl.zeros_like(node)
    while (position < DRAFTS) & (node != _NOWHERE):
        token = tl.load(words + node + _GUESS)
        target = tl.load(words + node + _AFTER_GUESS)
        found = tl.load(line + position).to(tl.int32)
        if is_looking & (found != token):
            is_looking = (tl.load(words + node + _KIND) == _OPEN) | (token == _NO_GUESS)
            if is_looking:
                after_found = _follow(words, spellings, token_count, node, found)
                is_looking = after_found != _FORBIDDEN
                token = tl.where(is_looking, found, token)
                target = tl.where(is_looking, after_found, target)
        tl.store(line + position, token, mask=token != _NO_GUESS)
        node = target
        position += 1


@triton.jit(do_not_specialize=["drafts_stride"])  # type: ignore[untyped-decorator]
def advance(
    here: tl.tensor,  # gets each request's node before this draft
    nodes: tl.tensor,
    slots: tl.tensor,  # below zero for a row that is only padding
    draft_step: tl.tensor,
    drafts: tl.tensor,  # a row for each request, with the draft model's tokens so far
    drafts_stride: tl.tensor,
    words: tl.tensor,
    spellings: tl.tensor,
    token_count: tl.tensor,
    DRAFTS: tl.constexpr,
) -> None:
    """Walk the previous draft. The step is read here, since one CUDA graph serves them all."""
    request = tl.program_id(0)
    step = tl.load(draft_step).to(tl.int32)
    line = nodes + request * DRAFTS
    is_real = (tl.load(slots + request) >= 0) & (step < DRAFTS)
    node = tl.load(line + tl.maximum(step - 1, 0), mask=is_real, other=_NOWHERE)
    if (step > 0) & (node != _NOWHERE):
        token = tl.load(drafts + request * drafts_stride + step - 1).to(tl.int32)
        node = tl.maximum(_follow(words, spellings, token_count, node, token), _NOWHERE)
    tl.store(line + step, node, mask=is_real)
    tl.store(here + request, node)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["logits_stride", "logit_count"], do_not_specialize_on_alignment=["logits"]
)
def guide(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    logit_count: tl.tensor,
    here: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,  # of masks
    row_words: tl.tensor,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    """Lower the logits that a node forbids. One program does one block of one request's."""
    record = words + tl.load(here + tl.program_id(0))
    is_sure = tl.load(record + _KIND) == _SURE
    mask = tl.load(record + _MASK)
    if (mask == _UNMASKED) & ~is_sure:
        return
    first_word = tl.program_id(1) * BLOCK_WORDS
    if is_sure:
        allowed = tl.zeros((BLOCK_WORDS,), tl.int32)
    else:
        allowed = table_words(table, mask, row_words, first_word, BLOCK_WORDS)

    row = logits + tl.program_id(0).to(tl.int64) * logits_stride
    guess = tl.load(record + _GUESS)
    tokens = 32 * first_word + tl.arange(0, 32 * BLOCK_WORDS)
    is_lowered = forbidden_tokens(allowed, BLOCK_WORDS) & (tokens < logit_count) & (tokens != guess)
    tl.store(row + tokens, _FORBIDDEN_LOGIT, mask=is_lowered)
    if (tl.program_id(1) == 0) & (guess != _NO_GUESS) & (guess < logit_count):
        is_too_low = tl.load(row + guess).to(tl.float32) < _MIN_GUESS_LOGIT
        tl.store(row + guess, _MIN_GUESS_LOGIT, mask=is_too_low)


@triton.jit  # type: ignore[untyped-decorator]
def _follow(
    words: tl.tensor,
    spellings: tl.tensor,
    token_count: tl.tensor,
    node: tl.tensor,
    token: tl.tensor,
) -> tl.tensor:
    """Return the node after a token, or FORBIDDEN."""
    if token == tl.load(words + node + _GUESS):
        node = tl.load(words + node + _AFTER_GUESS)
    elif (token < 0) | (token >= token_count):
        node = tl.zeros_like(node) + _FORBIDDEN
    else:
        done = tl.load(spellings + token)
        end = tl.load(spellings + token + 1)
        while (done < end) & (node > _NOWHERE):
            node = _read(words + node, tl.load(spellings + done))
            done += 1
    return node


@triton.jit  # type: ignore[untyped-decorator]
def _read(record: tl.tensor, symbol: tl.tensor) -> tl.tensor:
    """Return the node after a symbol, or FORBIDDEN."""
    count = tl.load(record + _EDGE_COUNT)
    done = tl.zeros_like(count)
    target = done + _FORBIDDEN
    while done < count:
        numbers = done + tl.arange(0, _EDGES_AT_ONCE)
        edges = record + _EDGES + numbers * _EDGE_SIZE
        exists = numbers < count
        symbols = tl.load(edges + _EDGE_SYMBOLS, mask=exists, other=0)
        targets = tl.load(edges + _EDGE_TARGET, mask=exists, other=0)
        low = symbols & _LOW_SYMBOL
        is_hit = exists & (low <= symbol) & (symbol <= symbols >> _SYMBOL_BITS)
        target = tl.maximum(target, tl.max(tl.where(is_hit, targets, _FORBIDDEN)))
        done += _EDGES_AT_ONCE
    return target
