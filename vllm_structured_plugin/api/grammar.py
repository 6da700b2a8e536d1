"""A compiled constraint, from which matchers and logits processors are made."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial

from vllm_structured_plugin.api.arguments import read_count, read_tokens
from vllm_structured_plugin.api.logits_processor import LogitsProcessor
from vllm_structured_plugin.api.matcher import Matcher
from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.common.errors import MatchError, OptionError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.service import Service

_MAX_BUDGET = 2**24  # far more than any context, and well within the table's integers


class Grammar:
    """`Compiler.compile` makes it. It never changes, and any thread may use it."""

    def __init__(
        self,
        service: Service,
        compiled: CompiledGrammar,
        options: Options,
        stop_tokens: frozenset[int],
    ) -> None:
        self._service = service
        self._compiled = compiled
        self._options = options
        self._stop_tokens = stop_tokens
        self._process = os.getpid()

    @property
    def unenforced(self) -> list[str]:
        """What `on_unsupported="relax"` has dropped, as a message for each keyword."""
        return [str(problem) for problem in self._compiled.dropped]

    def matcher(self, *, max_tokens: int | None = None) -> Matcher:
        """Return a matcher at the start of an output.

        Under `finish_within_budget` it needs `max_tokens`, and raises RefusalError if no valid
        output is that short.
        """
        if not self._options.finish_within_budget:
            return self._matcher(budget=None)
        if max_tokens is None:
            raise OptionError('A grammar with "finish_within_budget" needs max_tokens.')
        max_tokens = read_count("max_tokens", max_tokens, minimum=1)
        self._service.check_budget(self._compiled, max_tokens)
        return self._matcher(min(max_tokens, _MAX_BUDGET))

    def logits_processor(self, *, max_tokens: int | None = None) -> LogitsProcessor:
        """Return a processor for `generate` in transformers. `max_tokens` is as for `matcher`."""
        return LogitsProcessor(self.matcher(max_tokens=max_tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        """Return an output's text as a server sends it: without repeats, stop token or padding.

        The tokens are those after the prompt. Raises MatchError if the grammar forbids one.
        """
        matcher = self._matcher(budget=None)
        listed = read_tokens("tokens", tokens)
        for index, token in enumerate(listed):
            if not matcher.accept(token):
                if token in self._service.vocabulary.special and set(listed[index:]) == {token}:
                    break  # this pads an output that was stopped early, as by a stop string
                raise MatchError(
                    f"The grammar forbids token {token} at index {index}. "
                    "Pass only the tokens that were generated with it, without the prompt."
                )
        return matcher._text()

    def __deepcopy__(self, memo: object) -> Grammar:
        return self

    def _matcher(self, budget: int | None) -> Matcher:
        # A library's matchers live in other processes, whose sockets the parent goes on using.
        if self._compiled.native and self._process != os.getpid():
            raise OptionError("This grammar cannot cross a fork. Compile it again in this process.")
        service = self._service
        with service.side_lock:
            runtime = service.runtime
        return Matcher(
            partial(service.matcher, self._compiled, runtime, self._stop_tokens, budget),
            service,
            drops_repeats=Change.REPEATS in self._compiled.changes,
            ends_loops=self._options.end_loops,
        )
