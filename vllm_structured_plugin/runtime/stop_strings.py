"""Finds the stop strings that may end a constrained output."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_structured_plugin.runtime.matcher import Matcher


class Hit(NamedTuple):
    stop: str
    later: int  # how many occurrences of it follow this one in the text
    # A detokenizer holds back a token that ends within a character. If the last one may, this
    # token of one letter brings its text out.
    filler: int | None


class _Token(NamedTuple):
    length: int  # in bytes
    matcher_index: int | None  # None for reasoning, which the matcher does not see


class _Match(NamedTuple):
    """Sorts by where it ends, and then as the client listed the stops."""

    end: int
    order: int
    start: int
    stop: str


class StopStrings:
    """They match on bytes, so it does not matter how the text was split into tokens."""

    def __init__(self, stops: Sequence[str], matcher: Matcher) -> None:
        self._stops = {stop: stop.encode(errors="surrogatepass") for stop in stops}
        self._longest = max(map(len, self._stops.values()))
        self._matcher = matcher
        # The output's tail: the latest token, and enough whole tokens for any stop to begin in.
        self._text = b""
        self._tokens: deque[_Token] = deque()

    def add(self, piece: bytes, matcher_index: int | None) -> None:
        while self._tokens and len(self._text) - self._tokens[0].length >= self._longest:
            oldest = self._tokens.popleft()
            self._text = self._text[oldest.length :]
        self._text += piece
        self._tokens.append(_Token(len(piece), matcher_index))

    def hit(self) -> Hit | None:
        """The first stop string to end in the latest token at a place where the output may."""
        for match in sorted(self._matches()):
            if self._may_cut(match.start):
                later = list(_occurrences(self._text, self._stops[match.stop], match.start + 1))
                return Hit(match.stop, len(later), self._filler())
        return None

    def _matches(self) -> Iterator[_Match]:
        latest_token_start = len(self._text) - self._tokens[-1].length
        for order, (stop, spelled) in enumerate(self._stops.items()):
            earliest = latest_token_start - len(spelled) + 1
            for start in _occurrences(self._text, spelled, earliest):
                yield _Match(start + len(spelled), order, start, stop)

    def _may_cut(self, offset: int) -> bool:
        token_start = len(self._text)
        for token in reversed(self._tokens):
            token_start -= token.length
            if token_start <= offset:
                break
        if token.matcher_index is None:
            return True
        return self._matcher.may_stop_at(token.matcher_index, self._text[token_start:offset])

    def _filler(self) -> int | None:
        if self._text[-1:].isascii():
            return None
        return self._matcher.vocabulary.byte_tokens.get(ord("a"))


def _occurrences(text: bytes, part: bytes, start: int) -> Iterator[int]:
    start = text.find(part, max(start, 0))
    while start >= 0:
        yield start
        start = text.find(part, start + 1)
