"""Builds what kernels read of a vocabulary. `kernels/data/tokens.py` describes the result."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table import bits, slice_automata
from vllm_structured_plugin.runtime.table.bits import Bitmasks
from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP
from vllm_structured_plugin.runtime.table.kernels.data.scratch import MAX_TRIE_NODES, MAX_WORDS
from vllm_structured_plugin.runtime.table.kernels.data.tokens import (
    BESIDE_STRING,
    FIRST_CHILD,
    FIRST_ROW,
    FIRST_SLICE,
    LONGEST,
    NO_PROMISE,
    NO_TOKEN,
    ROOT,
    START,
    SYMBOL,
    TOKEN,
    TWIN,
    Tokens,
)

# What a promise says of a token: that it is allowed, by its number of characters, or one of these.
_OPEN = 0  # it has to be tried
_RULED_OUT = -1

_STARTS_OF_NOT_PLAIN = {
    char.encode()[:end] for char in op.NOT_PLAIN for end in range(1, len(char.encode()))
}
_NOT_PLAIN = re.compile(f"[{re.escape(op.NOT_PLAIN)}]")
_CONTROL_IN_STRING = re.compile(rb'[^"]*[\x00-\x1f]')
_BLANKS = op.WHITESPACE.encode()


class VocabularyTooLargeError(ValueError):
    """The model's vocabulary does not fit the kernels' working memory."""


class Index(NamedTuple):
    tokens: Tokens
    rows: Bitmasks  # EMPTY_ROW, FULL_ROW, TWINS_ROW, SPELLED_ROW, and then those of each promise


class _Spellings(NamedTuple):
    symbols: NDArray[np.int16]
    spans: NDArray[np.int32]
    sorted_tokens: NDArray[np.int64]  # by spelling; only the first of twins, and none that is empty


def build(vocabulary: Vocabulary) -> Index:
    words = vocabulary.words
    _check_size("tokens", len(vocabulary.pieces), 32 * MAX_WORDS)
    spellings = _spell(vocabulary)
    starts = spellings.spans[:, START]
    # No shortcut promises a special token.
    plain = [
        b"" if token in vocabulary.special else piece
        for token, piece in enumerate(vocabulary.pieces)
    ]
    in_string = np.array([_characters_in_string(piece) for piece in plain])
    # The tries lie in this order. The nodes of a mask's two walks must ascend.
    characters_by_promise = {
        NO_PROMISE: np.full(len(plain), _OPEN),
        BESIDE_STRING: np.where(in_string > 0, _RULED_OUT, _OPEN),
        op.IN_STRING: in_string,
        op.IN_GAP: np.array([_characters_in_gap(piece) for piece in plain]),
        op.IN_TEXT: np.array([_characters_in_text(piece) for piece in plain]),
    }
    automata = slice_automata.build()
    for promise, automaton in enumerate(automata, FIRST_SLICE):
        is_member = slice_automata.members(automaton, spellings.symbols, starts)
        characters_by_promise[promise] = np.where(is_member, np.diff(starts), _OPEN)

    has_twin = spellings.spans[:-1, TWIN] != NO_TOKEN
    rows = [np.zeros(words, np.int32), np.full(words, -1, np.int32), bits.pack(has_twin, words)]
    rows.append(bits.pack(np.diff(starts) > 0, words))
    tries: dict[int, NDArray[np.int32]] = {}
    promises = np.zeros((len(characters_by_promise), 3), np.int32)
    for promise, characters in characters_by_promise.items():
        root = sum(map(len, tries.values()))
        longest = max(0, characters.max())
        promises[promise, ROOT] = root
        promises[promise, FIRST_ROW] = len(rows)
        promises[promise, LONGEST] = longest
        is_open = characters[spellings.sorted_tokens] == _OPEN
        tries[promise] = _trie(spellings.sorted_tokens[is_open], spellings.symbols, starts, root)
        for most in range(longest + 1):
            rows.append(bits.pack((characters > 0) & (characters <= most), words))
    promises[NO_PROMISE, LONGEST] = max(map(len, plain))

    # One mask may walk the whole vocabulary's trie, and then a shortcut's.
    largest_of_a_shortcut = max(len(tries[kind]) for kind in (op.IN_STRING, op.IN_GAP, op.IN_TEXT))
    _check_size("trie nodes", largest_of_a_shortcut + len(tries[NO_PROMISE]), MAX_TRIE_NODES)
    trie = np.concatenate(list(tries.values()))
    tokens = Tokens(spellings.symbols, spellings.spans, trie, promises, automata)
    return Index(tokens, np.stack(rows))


def _check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise VocabularyTooLargeError(
            f"The model's vocabulary is too large for the mask table: it has {count:,} {what}, "
            f"and the limit is {limit:,}. Use another structured-output backend for this model."
        )


def _spell(vocabulary: Vocabulary) -> _Spellings:
    # One character a symbol, so that Python's string sorting orders the trie.
    texts = [piece.decode("latin-1") for piece in vocabulary.pieces]
    for token in vocabulary.special:
        texts[token] = "".join(chr(AS_MARKUP) + byte for byte in texts[token])
    symbols = np.frombuffer("".join(texts).encode("utf-16-le"), np.int16).copy()
    spans = np.full((len(texts) + 1, 2), NO_TOKEN, np.int32)
    spans[:, START] = np.cumsum([0, *map(len, texts)])
    first_token: dict[str, int] = {}
    for token in reversed(range(len(texts))):
        spans[token, TWIN] = first_token.get(texts[token], NO_TOKEN)
        first_token[texts[token]] = token
    sorted_tokens = [first_token[text] for text in sorted(first_token) if text]
    return _Spellings(symbols, spans, np.array(sorted_tokens, np.int64))


def _characters_in_string(piece: bytes) -> int:
    if not piece or _CONTROL_IN_STRING.match(piece):
        return _RULED_OUT
    try:
        text, used = codecs.utf_8_decode(piece, "strict", False)
    except UnicodeDecodeError:
        return _OPEN if b'"' in piece else _RULED_OUT  # the bad bytes may come after the string
    unfinished = piece[used:]
    may_not_be_plain = unfinished in _STARTS_OF_NOT_PLAIN
    may_be_surrogate = unfinished.startswith(b"\xed")
    if _NOT_PLAIN.search(text) or may_not_be_plain or may_be_surrogate:
        return _OPEN
    return len(text) + 1 if unfinished else len(text)


def _characters_in_gap(piece: bytes) -> int:
    is_blank = piece and not piece.strip(_BLANKS)
    return len(piece) if is_blank else _OPEN


def _characters_in_text(piece: bytes) -> int:
    """Free text has no limit, so every token counts as one character."""
    has_opener = piece.translate(None, op.OPENERS) != piece
    return 1 if piece and not has_opener else _OPEN


def _trie(
    tokens: NDArray[np.int64], symbols: NDArray[np.int16], starts: NDArray[np.int32], root: int
) -> NDArray[np.int32]:
    """Build level by level from tokens in sorted order. `root` is where the trie will lie."""
    # For each level below the root: the parent, the symbol and the token of each of its nodes.
    level_parents = []
    level_symbols = []
    level_tokens = []
    parents = np.zeros(len(tokens), np.int64)  # the node that each unfinished token has reached
    node_count = 1
    depth = 0
    while len(tokens) > 0:
        next_symbols = symbols[starts[tokens] + depth]
        is_new = np.ones(len(tokens), np.bool_)
        is_new[1:] = (parents[1:] != parents[:-1]) | (next_symbols[1:] != next_symbols[:-1])
        depth += 1
        ends_here = starts[tokens + 1] - starts[tokens] == depth
        level_parents.append(parents[is_new])
        level_symbols.append(next_symbols[is_new])
        level_tokens.append(np.where(ends_here, tokens, NO_TOKEN)[is_new])
        nodes = node_count + np.cumsum(is_new) - 1
        node_count += int(is_new.sum())
        tokens = tokens[~ends_here]
        parents = nodes[~ends_here]

    # The last line is no node: it only ends the children of the one before.
    trie = np.full((node_count + 1, 3), NO_TOKEN, np.int32)
    all_parents = np.zeros(0, np.int64)
    if level_parents:
        all_parents = np.concatenate(level_parents)
        trie[1:-1, SYMBOL] = np.concatenate(level_symbols)
        trie[1:-1, TOKEN] = np.concatenate(level_tokens)
    trie[:, FIRST_CHILD] = root + 1 + np.searchsorted(all_parents, np.arange(node_count + 1))
    return trie
