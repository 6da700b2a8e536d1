"""What each token of a model spells."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: tuple[bytes, ...]  # one for each logit; empty where the tokenizer has no such token
    special: frozenset[int]
    eos: int
    added: frozenset[int] = frozenset()  # plain text, but put in whole, like <think>

    @classmethod
    def of_bytes(cls, *special: str) -> Vocabulary:
        """One token for each byte, and an end token: enough to judge text without a model."""
        names = (name.encode(errors="replace") for name in ("<|end of output|>", *special))
        pieces = (*(bytes([byte]) for byte in range(256)), *names)
        return cls(pieces, frozenset(range(256, len(pieces))), 256)

    @property
    def words(self) -> int:
        """The width of a mask row, in 32-bit words."""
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
        named = (token for token in sorted(self.special) if self.pieces[token])
        return {self.pieces[token].decode(errors="replace"): token for token in named}
