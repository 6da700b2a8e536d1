"""A mask table, with the caches that all of its matchers share."""

from __future__ import annotations

from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.dropping.closing import Closer
from vllm_structured_plugin.runtime.filters.unique.filter import UniquenessFilter
from vllm_structured_plugin.runtime.filters.unique.matcher import UniqueMatcher
from vllm_structured_plugin.runtime.scopes import Scopes
from vllm_structured_plugin.runtime.table import Table
from vllm_structured_plugin.runtime.table_matcher import TableMatcher


class Runtime:
    """One thread owns it."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.uniqueness = UniquenessFilter(table)
        self.closer = Closer(Scopes(table, with_loose=True))

    def matcher(
        self, program: Program, stop_tokens: frozenset[int], budget: int | None = None
    ) -> TableMatcher:
        if program.has_scopes:
            return UniqueMatcher(self.uniqueness, program, stop_tokens, budget)
        return TableMatcher(self.table, program, stop_tokens, budget)
