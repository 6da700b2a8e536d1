"""Tracks where the text of each token ends.

vLLM holds back as many characters as a stop string could need, but sends every token at once, so
a chunk's text is not that of its tokens. With these offsets, whole tokens are held back instead.
They also locate the cuts by which the engine core drops a repeat.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable
from operator import itemgetter

from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, IncrementalDetokenizer

from vllm_structured_plugin.runtime.dropping.dropper import Position
from vllm_structured_plugin.runtime.stop_strings import Hit


class AlignedDetokenizer(IncrementalDetokenizer):
    """This feeds vLLM's detokenizer, which keeps the tokens and the text, a token at a time."""

    def __init__(
        self, inner: BaseIncrementalDetokenizer, hidden: Collection[int], *, is_constrained: bool
    ) -> None:
        self.token_ids = inner.token_ids  # all of the base's state; vLLM changes it only in place
        self._inner = inner
        self._hidden = hidden  # tokens that add nothing to the text
        self._offsets = [0]  # `_offsets[n]` is the length of the text of the first n tokens
        # The stop strings that a client must not see, even in part.
        self._unseen_stops: list[str] = [] if inner.include_stop_str_in_output else inner.stop
        self._cuts: list[tuple[int, int]] = []  # spans of the inner text, in order
        self._certain_tokens: int | None = None  # None if all are
        if is_constrained:
            inner.stop = []  # only the engine core knows whether a stop string counts

    @property
    def output_token_ids(self) -> list[int]:
        return self._inner.output_token_ids

    def num_output_tokens(self) -> int:
        return self._inner.num_output_tokens()

    def get_next_output_text(self, finished: bool, delta: bool) -> str:
        text = self._inner.get_next_output_text(finished, delta)
        if delta:  # a chunk takes its text from `text_of`
            return text
        if finished or self._certain_tokens is None:
            return self._shown(0, len(text))
        return self._shown(0, min(len(text), self._offsets[self._certain_tokens]))

    def drop(self, cuts: Iterable[tuple[Position, Position]], certain_tokens: int | None) -> None:
        """Leave these spans out of the text, and hold back what follows `certain_tokens` tokens."""
        self._cuts += ((self._offset_of(start), self._offset_of(end)) for start, end in cuts)
        self._certain_tokens = certain_tokens

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        inner = self._inner
        for count, token in enumerate(new_token_ids, 1):
            stop = None
            if token in self._hidden:
                inner.token_ids.append(token)
            else:
                is_last = count == len(new_token_ids)
                stop = inner.update([token], stop_terminated and is_last)
            # A stop string may have shortened the text, and the offsets must stay in order.
            self._offsets.append(max(len(inner.output_text), self._offsets[-1]))
            if stop:
                return stop
        return None

    def text_of(self, first: int, end: int | None) -> str:
        """Return the text of the tokens `[first:end]`."""
        end_offset = len(self._inner.output_text) if end is None else self._offsets[end]
        return self._shown(self._offsets[first], end_offset)

    def tokens_safe_to_send(self) -> int:
        """Count the tokens before any tail that could yet become a stop string or be cut."""
        text = self._inner.output_text
        safe_length = len(text)
        for stop in self._unseen_stops:
            safe_length = min(safe_length, _start_of_partial_stop(text, stop))
        safe_tokens = bisect_right(self._offsets, safe_length) - 1
        if self._certain_tokens is None:
            return safe_tokens
        return min(safe_tokens, self._certain_tokens)

    def tokens_up_to_cut(self) -> int:
        """Count the tokens up to and including the one in which the text was cut."""
        begun = bisect_right(self._offsets, len(self._inner.output_text))
        return min(begun, self.num_output_tokens())

    def cut_at(self, hit: Hit) -> None:
        """End the text at the stop string that the engine core has found."""
        self._decode_last_token(hit.filler)
        inner = self._inner
        start = _find_from_end(inner.output_text, hit.stop, skipped=hit.later)
        if start >= 0:
            kept = len(hit.stop) if inner.include_stop_str_in_output else 0
            inner.output_text = inner.output_text[: start + kept]

    def forget_token(self, index: int, characters: int) -> None:
        """Update the offsets after a token and its text were removed from the inner detokenizer."""
        self._offsets[index + 1 :] = [offset - characters for offset in self._offsets[index + 2 :]]

    def _offset_of(self, position: Position) -> int:
        return self._offsets[position.tokens] + position.characters

    def _shown(self, start: int, end: int) -> str:
        """Return a span of the inner text, without the cuts."""
        text = self._inner.output_text
        parts = []
        for cut_start, cut_end in self._cuts[bisect_right(self._cuts, start, key=itemgetter(1)) :]:
            parts.append(text[start : min(cut_start, end)])
            start = cut_end
        return "".join([*parts, text[start:end]])

    def _decode_last_token(self, filler: int | None) -> None:
        inner = self._inner
        if not inner.include_stop_str_in_output:
            # vLLM took it for a stop token, and left its text out.
            inner.update([inner.token_ids.pop()], stop_terminated=False)
        if filler is not None:
            # It may end within a character, and be held back. One more letter brings it out.
            inner.update([filler], stop_terminated=False)
            inner.token_ids.pop()
            inner.output_text = inner.output_text[:-1]


def _start_of_partial_stop(text: str, stop: str) -> int:
    """Return where the longest tail that could grow into `stop` begins, or the text's length."""
    earliest = max(len(text) - len(stop) + 1, 0)
    start = text.find(stop[0], earliest)
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)


def _find_from_end(text: str, part: str, *, skipped: int) -> int:
    """Search like `rfind`, but pass over `skipped` occurrences, which may overlap."""
    start = text.rfind(part)
    for _ in range(skipped):
        start = text.rfind(part, 0, start + len(part) - 1)
    return start
