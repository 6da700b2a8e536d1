"""The vocabulary as tries that Python can walk. A node is made when it is first visited."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program.instructions import WHITESPACE
from vllm_structured_plugin.runtime.table.bits import Bitmask

BLANKS = WHITESPACE.encode()

_PUNCTUATION = re.compile(rb'[][{}<>,:="]')  # in every notation, one of these parts two entries


class Ban(NamedTuple):
    """Some tokens, as the words of a row that hold them."""

    words: NDArray[np.intp]
    kept_bits: NDArray[np.int32]

    @staticmethod
    def of(tokens: Sequence[int]) -> Ban:
        ids = np.array(tokens, np.intp)
        words, places = np.unique(ids >> 5, return_inverse=True)
        banned_bits = np.zeros(len(words), np.uint32)
        np.bitwise_or.at(banned_bits, places, (1 << (ids & 31)).astype(np.uint32))
        return Ban(words, (~banned_bits).view(np.int32))

    def apply(self, bitmask: Bitmask) -> None:
        bitmask[self.words] &= self.kept_bits

    def lift(self, bitmask: Bitmask) -> None:
        bitmask[self.words] |= ~self.kept_bits


class Branch:
    """The tokens that begin with the same `depth` bytes: a span of a sorted list."""

    def __init__(self, spelled: list[tuple[bytes, int]], span: range, depth: int) -> None:
        self._spelled = spelled
        self._span = span
        self._depth = depth

    @staticmethod
    def of(spelled: Iterable[tuple[bytes, int]]) -> Branch:
        in_order = sorted(spelled)
        return Branch(in_order, range(len(in_order)), depth=0)

    @cached_property
    def own_tokens(self) -> list[int]:
        """Those that end here."""
        tokens = []
        for index in self._span:
            text, token = self._spelled[index]
            if len(text) > self._depth:
                break
            tokens.append(token)
        return tokens

    @cached_property
    def children(self) -> dict[int, Branch]:
        spelled = self._spelled
        depth = self._depth
        children = {}
        first = self._span.start + len(self.own_tokens)
        while first < self._span.stop:
            byte = spelled[first][0][depth]
            end = bisect_right(spelled, byte, first, self._span.stop, key=lambda at: at[0][depth])
            children[byte] = Branch(spelled, range(first, end), depth + 1)
            first = end
        return children

    @cached_property
    def past_blanks(self) -> Branch:
        """The same tokens, from their next byte that is no white space."""
        spelled = self._spelled[self._span.start : self._span.stop]
        return Branch.of((text[self._depth :].lstrip(BLANKS), token) for text, token in spelled)

    @cached_property
    def ban_of_all(self) -> Ban:
        return Ban.of([token for _, token in self._spelled[self._span.start : self._span.stop]])

    @cached_property
    def ban_of_own(self) -> Ban:
        return Ban.of(self.own_tokens)


class Branches:
    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.pieces
        self._special = vocabulary.special
        self.has_punctuation = bytes(_PUNCTUATION.search(piece) is not None for piece in pieces)
        self.root = Branch.of((piece, token) for token, piece in enumerate(pieces) if piece)
        if space := self.root.children.get(ord(" ")):
            _ = space.past_blanks  # half of the vocabulary, which no step should wait for

        by_tail: dict[bytes, list[tuple[bytes, int]]] = {}
        by_string: dict[bytes, list[tuple[bytes, int]]] = {}
        for token, piece in enumerate(pieces):
            if b'"' in piece:
                spelling, known = next(entries.lexemes(entries.JSON, b'"' + piece))
                if known == entries.WHOLE:
                    tail = spelling.removeprefix(entries.STRING)
                    by_tail.setdefault(tail, []).append((piece, token))
            if piece.lstrip(BLANKS).startswith(b'"'):
                spelling, known = next(entries.lexemes(entries.JSON, piece))
                if known == entries.WHOLE:
                    by_string.setdefault(spelling, []).append((piece, token))
        # The tokens that close a JSON string, by the *tail* that they first add to it.
        self.tails = sorted(by_tail)
        self.closers = [Branch.of(by_tail[tail]) for tail in self.tails]
        # The tokens that both open and close one, by its value.
        self.strings = {value: Branch.of(spelled) for value, spelled in by_string.items()}

        is_in_tail = np.zeros(256, bool)
        is_in_tail[list(b"".join([*by_tail, *by_string]))] = True
        self.tail_bytes = np.packbits(is_in_tail, bitorder="little").view("<u4")  # as in a tally

    def first_tail_from(self, lowest: bytes, first: int) -> int:
        return bisect_left(self.tails, lowest, first)

    def spell(self, text: bytes) -> list[int]:
        """In ordinary tokens, each as long as it can be, and as far as there are any."""
        tokens = []
        while longest := self.longest_token(text):
            token, length = longest
            tokens.append(token)
            text = text[length:]
        return tokens

    def longest_token(self, text: bytes) -> tuple[int, int] | None:
        """The longest ordinary token that the text begins with, and its length."""
        longest = None
        branch = self.root
        for length, byte in enumerate(text, 1):
            if byte not in branch.children:
                break
            branch = branch.children[byte]
            if branch.own_tokens and branch.own_tokens[0] not in self._special:
                longest = branch.own_tokens[0], length
        return longest


_known: WeakKeyDictionary[Vocabulary, Branches] = WeakKeyDictionary()


def of(vocabulary: Vocabulary) -> Branches:
    """The first call sorts the vocabulary, so make it at start-up."""
    if vocabulary not in _known:
        _known[vocabulary] = Branches(vocabulary)
    return _known[vocabulary]
