"""Builds the tries that kernels walk, and the rows of tokens that each shortcut promises."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import slices
from vllm_structured_plugin.table.kernels.arena import AS_MARKUP
from vllm_structured_plugin.table.kernels.tokens import (
    CHILDREN,
    LONGEST,
    START,
    SYMBOL,
    TOKEN,
    TWIN,
    Tokens,
)
from vllm_structured_plugin.vocabulary import Vocabulary

_NOT_PLAIN = re.compile(f"[{re.escape(op.NOT_PLAIN)}]")
_CONTROL_IN_STRING = re.compile(rb'[^"]*[\x00-\x1f]')


class Index(NamedTuple):
    tokens: Tokens
    rows: Any  # int32 [row, words]


_indexes: WeakKeyDictionary[Vocabulary, Index] = WeakKeyDictionary()


def index(vocabulary: Vocabulary) -> Index:
    if vocabulary not in _indexes:
        _indexes[vocabulary] = _build(vocabulary)
    return _indexes[vocabulary]


def _build(vocabulary: Vocabulary) -> Index:
    # One character a symbol, so that Python's string sorting orders the trie.
    spellings = [piece.decode("latin-1") for piece in vocabulary.pieces]
    plain = list(vocabulary.pieces)
    for token in vocabulary.special:
        spellings[token] = "".join(chr(AS_MARKUP) + byte for byte in spellings[token])
        plain[token] = b""
    symbols = np.frombuffer("".join(spellings).encode("utf-16-le"), np.int16).copy()
    spans = np.full((len(spellings) + 1, 2), -1, np.int32)
    spans[:, START] = np.cumsum([0, *map(len, spellings)])
    first_spelled: dict[str, int] = {}
    for token in reversed(range(len(spellings))):
        spans[token, TWIN] = first_spelled.get(spellings[token], -1)
        first_spelled[spellings[token]] = token
    ordered = np.array([first_spelled[text] for text in sorted(first_spelled) if text], np.int64)

    # The characters in each token that a shortcut promises; 0 if it is open, -1 if it cannot be.
    blanks = op.WHITESPACE.encode()
    lengths = {
        op.COUNTED: [0] * len(plain),
        op.IN_STRING: [_string_length(piece) for piece in plain],
        op.IN_GAP: [0 if piece.strip(blanks) else len(piece) for piece in plain],
        op.IN_TEXT: [int(0 < len(p) == len(p.translate(None, op.OPENERS))) for p in plain],
    }
    automata = slices.automata()
    for kind, table in enumerate(automata, op.KINDS):
        lengths[kind] = slices.members(table, symbols, spans[:, START]).astype(int)
    rows = [_pack(np.zeros(0, bool), vocabulary.words), np.full(vocabulary.words, -1, np.int32)]
    tries: list[Any] = []
    shortcuts = np.zeros((len(lengths), 3), np.int32)
    for kind, listed in lengths.items():
        length, root = np.array(listed), sum(map(len, tries))
        longest = max(0, length.max())
        shortcuts[kind] = root, len(rows), longest
        tries.append(_trie(ordered[length[ordered] == 0], symbols, spans[:, START], root))
        rows += [_pack((length > 0) & (length <= n), vocabulary.words) for n in range(longest + 1)]
    shortcuts[op.COUNTED, LONGEST] = max(map(len, plain))
    return Index(Tokens(symbols, spans, np.concatenate(tries), shortcuts, automata), np.stack(rows))


def _string_length(piece: bytes) -> int:
    if not piece or _CONTROL_IN_STRING.match(piece):
        return -1
    try:
        text, used = codecs.utf_8_decode(piece, "strict", False)
    except UnicodeDecodeError:
        return 0 if b'"' in piece else -1
    unfinished = piece[used:]
    # These could become a line separator or a surrogate.
    if _NOT_PLAIN.search(text) or unfinished in (b"\xe2", b"\xe2\x80") or unfinished[:1] == b"\xed":
        return 0
    return len(text) + bool(unfinished)


def _pack(allowed: Any, words: int) -> Any:
    bits = np.zeros(words * 32, bool)
    bits[: len(allowed)] = allowed
    return np.packbits(bits, bitorder="little").view(np.int32)


def _trie(tokens: Any, symbols: Any, starts: Any, root: int) -> Any:
    """Build level by level from tokens in sorted order. The last row only ends the children."""
    levels: list[Sequence[Any]] = []
    parents, count, depth = np.zeros(len(tokens), np.int64), 1, 0
    while len(tokens):
        symbol = symbols[starts[tokens] + depth]
        is_new = np.ones(len(tokens), bool)
        is_new[1:] = (parents[1:] != parents[:-1]) | (symbol[1:] != symbol[:-1])
        depth += 1
        ends_here = starts[tokens + 1] - starts[tokens] == depth
        levels.append((parents[is_new], symbol[is_new], np.where(ends_here, tokens, -1)[is_new]))
        nodes = count + np.cumsum(is_new) - 1
        count += int(is_new.sum())
        tokens, parents = tokens[~ends_here], nodes[~ends_here]
    trie = np.full((count + 1, 3), -1, np.int32)
    parent = np.zeros(0, np.int64)
    if levels:
        parent, trie[1:-1, SYMBOL], trie[1:-1, TOKEN] = map(
            np.concatenate, zip(*levels, strict=True)
        )
    trie[:, CHILDREN] = root + 1 + np.searchsorted(parent, np.arange(count + 1))
    return trie
