"""The core that the public API, vLLM's front end and vLLM's engine all use."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from threading import RLock
from weakref import WeakKeyDictionary

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import NO_TIME_LIMIT
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.answer_room import longest_output
from vllm_structured_plugin.runtime.library_matcher import LibraryMatcher
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import StateId, Table
from vllm_structured_plugin.runtime.table_matcher import TableMatcher
from vllm_structured_plugin.runtime.work import SampleGroup, time_limit
from vllm_structured_plugin.serving import serialization
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.compiler import SharedCompiler
from vllm_structured_plugin.serving.serialization import SerializedGrammar


class Service:
    """It holds all that the requests for one model share within a process."""

    def __init__(self, vocabulary: Vocabulary, options: Options) -> None:
        self.vocabulary = vocabulary
        self.options = options
        self.stats = Stats()
        self.compiler = SharedCompiler(vocabulary, options, self.stats)
        self.libraries = self.compiler.libraries
        self.libraries.mask_limit = time_limit(options.mask_budget_ms)
        self.side_lock = RLock()
        # The tokens that each program's shortest and longest output take, once they are measured.
        self.shortest_outputs: WeakKeyDictionary[Program, int] = WeakKeyDictionary()
        self._longest_outputs: WeakKeyDictionary[Program, int] = WeakKeyDictionary()
        self._usual_stop_tokens: frozenset[int] = frozenset()
        self.close = weakref.finalize(self, self.compiler.close)

    @cached_property
    def runtime(self) -> Runtime:
        """Only one thread may use this. In an engine, it is the scheduler's."""
        return self._new_runtime(self.options.table_bytes)

    @cached_property
    def side_runtime(self) -> Runtime:
        """Any other thread may use this one, while it holds `side_lock`."""
        return self._new_runtime(self.options.side_table_bytes)

    def preload_libraries(self, *, is_timed: bool = True) -> None:
        """Keep each grammar in its library once it is compiled, in a process that makes masks."""
        self.compiler.keeps_native_grammars = True
        if not is_timed:
            self.libraries.mask_limit = NO_TIME_LIMIT

    def adopt(self, serialized: SerializedGrammar) -> Future[CompiledGrammar]:
        adopting = self.compiler.adopt(serialized)
        if serialized.tokens_needed is not None:
            self.shortest_outputs[_program_of(adopting.result())] = serialized.tokens_needed
        return adopting

    def serialize(self, constraint: Constraint, compiled: CompiledGrammar) -> SerializedGrammar:
        shortest = None
        if constraint.steerable:
            shortest = self.shortest_outputs.get(_program_of(compiled))
        return serialization.pack(constraint, compiled, shortest)

    def matcher(
        self,
        compiled: CompiledGrammar,
        runtime: Runtime,
        stop_tokens: frozenset[int],
        budget: int | None = None,
        group: SampleGroup | None = None,
    ) -> Matcher:
        """`budget` is that of `finish_within_budget`, which only a program is compiled for."""
        known = frozenset(
            token for token in stop_tokens if 0 <= token < len(self.vocabulary.pieces)
        )
        stop_tokens = known or frozenset({self.vocabulary.eos})
        # Most requests share one set, which then stays in the CPU's cache.
        if stop_tokens == self._usual_stop_tokens:
            stop_tokens = self._usual_stop_tokens
        self._usual_stop_tokens = stop_tokens

        matcher: Matcher
        if isinstance(compiled.target, Program):
            matcher = runtime.matcher(compiled.target, stop_tokens, budget)
        else:
            native = compiled.native or self.libraries.load(compiled.target)
            credit = group.credit if group else None
            matcher = LibraryMatcher(native.matcher(credit), self.vocabulary, stop_tokens)
        if group:
            matcher.join(group)
        return matcher

    def tokens_needed(self, compiled: CompiledGrammar) -> int:
        """Return the tokens in the shortest output of a steerable grammar, with its stop token."""
        needed = self._measure(compiled, self.shortest_outputs, _shortest_output, if_failed=0)
        if not needed:
            reason = '"finish_within_budget" cannot plan an output this long. Set it to false.'
            raise refusal("budget", reason)
        return needed

    def longest_output(self, compiled: CompiledGrammar) -> int:
        """Return the most tokens that a valid output can need, or UNLIMITED if that is many."""
        return self._measure(compiled, self._longest_outputs, longest_output, if_failed=UNLIMITED)

    def check_budget(
        self, compiled: CompiledGrammar, budget: int, to_end_reasoning: int = 0
    ) -> None:
        needed = self.tokens_needed(compiled) + to_end_reasoning
        if budget < needed:
            reason = (
                f'"finish_within_budget" needs {needed} tokens for the shortest valid output, but '
                f"max_tokens and the context limit leave {budget}. Raise max_tokens."
            )
            raise refusal("budget", reason)

    def _new_runtime(self, size_bytes: int) -> Runtime:
        return Runtime(Table(self.vocabulary, size_bytes, self.options.mask_budget_ms))

    def _measure(
        self,
        compiled: CompiledGrammar,
        known: WeakKeyDictionary[Program, int],
        measure: Callable[[Table, StateId], int],
        *,
        if_failed: int,
    ) -> int:
        program = _program_of(compiled)
        if program not in known:
            with self.side_lock:
                table = self.side_runtime.table
                matcher = TableMatcher(table, program, frozenset({self.vocabulary.eos}))
                known[program] = matcher.ask(partial(measure, table), if_failed=if_failed)
        return known[program]


def _shortest_output(table: Table, start: StateId) -> int:
    return table.tokens_needed(start)


def _program_of(compiled: CompiledGrammar) -> Program:
    assert isinstance(compiled.target, Program), "only a program is steerable"
    return compiled.target
