"""Counts the tokens that `finish_within_budget` must reserve to end a model's reasoning.

The engine works this out too, but a stream has had its status by the time that it refuses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.shared.markers import at_start

if TYPE_CHECKING:
    from vllm.v1.engine.input_processor import InputProcessor


class Hints(NamedTuple):
    """The caller of `generate` gives the engine these hints about reasoning."""

    has_ended: bool | None = None
    parser_arguments: Mapping[str, object] | None = None


def tokens_needed(
    processor: InputProcessor, prompt: Sequence[int], hints: Hints, vocabulary: Vocabulary
) -> int:
    """Return how many tokens it takes to end reasoning. Raise RefusalError if none can."""
    config = processor.structured_outputs_config
    if not config.reasoning_parser or config.enable_in_reasoning or hints.has_ended:
        return 0
    from vllm.reasoning import ReasoningParserManager  # no other server needs it

    tokenizer = processor.get_tokenizer()
    try:
        parser_class = ReasoningParserManager.get_reasoning_parser(config.reasoning_parser)
        parser = parser_class(tokenizer=tokenizer, **(hints.parser_arguments or {}))
        is_reasoning = hints.has_ended is False or not parser.is_reasoning_end(prompt)
        markers = at_start(parser, prompt, vocabulary, is_reasoning=is_reasoning)
    except Exception:  # the engine meets the same, and ends the request with the reason
        return 0
    return markers.in_tokens(tokenizer, vocabulary).shortest_reasoning() if markers else 0
