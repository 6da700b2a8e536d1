"""The vocabulary as a trie that Python can walk. A node is made when it is first visited."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES

_PUNCTUATION = re.compile(rb'[][{}<>,:="]')  # in every notation, one of these parts two entries


class TokenSet(NamedTuple):
    """Some tokens, as the words of a bitmask that hold them."""

    words: NDArray[np.intp]
    bits: NDArray[np.int32]

    @staticmethod
    def of(tokens: Sequence[int]) -> TokenSet:
        ids = np.array(tokens, np.intp)
        words, indices = np.unique(ids >> 5, return_inverse=True)
        bits = np.zeros(len(words), np.uint32)
        np.bitwise_or.at(bits, indices, (1 << (ids & 31)).astype(np.uint32))
        return TokenSet(words, bits.view(np.int32))

    def forbid(self, bitmask: Bitmask) -> None:
        bitmask[self.words] &= ~self.bits

    def allow(self, bitmask: Bitmask) -> None:
        bitmask[self.words] |= self.bits


class TrieNode:
    """A node has the tokens that begin with the same `depth` bytes: a span of a sorted list."""

    def __init__(self, spelled: list[tuple[bytes, int]], span: range, depth: int) -> None:
        self._spelled = spelled
        self._span = span
        self._depth = depth

    @staticmethod
    def of(spelled: Iterable[tuple[bytes, int]]) -> TrieNode:
        in_order = sorted(spelled)
        return TrieNode(in_order, range(len(in_order)), depth=0)

    @cached_property
    def own_tokens(self) -> list[int]:
        """The tokens that end at this node."""
        tokens = []
        for index in self._span:
            text, token = self._spelled[index]
            if len(text) > self._depth:
                break
            tokens.append(token)
        return tokens

    @cached_property
    def children(self) -> dict[int, TrieNode]:
        spelled = self._spelled
        depth = self._depth
        children = {}
        first = self._span.start + len(self.own_tokens)
        while first < self._span.stop:
            byte = spelled[first][0][depth]
            end = bisect_right(spelled, byte, first, self._span.stop, key=lambda at: at[0][depth])
            children[byte] = TrieNode(spelled, range(first, end), depth + 1)
            first = end
        return children

    @cached_property
    def after_whitespace(self) -> TrieNode:
        """The same tokens, from their next byte that is no white space."""
        spelled = self._spelled[self._span.start : self._span.stop]
        return TrieNode.of(
            (text[self._depth :].lstrip(WHITESPACE_BYTES), token) for text, token in spelled
        )

    @cached_property
    def all_tokens(self) -> TokenSet:
        return TokenSet.of(
            [token for _, token in self._spelled[self._span.start : self._span.stop]]
        )

    @cached_property
    def own_token_set(self) -> TokenSet:
        return TokenSet.of(self.own_tokens)


class TokenTrie:
    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.pieces
        self._special = vocabulary.special
        self.has_punctuation = bytes(_PUNCTUATION.search(piece) is not None for piece in pieces)
        self.root = TrieNode.of((piece, token) for token, piece in enumerate(pieces) if piece)
        if space := self.root.children.get(ord(" ")):
            _ = space.after_whitespace  # half of the vocabulary, which no step should wait for

    def spell(self, text: bytes) -> list[int]:
        """Split the text greedily into ordinary tokens, as far as there are any."""
        tokens = []
        while longest := self.longest_token(text):
            token, length = longest
            tokens.append(token)
            text = text[length:]
        return tokens

    def longest_token(self, text: bytes) -> tuple[int, int] | None:
        """Return the longest ordinary token that the text begins with, and its length."""
        longest = None
        node = self.root
        for length, byte in enumerate(text, 1):
            if byte not in node.children:
                break
            node = node.children[byte]
            if node.own_tokens and node.own_tokens[0] not in self._special:
                longest = node.own_tokens[0], length
        return longest
