"""Follows a request's reasoning in the worker, to learn where its constraint begins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.shared.markers import EndsByText, markers_of
from vllm_structured_plugin.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.reasoning import ReasoningParser


class ReasoningFollower:
    """It calls the parser, so its callers use `parser_guard`."""

    def __init__(
        self, parser: ReasoningParser, prompt: Sequence[int], vocabulary: Vocabulary
    ) -> None:
        ends = markers_of(parser).ends
        self._parser = EndsByText(parser, ends, vocabulary) if ends else parser
        self._history = list(prompt)

    def answer_in(self, tokens: list[int]) -> list[int] | None:
        """Of the next tokens, those that the constraint sees. None while reasoning goes on."""
        for index, token in enumerate(tokens):
            self._history.append(token)
            end = self._parser.find_reasoning_end([token])
            if end is None:  # the parser cannot tell from one token
                if self._parser.is_reasoning_end_streaming(self._history, [token]):
                    return tokens[index + 1 :]
            elif end.offset == 0:
                # An implicit end, such as the start of a tool call, is a part of the answer.
                return tokens[index:] if end.implicit else tokens[index + 1 :]
        return None
