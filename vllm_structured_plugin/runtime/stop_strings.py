"""Finds the stop strings that may end a constrained output."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_structured_plugin.runtime.matcher import PADDING, Matcher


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
    """Matches sort by where they end, and then as the client listed the stop strings."""

    end: int
    order: int
    start: int
    stop: str


class StopStrings:
    """Stop strings match on bytes, so it does not matter how the text was split into tokens."""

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
        """Return the first stop string that ends in the latest token, and may cut the output."""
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

        # Go back to where the stop string begins, and ask the constraint there.
        matcher = self._matcher
        undone = matcher.tokens[token.matcher_index :]
        matcher.rollback_to(token.matcher_index)
        byte_tokens = matcher.vocabulary.byte_tokens
        spelled = [byte_tokens.get(byte, PADDING) for byte in self._text[token_start:offset]]
        may_cut = matcher.accept(spelled) and (matcher.is_complete or matcher.in_free_text)
        matcher.rollback_to(token.matcher_index)
        matcher.accept(undone)
        return may_cut

    def _filler(self) -> int | None:
        if self._text[-1:].isascii():
            return None
        return self._matcher.vocabulary.byte_tokens.get(ord("a"))


def _occurrences(text: bytes, part: bytes, start: int) -> Iterator[int]:
    start = text.find(part, max(start, 0))
    while start >= 0:
        yield start
        start = text.find(part, start + 1)
