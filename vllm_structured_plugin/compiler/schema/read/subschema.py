"""A subschema is one schema object after screening, and its applicators are choices.

`anyOf`, `oneOf`, `if` and a dependency each offer a *choice* of *branches*. `allOf` and `$ref` are
choices of one branch. Beside its term, a branch keeps the locations of the schemas that it applies,
since `unevaluatedProperties` must know which keys they name.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.regex import syntax
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.logic import any_of, one_of_shapes
from vllm_structured_plugin.compiler.schema.read.document import Location
from vllm_structured_plugin.compiler.schema.terms import Approximation, String, Term, TextTest


class ItemSchemas(NamedTuple):
    prefix: list[Json]  # one for each of the first items
    rest: Json | None  # None if the schema says nothing of the others


@dataclass
class Subschema:
    location: Location
    keywords: JsonObject  # all well-formed, so their values need no further checks
    targets: dict[str, Location]  # where each reference among them leads
    is_partial: bool  # whether a keyword that could name keys or items was dropped
    read: Callable[[Json], Term]  # gives the term for a schema under one of the keywords
    over_approximates: bool = False  # see `Approximation`

    def has_any(self, keywords: Iterable[str]) -> bool:
        return not self.keywords.keys().isdisjoint(keywords)

    def origin(self, *keywords: str) -> Origin | None:
        """Return the origin of the first of these keywords that the subschema has."""
        for keyword in keywords:
            if keyword in self.keywords:
                return Origin(self.location.node, keyword)
        return None

    def count(self, keyword: str) -> int | None:
        """Return a keyword's value as an integer, since a count may be written as 2.0."""
        return int(self.keywords[keyword]) if keyword in self.keywords else None

    def item_schemas(self) -> ItemSchemas:
        items = self.keywords.get("items")
        if isinstance(items, list):  # a tuple, as drafts before 2020-12 write it
            return ItemSchemas(items, self.keywords.get("additionalItems"))
        return ItemSchemas(self.keywords.get("prefixItems", []), items)

    def by_pattern(self) -> JsonObject:
        """Return `patternProperties`, with one pattern for those that have the same schema."""
        alike: dict[str, list[str]] = {}
        given: JsonObject = self.keywords.get("patternProperties", {})
        for pattern, child in given.items():
            alike.setdefault(f"({child!r}" if _can_be_joined(pattern) else pattern, []).append(
                pattern
            )
        return {
            "|".join(f"(?:{one})" for one in group) if group[1:] else group[0]: given[group[0]]
            for group in alike.values()
        }

    def key_patterns(self) -> list[Term]:
        """Return a term for the keys that match each pattern of `by_pattern`."""
        origin = self.origin("patternProperties")
        if origin is None:
            return []

        def matching(test: TextTest) -> Term:
            under = one_of_shapes(String(tests=(test,), origin=origin))
            over_test = test._replace(over_approximates=True)
            return Approximation(under, one_of_shapes(String(tests=(over_test,), origin=origin)))

        patterns = self.by_pattern()
        return [matching(TextTest("pattern", pattern)) for pattern in patterns]


def _can_be_joined(pattern: str) -> bool:
    """The names of groups might clash, and a group around an invalid pattern might hide that."""
    if "(?<" in pattern or "(?P" in pattern:
        return False
    try:
        syntax.parse(pattern)
    except RefusalError:
        return False
    return True


class Branch(NamedTuple):
    term: Term
    locations: tuple[Location, ...]  # the subschemas that have evaluated the value if `term` holds


class Choice(NamedTuple):
    """At least one of the branches holds."""

    branches: list[Branch]
    may_overlap: bool = False  # whether several can hold at once

    @property
    def term(self) -> Term:
        return any_of(branch.term for branch in self.branches)

    @property
    def locations(self) -> list[Location]:
        return [location for branch in self.branches for location in branch.locations]

    def combinations(self) -> Iterator[tuple[Branch, ...]]:
        """Yield every set of branches that can hold together."""
        max_size = len(self.branches) if self.may_overlap else 1
        for size in range(1, max_size + 1):
            yield from itertools.combinations(self.branches, size)
