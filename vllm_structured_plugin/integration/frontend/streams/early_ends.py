"""Takes a stop token that only ended reasoning out of an output.

A model may give its stop token while it reasons. The engine core then goes on to the answer, and a
client that sees special tokens would find an end in the middle of the text. The token's id goes
with its text, since vLLM's parsers wait for the text of an id that they see.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.engine import FinishReason

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
    from vllm.v1.engine.logprobs import LogprobsProcessor


class EarlyEnd(NamedTuple):
    from_end: int  # 1 if it is the latest token of the output
    spelling: str


def find(
    new_tokens: list[int],
    finish_reason: FinishReason | None,
    ends: Collection[int],
    tokenizer: TokenizerLike,
) -> EarlyEnd | None:
    """The first of a step's tokens that is a special stop token, and did not end the output."""
    passed = new_tokens[:-1] if finish_reason == FinishReason.STOP else new_tokens
    for index, token in enumerate(passed):
        if token in ends and _is_special(token, tokenizer):
            spelling = tokenizer.decode([token], skip_special_tokens=False)
            return EarlyEnd(len(new_tokens) - index, spelling)
    return None


def remove_token(detokenizer: BaseIncrementalDetokenizer, end: EarlyEnd) -> int:
    """Remove its id and its text. Returns how many characters that were."""
    del detokenizer.token_ids[-end.from_end]
    text = detokenizer.output_text
    # With `include_stop_str_in_output`, the same token may also end the text, and stays there.
    searched = text if end.from_end == 1 else text.removesuffix(end.spelling)
    start = searched.rfind(end.spelling)
    if start < 0:
        return 0
    detokenizer.output_text = text[:start] + text[start + len(end.spelling) :]
    return len(end.spelling)


def remove_logprobs(processor: LogprobsProcessor, index: int) -> None:
    logprobs = processor.logprobs
    if not logprobs:
        return
    kept = logprobs[:index]
    for entry in logprobs[index + 1 :]:  # flat logprobs can only be appended to
        kept.append(entry)
    processor.logprobs = kept


def _is_special(token: int, tokenizer: TokenizerLike) -> bool:
    return not tokenizer.decode([token], skip_special_tokens=True)
