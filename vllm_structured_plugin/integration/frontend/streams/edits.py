"""Tells those who read an output's tokens, and not its text, which of them are repeats."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.integration.shared.messages import DroppedToken

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput


class Edits:
    """This maps the index of each token that a repeat touches to the tokens that are left."""

    def __init__(self, *, is_for_derender: bool) -> None:
        self._is_for_derender = is_for_derender
        self._by_index: dict[int, list[int]] = {}

    def add(self, edits: Iterable[tuple[int, list[int]]]) -> None:
        self._by_index.update(edits)

    def add_to_whole(self, output: CompletionOutput) -> None:
        if self._is_for_derender:
            self._tell_derender(output, end=len(output.token_ids))

    def add_to_chunk(self, output: CompletionOutput, first: int, *, will_merge: bool) -> None:
        """Flag a chunk's repeats.

        vLLM merges the chunks that a client has not yet read, and keeps the last stop reason. So
        with `will_merge`, the edits of earlier chunks are sent again.
        """
        if not self._by_index:
            return
        if not will_merge:
            self._by_index = {
                index: kept for index, kept in self._by_index.items() if index >= first
            }
        if self._is_for_derender:
            self._tell_derender(output, end=first + len(output.token_ids))
            return
        output.token_ids = [
            DroppedToken(token) if self._by_index.get(index) == [] else token
            for index, token in enumerate(output.token_ids, first)
        ]

    def _tell_derender(self, output: CompletionOutput, end: int) -> None:
        from_end = {index - end: kept for index, kept in self._by_index.items() if index < end}
        output.stop_reason = messages.pack_for_derender(output.stop_reason, from_end)
