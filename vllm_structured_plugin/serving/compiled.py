"""The result of a compile, which all requests with that constraint share."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from vllm_structured_plugin.compiler.translate import Translation
from vllm_structured_plugin.libraries.interface import NativeGrammar
from vllm_structured_plugin.program.program import Program


@dataclass(frozen=True, eq=False)
class CompiledGrammar(Translation):
    """A translation with what the server adds. An engine is sent only its target."""

    spells_special: bool = False  # whether a literal in it holds the text of a special token
    native: NativeGrammar | None = None  # a Source, as its library has compiled it

    @cached_property
    def identity(self) -> bytes:
        """A hash of the target."""
        if isinstance(self.target, Program):
            return self.target.identity
        return hashlib.sha256(repr(self.target).encode()).digest()
