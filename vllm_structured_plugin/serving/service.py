"""Everything that one engine's requests share within a process."""

from __future__ import annotations

import weakref
from functools import cached_property, partial
from threading import RLock

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime import answer_room
from vllm_structured_plugin.runtime.families import Family
from vllm_structured_plugin.runtime.library_matcher import LibraryCursor, time_limit
from vllm_structured_plugin.runtime.matcher import Cursor
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table_matcher import TableCursor
from vllm_structured_plugin.serving.compiled import Compiled
from vllm_structured_plugin.serving.compiler import Compiler


class Service:
    """The front end and the engine core each have one."""

    def __init__(self, vocabulary: Vocabulary, options: Options) -> None:
        self.vocabulary = vocabulary
        self.options = options
        self.stats = Stats()
        self.compiler = Compiler(vocabulary, options, self.stats)
        self.compiler.library_limit = time_limit(options.mask_budget_ms)
        self.side_lock = RLock()
        self._usual_ends: frozenset[int] = frozenset()
        self.close = weakref.finalize(self, self.compiler.close)

    @cached_property
    def table(self) -> Table:
        """The scheduler thread's."""
        return Table(self.vocabulary, self.options.table_bytes, self.options.mask_budget_ms)

    @cached_property
    def side_table(self) -> Table:
        """For any other thread, while it holds `side_lock`."""
        return Table(self.vocabulary, self.options.side_table_bytes, self.options.mask_budget_ms)

    def cursor(
        self,
        compiled: Compiled,
        table: Table,
        ends: frozenset[int],
        budget: int | None = None,
        family: Family | None = None,
    ) -> Cursor:
        """`budget` is that of `finish_within_budget`, which only a program is compiled for."""
        known_ends = frozenset(end for end in ends if 0 <= end < len(self.vocabulary.pieces))
        ends = known_ends or frozenset({self.vocabulary.eos})
        if ends == self._usual_ends:  # one set for most requests, which stays in the CPU's cache
            ends = self._usual_ends
        self._usual_ends = ends
        cursor: Cursor
        if isinstance(compiled.target, Program):
            cursor = TableCursor(table, compiled.target, ends, budget)
        else:
            matcher = self.compiler.template(compiled).matcher(family.credit if family else None)
            cursor = LibraryCursor(matcher, self.vocabulary, ends)
        if family:
            cursor.join(family)
        return cursor

    def tokens_needed(self, compiled: Compiled) -> int:
        """By the shortest output of a steerable constraint, with its end token."""
        if compiled.tokens_needed is None:
            assert isinstance(compiled.target, Program)
            with self.side_lock:
                ends = frozenset({self.vocabulary.eos})
                cursor = TableCursor(self.side_table, compiled.target, ends)
                compiled.tokens_needed = cursor.tokens_needed
        if not compiled.tokens_needed:  # the cursor has failed
            reason = '"finish_within_budget" cannot plan an output this long. Set it to false.'
            raise refusal("budget", reason)
        return compiled.tokens_needed

    def most_tokens(self, compiled: Compiled) -> int:
        """That an output of a steerable constraint has use for. UNLIMITED if it is not small."""
        if compiled.most_tokens is None:
            assert isinstance(compiled.target, Program)
            with self.side_lock:
                table = self.side_table
                cursor = TableCursor(table, compiled.target, frozenset({self.vocabulary.eos}))
                measure = partial(answer_room.most_tokens, table)
                compiled.most_tokens = cursor.ask(measure, if_failed=UNLIMITED)
        return compiled.most_tokens

    def check_budget(self, compiled: Compiled, budget: int, to_end_reasoning: int = 0) -> None:
        needed = self.tokens_needed(compiled) + to_end_reasoning
        if budget < needed:
            reason = (
                f'"finish_within_budget" needs {needed} tokens for the shortest valid output, but '
                f"max_tokens and the context limit leave {budget}. Raise max_tokens."
            )
            raise refusal("budget", reason)
