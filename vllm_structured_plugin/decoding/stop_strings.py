"""Finds the stop strings that may end a constrained output."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_structured_plugin.decoding.cursor import Cursor


class Hit(NamedTuple):
    stop: str
    later: int  # how many occurrences of it follow this one in the text
    # A detokenizer holds back a token that ends within a character. If the last one may, this
    # token of one letter brings its text out.
    filler: int | None


class StopStrings:
    """They match on bytes, so it does not matter how the text was split into tokens."""

    def __init__(self, stops: Sequence[str], cursor: Cursor) -> None:
        self._stops = {stop: stop.encode(errors="surrogatepass") for stop in stops}
        self._longest = max(map(len, self._stops.values()))
        self._cursor = cursor
        self._text = b""
        # For each token in the text: its length, and its index in the cursor if it went there.
        self._tokens: deque[tuple[int, int | None]] = deque()

    def add(self, piece: bytes, index: int | None) -> None:
        while self._tokens and len(self._text) - self._tokens[0][0] >= self._longest:
            self._text = self._text[self._tokens.popleft()[0] :]
        if piece:
            self._text += piece
            self._tokens.append((len(piece), index))

    def hit(self) -> Hit | None:
        """The first stop string to end in the latest token at a place where the output may."""
        seen = len(self._text) - self._tokens[-1][0]
        found = [
            (start + len(spelled), order, start, stop)
            for order, (stop, spelled) in enumerate(self._stops.items())
            for start in _occurrences(self._text, spelled, seen - len(spelled) + 1)
        ]
        for _, _, start, stop in sorted(found):
            if self._may_cut(start):
                later = len([*_occurrences(self._text, self._stops[stop], start + 1)])
                letter = self._cursor.vocabulary.byte_tokens.get(ord("a"))
                return Hit(stop, later, None if self._text[-1:].isascii() else letter)
        return None

    def _may_cut(self, offset: int) -> bool:
        begin, cursor = len(self._text), self._cursor
        for length, index in reversed(self._tokens):
            begin -= length
            if begin <= offset and index is not None:
                return cursor.may_stop_at(len(cursor.tokens) - index, self._text[begin:offset])
            if begin <= offset:
                break
        return True  # it begins in reasoning


def _occurrences(text: bytes, part: bytes, start: int) -> Iterator[int]:
    start = text.find(part, max(start, 0))
    while start >= 0:
        yield start
        start = text.find(part, start + 1)
