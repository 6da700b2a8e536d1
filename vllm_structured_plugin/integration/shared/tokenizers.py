"""Reads the bytes that each token spells out of any of vLLM's tokenizers.

A token's name is how the tokenizer writes it (`Ġthe`), and its piece is what it spells (` the`).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast
from weakref import WeakKeyDictionary

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.compat import features, installation

if TYPE_CHECKING:
    from transformers import AddedToken
    from vllm.tokenizers import TokenizerLike
    from vllm.tokenizers.mistral import MistralTokenizer

_Name: TypeAlias = str | bytes  # tiktoken's are bytes, though vLLM's protocol says str

# Byte-level BPE writes a byte as the character with its number if that is printable. The other
# bytes get the characters from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)},
}
# SentencePiece writes a byte that is no character as `<0xE2>`, and a space as a low block.
_SENTENCEPIECE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"
_PROBE = "a b c"  # each convention writes its spaces differently

# For each tokenizer, by the number of logits.
_vocabularies: WeakKeyDictionary[TokenizerLike, dict[int, Vocabulary]] = WeakKeyDictionary()


class _Tokens(NamedTuple):
    pieces: dict[int, bytes]
    special: set[int]
    added: set[int]  # to the trained vocabulary, whether special or not


def vocabulary(tokenizer: TokenizerLike, logits: int) -> Vocabulary:
    """As wide as the model's logits, whether the tokenizer is longer or shorter."""
    by_width = _vocabularies.setdefault(tokenizer, {})
    if logits not in by_width:
        by_width[logits] = _read_vocabulary(tokenizer, logits)
    return by_width[logits]


def _read_vocabulary(tokenizer: TokenizerLike, logits: int) -> Vocabulary:
    tokens = _tokens_of(tokenizer)
    eos: int | None = tokenizer.eos_token_id
    if eos is None or not 0 <= eos < logits:
        raise OptionError("Structured output needs a tokenizer with an end-of-sequence token.")
    return Vocabulary(
        tuple(tokens.pieces.get(token, b"") for token in range(logits)),
        frozenset(token for token in {*tokens.special, eos} if token < logits),
        eos,
        frozenset(token for token in tokens.added - tokens.special if token < logits),
    )


def _tokens_of(tokenizer: TokenizerLike) -> _Tokens:
    if not any(base.__name__ == "MistralTokenizer" for base in type(tokenizer).__mro__):
        return _hugging_face(tokenizer)
    installation.report([features.MISTRAL_TOKENIZER])  # it raises on a misfit
    return _mistral(cast("MistralTokenizer", tokenizer))


def _mistral(tokenizer: MistralTokenizer) -> _Tokens:
    special = set(tokenizer.all_special_ids)
    inner = tokenizer.tokenizer
    if tokenizer.is_tekken:
        spell = inner.id_to_byte_piece  # type: ignore[attr-defined]  # only Tekken has it
        pieces = {
            token: name.encode() if token in special else spell(token)
            for token, name in enumerate(tokenizer.vocab)
        }
    else:
        pieces = {token: _sentencepiece(name) for token, name in enumerate(tokenizer.vocab)}
        special.add(inner.unk_id)
    return _Tokens(pieces, special, added=set())


def _hugging_face(tokenizer: TokenizerLike) -> _Tokens:
    # vLLM's protocol promises neither `added_tokens_decoder` nor `backend_tokenizer`.
    added: Mapping[int, AddedToken] = getattr(tokenizer, "added_tokens_decoder", {})
    decodes_added_tokens = hasattr(tokenizer, "backend_tokenizer")

    special = set(tokenizer.all_special_ids)
    special.update(token for token, entry in added.items() if entry.special)
    names = {token: name for name, token in tokenizer.get_vocab().items()}
    spell = _convention(tokenizer, names)
    pieces = {token: spell(name) for token, name in names.items()}
    pieces |= {token: _verbatim(names[token]) for token in special & names.keys()}
    if not decodes_added_tokens:
        pieces |= {token: entry.content.encode() for token, entry in added.items()}
    return _Tokens(pieces, special, set(added))


def _convention(tokenizer: TokenizerLike, names: Mapping[int, _Name]) -> Callable[[_Name], bytes]:
    """The way of spelling under which tokens give the text that the tokenizer decodes them to."""
    tokens = tokenizer.encode(_PROBE, add_special_tokens=False)
    expected = tokenizer.decode(tokens).strip().encode()
    for spell in (_byte_level, _sentencepiece, _verbatim):
        if b"".join(spell(names[token]) for token in tokens).strip() == expected:
            return spell
    raise OptionError(
        f"Structured output cannot tell which bytes the tokens of {type(tokenizer).__name__} "
        "spell. It reads byte-level BPE, SentencePiece, Tekken and tiktoken vocabularies."
    )


def _verbatim(name: _Name) -> bytes:
    return name if isinstance(name, bytes) else name.encode()


def _byte_level(name: _Name) -> bytes:
    if isinstance(name, bytes):
        return name
    try:
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, name))
    except KeyError:  # an added token, which the decoder leaves as it is
        return name.encode()


def _sentencepiece(name: _Name) -> bytes:
    if isinstance(name, bytes):
        return name
    if byte := _SENTENCEPIECE_BYTE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace(_SENTENCEPIECE_SPACE, " ").encode()
