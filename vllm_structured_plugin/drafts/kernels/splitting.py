"""Splits a likely text as the tokenizer would, which is how the model learnt it.

It is byte-pair encoding that ranks a merge by the id of its result, as vocabularies are numbered
in the order of their merges. A call of the real tokenizer would take as long as a hundred nodes.
"""

from __future__ import annotations

from vllm_structured_plugin.drafts.kernels import (
    gaps,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.drafts.kernels.store import Store
from vllm_structured_plugin.runtime.table.kernels.data import arena as at
from vllm_structured_plugin.runtime.table.kernels.data import tokens as vocabulary
from vllm_structured_plugin.runtime.table.kernels.data.tokens import NO_TOKEN, Tokens
from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

_SPACE = ord(" ")
_FIRST_NON_ASCII = 0x80
_MIN_ADDED_LENGTH = 3
_NO_NODE = -1


@kernel
def index_text(tokens: Tokens, store: Store, length: int) -> None:
    """Find every token within `store.text`. `text_tokens` gets each by its start and its length."""
    for start in range(length):
        store.longest[start] = 0
        node = _root(tokens)
        for end in range(start + 1, length + 1):
            node = _child(tokens, node, store.text[end - 1])
            if node == _NO_NODE:
                break
            token = int(tokens.trie[node, vocabulary.TOKEN])
            if end - start == 1:
                token = _last_twin(tokens, token)
            elif _takes_leading_space(store, end, length):
                token = NO_TOKEN
            store.text_tokens[start, end - start] = token
            if token != NO_TOKEN:
                store.longest[start] = end - start
    for start in range(length):
        _note_added_token(tokens, store, start, length)


@kernel
def first_token(store: Store, start: int) -> int:
    """Return the first token of the text from `start` on, or NO_TOKEN."""
    if store.added_tokens[start] != NO_TOKEN:
        return int(store.added_tokens[start])

    # Nothing after the first point that no token crosses can matter.
    end = start + 1
    reach = start + store.longest[start]
    while end < reach and store.added_tokens[end] == NO_TOKEN:
        reach = max(reach, end + store.longest[end])
        end += 1

    starts = store.part_starts
    count = 0
    starts[0] = start
    while starts[count] < end:
        starts[count + 1] = starts[count] + _character_length(store, starts[count], end)
        count += 1
    while True:
        best = NO_TOKEN
        best_index = 0
        for index in range(count - 1):
            merged = _token(store, starts[index], starts[index + 2])
            if merged != NO_TOKEN and (best == NO_TOKEN or merged < best):
                best = merged
                best_index = index
        if best == NO_TOKEN:
            return _token(store, start, starts[1])
        for index in range(best_index + 1, count):
            starts[index] = starts[index + 1]
        count -= 1


@inlined
def _takes_leading_space(store: Store, end: int, length: int) -> bool:
    """Return whether a token that ends here would take the space that begins the next."""
    is_before_word = end < length and not gaps.is_whitespace(store.text[end])
    return store.do_spaces_lead and is_before_word and bool(store.text[end - 1] == _SPACE)


@inlined
def _note_added_token(tokens: Tokens, store: Store, start: int, length: int) -> None:
    """A tokenizer cuts its added tokens out first. They are special, or no merge makes them."""
    store.added_tokens[start] = NO_TOKEN
    end = start + store.longest[start]
    is_added = end - start >= _MIN_ADDED_LENGTH and store.text[start] < _FIRST_NON_ASCII
    for middle in range(start + 1, end):
        if _token(store, start, middle) != NO_TOKEN and _token(store, middle, end) != NO_TOKEN:
            is_added = False
    if is_added:
        store.added_tokens[start] = _token(store, start, end)

    node = _root(tokens)
    for offset in range(start, length):
        if not st.has(store, store.text_nodes[offset], st.HAS_MARKUP):
            return
        node = _child(tokens, _child(tokens, node, at.AS_MARKUP), store.text[offset])
        if node == _NO_NODE:
            return
        if tokens.trie[node, vocabulary.TOKEN] != NO_TOKEN:
            store.added_tokens[start] = tokens.trie[node, vocabulary.TOKEN]


@inlined
def _character_length(store: Store, start: int, end: int) -> int:
    """Merging begins with a whole character where that is a token, as in SentencePiece."""
    byte = store.text[start]
    length = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
    is_token = start + length <= end and _token(store, start, start + length) != NO_TOKEN
    return int(length) if is_token else 1


@inlined
def _token(store: Store, start: int, end: int) -> int:
    if end - start > store.longest[start]:
        return NO_TOKEN
    return int(store.text_tokens[start, end - start])


@inlined
def _root(tokens: Tokens) -> int:
    return int(tokens.promises[vocabulary.NO_PROMISE, vocabulary.ROOT])


@inlined
def _child(tokens: Tokens, node: int, symbol: int) -> int:
    if node == _NO_NODE:
        return _NO_NODE
    end = int(tokens.trie[node + 1, vocabulary.FIRST_CHILD])
    first = int(tokens.trie[node, vocabulary.FIRST_CHILD])
    child = vocabulary.first_child_from(tokens, first, end, symbol)
    return child if child < end and tokens.trie[child, vocabulary.SYMBOL] == symbol else _NO_NODE


@inlined
def _last_twin(tokens: Tokens, token: int) -> int:
    """SentencePiece has two tokens for a character of one byte. The first is only a fallback."""
    last = token
    while token != NO_TOKEN:
        last = max(last, token)
        token = int(tokens.spans[token, vocabulary.TWIN])
    return last
