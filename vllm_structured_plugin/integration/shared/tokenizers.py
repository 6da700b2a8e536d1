"""Reads the bytes that each token spells out of any of vLLM's tokenizers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.utils.mistral import is_mistral_tokenizer

from vllm_structured_plugin.errors import OptionError
from vllm_structured_plugin.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level BPE writes each byte as a printable character.
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_PROBE = "a b c"

_known: WeakKeyDictionary[Any, dict[int, Vocabulary]] = WeakKeyDictionary()


def vocabulary(tokenizer: Any, logits: int) -> Vocabulary:
    """As wide as the model's logits, whether the tokenizer is longer or shorter."""
    by_width = _known.setdefault(tokenizer, {})
    if logits not in by_width:
        read = _mistral if is_mistral_tokenizer(tokenizer) else _hugging_face
        pieces, special, added = read(tokenizer)
        eos = tokenizer.eos_token_id
        if eos is None or not 0 <= eos < logits:
            raise OptionError("Structured output needs a tokenizer with an end-of-sequence token.")
        by_width[logits] = Vocabulary(
            tuple(pieces.get(token, b"") for token in range(logits)),
            frozenset(token for token in {*special, eos} if token < logits),
            eos,
            frozenset(token for token in added - special if token < logits),
        )
    return by_width[logits]


def _mistral(tokenizer: Any) -> tuple[dict[int, bytes], set[int], set[int]]:
    special, names = set(tokenizer.all_special_ids), tokenizer.vocab
    if tokenizer.is_tekken:
        spell = tokenizer.tokenizer.id_to_byte_piece
        pieces = {t: name.encode() if t in special else spell(t) for t, name in enumerate(names)}
    else:
        pieces = {token: _sentencepiece(name) for token, name in enumerate(names)}
        special.add(tokenizer.tokenizer.unk_id)
    return pieces, special, set()


def _hugging_face(tokenizer: Any) -> tuple[dict[int, bytes], set[int], set[int]]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {*tokenizer.all_special_ids, *(t for t, entry in added.items() if entry.special)}
    names = {token: name for name, token in tokenizer.get_vocab().items()}
    spell = _convention(tokenizer, names)
    pieces = {token: spell(name) for token, name in names.items()}
    pieces |= {token: _verbatim(names[token]) for token in special & names.keys()}
    if not hasattr(tokenizer, "backend_tokenizer"):  # otherwise the decoder runs on these too
        pieces |= {token: entry.content.encode() for token, entry in added.items()}
    return pieces, special, set(added)


def _convention(tokenizer: Any, names: dict[int, Any]) -> Callable[[Any], bytes]:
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


def _verbatim(name: str | bytes) -> bytes:
    return name if isinstance(name, bytes) else name.encode()


def _byte_level(name: str | bytes) -> bytes:
    try:
        return name if isinstance(name, bytes) else bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:  # an added token, which the decoder leaves as it is
        return _verbatim(name)


def _sentencepiece(name: str | bytes) -> bytes:
    if isinstance(name, bytes):
        return name
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()
