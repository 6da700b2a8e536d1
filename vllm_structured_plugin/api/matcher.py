"""One output's position in a grammar, for a decoding loop of the caller's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.api.arguments import read_count, read_tokens
from vllm_structured_plugin.common.errors import MatchError, OptionError
from vllm_structured_plugin.runtime import matcher as core
from vllm_structured_plugin.runtime.dropping.dropper import Dropper
from vllm_structured_plugin.runtime.filters import chain
from vllm_structured_plugin.runtime.filters.loops.filter import LoopFilter
from vllm_structured_plugin.runtime.filters.loops.repeats import Thresholds
from vllm_structured_plugin.runtime.table import bits
from vllm_structured_plugin.runtime.table_matcher import TableMatcher
from vllm_structured_plugin.serving.service import Service

if TYPE_CHECKING:
    import torch


class Matcher:
    """`Grammar.matcher` makes it. A method raises MatchError if the output cannot go on."""

    def __init__(
        self,
        start: Callable[[], core.Matcher],
        service: Service,
        *,
        drops_repeats: bool,
        ends_loops: bool,
    ) -> None:
        self._start = start
        self._service = service
        self._drops_repeats = drops_repeats
        self._ends_loops = ends_loops
        self._core = start()
        self._dropper = self._new_dropper()
        self._loop_filter = None
        if ends_loops and isinstance(self._core, TableMatcher):
            self._loop_filter = LoopFilter(self._core, Thresholds())

    @property
    def tokens(self) -> list[int]:
        """The tokens accepted so far, up to and with the stop token."""
        return self._core.tokens.copy()

    @property
    def is_complete(self) -> bool:
        """Whether the output so far satisfies the constraint."""
        with self._working():
            return self._core.is_complete

    @property
    def is_finished(self) -> bool:
        """Whether a stop token has ended the output."""
        with self._working():
            return self._core.is_finished

    def accept(self, tokens: int | Iterable[int]) -> bool:
        """Take all of the tokens, or return False and take none. Those after a stop are ignored."""
        listed = read_tokens("tokens", tokens)
        with self._working():
            return self._core.accept(listed)

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` of `tokens`."""
        count = read_count("count", count, minimum=0)
        if count > len(self._core.tokens):
            raise OptionError(f"Cannot roll back {count} of {len(self._core.tokens)} tokens.")
        if count:
            with self._working():
                self._core.rollback(count)
            self._dropper = self._new_dropper()  # it cannot go back, so it reads the output again
            if self._loop_filter:
                self._loop_filter.rollback()

    def fork(self) -> Matcher:
        """Return an independent matcher at the same position."""
        twin = Matcher(
            self._start,
            self._service,
            drops_repeats=self._drops_repeats,
            ends_loops=self._ends_loops,
        )
        twin.accept(self._core.tokens)
        return twin

    def __copy__(self) -> Matcher:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Matcher:
        return self.fork()

    def fill_bitmask(
        self, out: NDArray[np.int32] | torch.Tensor | None = None
    ) -> NDArray[np.int32]:
        """Return the tokens that may come next: token `t` is bit `t % 32` of word `t // 32`.

        They are written into `out` if that is given, which may be a tensor on the CPU.
        """
        words = self._core.vocabulary.words
        bitmask = np.empty(words, np.int32) if out is None else np.asarray(out)
        if bitmask.shape != (words,) or bitmask.dtype != np.int32 or isinstance(out, list):
            raise OptionError(f"The bitmask must be an array of {words} words of int32.")
        with self._working():
            self._core.fill(bitmask)
            filters: list[chain.Filter] = []
            if self._dropper:
                filters.append(self._dropper.narrow)
            if self._loop_filter:
                filters.append(self._loop_filter.narrow)
            self._core.attempt(partial(chain.narrow_one, bitmask, filters))
        return bitmask

    def allowed_tokens(self) -> list[int]:
        """Return the tokens that may come next, as a list."""
        return bits.allowed_tokens(self.fill_bitmask())

    def _text(self) -> str:
        tokens = [[token] for token in self._core.tokens]
        if self._dropper:
            with self._working():
                self._dropper.follow()
                drops = None if self._core.failure else self._dropper.take_drops(0, is_over=True)
            for index, kept in drops.edits if drops else ():
                tokens[index] = kept
        if self.is_finished:
            tokens.pop()
        pieces = self._core.vocabulary.pieces
        return b"".join(pieces[token] for kept in tokens for token in kept).decode(errors="replace")

    def _new_dropper(self) -> Dropper | None:
        if self._drops_repeats and isinstance(self._core, TableMatcher):
            return Dropper(self._core, self._service.runtime.closer)
        return None

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Take turns at the compiler's mask table, and turn a failure into an exception."""
        with self._service.side_lock:
            yield
        if self._core.failure:
            raise MatchError(self._core.failure)
