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


class EarlyStops(NamedTuple):
    """This finds and removes such tokens, for an output whose text shows special tokens."""

    tokenizer: TokenizerLike
    detokenizer: BaseIncrementalDetokenizer

    def find(
        self, new_tokens: list[int], finish_reason: FinishReason | None, stops: Collection[int]
    ) -> int | None:
        """Return the negative index of a special stop token that did not end the output."""
        passed = new_tokens[:-1] if finish_reason == FinishReason.STOP else new_tokens
        for index, token in enumerate(passed, -len(new_tokens)):
            if token in stops and not self.tokenizer.decode([token], skip_special_tokens=True):
                return index
        return None

    def remove(self, token: int, from_end: int) -> int:
        """Remove a token's id and text, and return how many characters that took away."""
        del self.detokenizer.token_ids[from_end]
        spelling = self.tokenizer.decode([token], skip_special_tokens=False)
        text = self.detokenizer.output_text
        # With `include_stop_str_in_output`, the same token may also end the text, and stays there.
        searched = text if from_end == -1 else text.removesuffix(spelling)
        start = searched.rfind(spelling)
        if start < 0:
            return 0
        self.detokenizer.output_text = text[:start] + text[start + len(spelling) :]
        return len(spelling)


def remove_logprobs(processor: LogprobsProcessor, index: int) -> None:
    logprobs = processor.logprobs
    if not logprobs:
        return
    kept = logprobs[:index]
    for entry in logprobs[index + 1 :]:  # flat logprobs can only be appended to
        kept.append(entry)
    processor.logprobs = kept
