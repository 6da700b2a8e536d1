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
from vllm_structured_plugin.runtime.library_matcher import LibraryMatcher, time_limit
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table_matcher import TableMatcher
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
        self._usual_stop_tokens: frozenset[int] = frozenset()
        self.close = weakref.finalize(self, self.compiler.close)

    @cached_property
    def table(self) -> Table:
        """The scheduler thread's."""
        return Table(self.vocabulary, self.options.table_bytes, self.options.mask_budget_ms)

    @cached_property
    def side_table(self) -> Table:
        """For any other thread, while it holds `side_lock`."""
        return Table(self.vocabulary, self.options.side_table_bytes, self.options.mask_budget_ms)

    def matcher(
        self,
        compiled: Compiled,
        table: Table,
        stop_tokens: frozenset[int],
        budget: int | None = None,
        family: Family | None = None,
    ) -> Matcher:
        """`budget` is that of `finish_within_budget`, which only a program is compiled for."""
        known = frozenset(end for end in stop_tokens if 0 <= end < len(self.vocabulary.pieces))
        stop_tokens = known or frozenset({self.vocabulary.eos})
        if (
            stop_tokens == self._usual_stop_tokens
        ):  # one set for most requests, which stays in the CPU's cache
            stop_tokens = self._usual_stop_tokens
        self._usual_stop_tokens = stop_tokens
        matcher: Matcher
        if isinstance(compiled.target, Program):
            matcher = TableMatcher(table, compiled.target, stop_tokens, budget)
        else:
            native = self.compiler.template(compiled).matcher(family.credit if family else None)
            matcher = LibraryMatcher(native, self.vocabulary, stop_tokens)
        if family:
            matcher.join(family)
        return matcher

    def tokens_needed(self, compiled: Compiled) -> int:
        """By the shortest output of a steerable constraint, with its stop token."""
        if compiled.tokens_needed is None:
            assert isinstance(compiled.target, Program)
            with self.side_lock:
                stop_tokens = frozenset({self.vocabulary.eos})
                matcher = TableMatcher(self.side_table, compiled.target, stop_tokens)
                compiled.tokens_needed = matcher.tokens_needed
        if not compiled.tokens_needed:  # the matcher has failed
            reason = '"finish_within_budget" cannot plan an output this long. Set it to false.'
            raise refusal("budget", reason)
        return compiled.tokens_needed

    def longest_output(self, compiled: Compiled) -> int:
        """That an output of a steerable constraint has use for. UNLIMITED if it is not small."""
        if compiled.longest_output is None:
            assert isinstance(compiled.target, Program)
            with self.side_lock:
                table = self.side_table
                matcher = TableMatcher(table, compiled.target, frozenset({self.vocabulary.eos}))
                measure = partial(answer_room.longest_output, table)
                compiled.longest_output = matcher.ask(measure, if_failed=UNLIMITED)
        return compiled.longest_output

    def check_budget(self, compiled: Compiled, budget: int, to_end_reasoning: int = 0) -> None:
        needed = self.tokens_needed(compiled) + to_end_reasoning
        if budget < needed:
            reason = (
                f'"finish_within_budget" needs {needed} tokens for the shortest valid output, but '
                f"max_tokens and the context limit leave {budget}. Raise max_tokens."
            )
            raise refusal("budget", reason)
