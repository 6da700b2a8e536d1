"""What a compile leaves, for all the requests with its constraint to share."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries import interface
from vllm_structured_plugin.program.program import Program


@dataclass(eq=False)
class Compiled:
    """A `Translation`, and what the server adds."""

    # As in `Translation`. An engine is sent only the first.
    target: Program | Source
    dropped: tuple[Problem, ...] = ()
    changes: frozenset[Change] = frozenset()
    cautions: tuple[Problem, ...] = ()

    spells_special: bool = False  # whether a literal in it holds the text of a special token
    template: interface.Template | None = None  # of a Source, in an engine
    tokens_needed: int | None = None  # by the shortest output, once it is known; 0 if too many
    longest_output: int | None = None  # that an output has use for, once it is known

    @cached_property
    def identity(self) -> bytes:
        """A hash of the target."""
        if isinstance(self.target, Program):
            return self.target.identity
        return hashlib.sha256(repr(self.target).encode()).digest()
