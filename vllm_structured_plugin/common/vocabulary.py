"""What each token of a model spells."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

Index = TypeVar("Index")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """It is compared and hashed by identity, since it is large and is used as a key."""

    pieces: tuple[bytes, ...]  # one for each logit; empty where the tokenizer has no such token
    special: frozenset[int]  # control tokens; their pieces are their names
    eos: int
    added: frozenset[int] = frozenset()  # plain text, but put in whole, like <think>
    is_stand_in: bool = False  # for an unknown model, which is taken to have any token

    @classmethod
    def of_bytes(cls, *special: str) -> Vocabulary:
        """Return a token for each byte and a stop token, to judge text without a model."""
        pieces = [bytes([byte]) for byte in range(256)]
        eos = len(pieces)
        pieces.append(b"<|end of output|>")
        pieces.extend(name.encode(errors="replace") for name in special)
        return cls(tuple(pieces), special=frozenset(range(eos, len(pieces))), eos=eos)

    def index(self, build: Callable[[Vocabulary], Index]) -> Index:
        """Return a structure that is derived from the tokens, and is built only once."""
        if build not in self._indexes:
            self._indexes[build] = build(self)
        return cast("Index", self._indexes[build])

    def __reduce__(self) -> tuple[type[Vocabulary], tuple[object, ...]]:
        fields = self.pieces, self.special, self.eos, self.added, self.is_stand_in
        return Vocabulary, fields  # without the indexes

    @cached_property
    def _indexes(self) -> dict[object, object]:
        return {}

    @property
    def words(self) -> int:
        """The width of a bitmask, in 32-bit words."""
        return (len(self.pieces) + 31) // 32

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        """The token that spells each single byte."""
        return {
            piece[0]: token
            for token, piece in enumerate(self.pieces)
            if len(piece) == 1 and token not in self.special
        }

    @cached_property
    def special_names(self) -> dict[str, int]:
        """The special tokens, by name."""
        named = (token for token in sorted(self.special) if self.pieces[token])
        return {self.pieces[token].decode(errors="replace"): token for token in named}
