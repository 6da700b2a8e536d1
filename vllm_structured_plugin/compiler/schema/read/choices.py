"""One description for all keywords that apply other schemas to the same value.

`anyOf`, `oneOf`, `if` and a dependency each offer a *choice* of *branches*. `allOf` and `$ref` are
choices of one branch. Beside its term, a branch keeps the schemas that it applies, since
`unevaluatedProperties` must know which keys they name.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin.compiler.schema.logic import any_of
from vllm_structured_plugin.compiler.schema.read.document import Place
from vllm_structured_plugin.compiler.schema.terms import Term


class Branch(NamedTuple):
    term: Term
    places: tuple[Place, ...]  # the subschemas that have evaluated the value if `term` holds


class Choice(NamedTuple):
    """At least one of the branches holds."""

    branches: list[Branch]
    may_overlap: bool = False  # whether several can hold at once

    @property
    def term(self) -> Term:
        return any_of(branch.term for branch in self.branches)

    @property
    def places(self) -> list[Place]:
        return [place for branch in self.branches for place in branch.places]

    def combinations(self) -> Iterator[tuple[Branch, ...]]:
        """Every set of branches that can hold together."""
        most = len(self.branches) if self.may_overlap else 1
        for size in range(1, most + 1):
            yield from itertools.combinations(self.branches, size)
