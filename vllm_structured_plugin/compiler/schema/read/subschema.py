"""One schema object after screening, as everything that reads keywords sees it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.logic import any_of, one_of_shapes
from vllm_structured_plugin.compiler.schema.read.document import Place
from vllm_structured_plugin.compiler.schema.terms import Leaning, String, Term, TextTest


class ItemSchemas(NamedTuple):
    prefix: list[Json]  # one for each of the first items
    rest: Json | None  # None if the schema says nothing of the others


@dataclass
class Subschema:
    place: Place
    keywords: JsonObject  # all well-formed, so their values need no further checks
    targets: dict[str, Place]  # where each reference among them leads
    is_partial: bool  # whether a keyword that could name keys or items was dropped
    read: Callable[[Json], Term]  # gives the term for a schema under one of the keywords
    is_wide: bool = False  # whether it is read for the wide side of a `Leaning`

    def has_any(self, keywords: Iterable[str]) -> bool:
        return not self.keywords.keys().isdisjoint(keywords)

    def origin(self, *keywords: str) -> Origin | None:
        """That of the first of these keywords that it has."""
        for keyword in keywords:
            if keyword in self.keywords:
                return Origin(self.place.node, keyword)
        return None

    def count(self, keyword: str) -> int | None:
        """A count may be written as 2.0."""
        return int(self.keywords[keyword]) if keyword in self.keywords else None

    def item_schemas(self) -> ItemSchemas:
        items = self.keywords.get("items")
        if isinstance(items, list):  # a tuple, as drafts before 2020-12 write it
            return ItemSchemas(items, self.keywords.get("additionalItems"))
        return ItemSchemas(self.keywords.get("prefixItems", []), items)

    def key_patterns(self) -> list[Term]:
        """For each of its `patternProperties`, the keys that match."""
        origin = self.origin("patternProperties")
        if origin is None:
            return []

        def matching(pattern: str, *, is_wide: bool) -> Term:
            test = TextTest("pattern", pattern, is_wide=is_wide)
            return one_of_shapes(String(tests=(test,), origin=origin))

        return [
            Leaning(matching(pattern, is_wide=False), matching(pattern, is_wide=True))
            for pattern in self.keywords["patternProperties"]
        ]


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
