"""Reads the bytes that each token spells out of a tokenizer.

A token's name is how the tokenizer writes it (`Ġthe`), and its piece is what it spells (` the`).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import AddedToken

_Name: TypeAlias = str | bytes  # tiktoken's are bytes, though vLLM's protocol says str

# Byte-level BPE writes a byte as the character with its number if that is printable. The other
# bytes get the characters from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)},
}
# SentencePiece writes a byte that is no character as `<0xE2>`, and a space as a low block.
_SENTENCEPIECE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"
_PROBE = "a b c"  # each convention writes its spaces differently


class Tokenizer(Protocol):
    """The tokenizers of `transformers` and of vLLM both have these."""

    @property
    def eos_token_id(self) -> int | None: ...
    @property
    def all_special_ids(self) -> list[int]: ...
    def get_vocab(self) -> dict[str, int]: ...
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...
    def decode(self, tokens: list[int], /) -> str: ...


class MistralInner(Protocol):
    """A tokenizer of `mistral_common`, which both of them wrap for Mistral's models."""

    @property
    def unk_id(self) -> int: ...
    def vocab(self) -> list[str]: ...


class _Tokens(NamedTuple):
    pieces: dict[int, bytes]
    special: set[int]
    added: set[int]  # to the trained vocabulary, whether special or not


def read_vocabulary(
    tokenizer: Tokenizer, logits: int | None = None, mistral: MistralInner | None = None
) -> Vocabulary:
    """Make it as wide as the model's logits, whether the tokenizer is longer or shorter."""
    tokens = _mistral(tokenizer, mistral) if mistral else _hugging_face(tokenizer)
    logits = logits or max(tokens.pieces) + 1
    eos: int | None = tokenizer.eos_token_id
    if eos is None or not 0 <= eos < logits:
        raise OptionError("Structured output needs a tokenizer with an end-of-sequence token.")
    return Vocabulary(
        tuple(tokens.pieces.get(token, b"") for token in range(logits)),
        frozenset(token for token in {*tokens.special, eos} if token < logits),
        eos,
        frozenset(token for token in tokens.added - tokens.special if token < logits),
    )


def _mistral(tokenizer: Tokenizer, inner: MistralInner) -> _Tokens:
    special = set(tokenizer.all_special_ids)
    names = enumerate(inner.vocab())
    if spell := getattr(inner, "id_to_byte_piece", None):  # only Tekken has it
        pieces = {
            token: name.encode() if token in special else spell(token) for token, name in names
        }
    else:
        pieces = {token: _sentencepiece(name) for token, name in names}
        special.add(inner.unk_id)
    return _Tokens(pieces, special, added=set())


def _hugging_face(tokenizer: Tokenizer) -> _Tokens:
    # vLLM's tokenizers may have neither `added_tokens_decoder` nor `backend_tokenizer`.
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


def _convention(tokenizer: Tokenizer, names: Mapping[int, _Name]) -> Callable[[_Name], bytes]:
    """Return the spelling under which tokens give the text that the tokenizer decodes them to."""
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
