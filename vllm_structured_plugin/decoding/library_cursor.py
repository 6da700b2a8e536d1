"""A cursor on a matcher of llguidance or xgrammar, with the same rules for endings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_structured_plugin.decoding.cursor import Cursor
from vllm_structured_plugin.engines.matcher import Matcher
from vllm_structured_plugin.errors import MatchError
from vllm_structured_plugin.table.bits import allows, set_bit
from vllm_structured_plugin.vocabulary import Vocabulary


class LibraryCursor(Cursor):
    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        super().__init__(vocabulary, ends)
        self._matcher = matcher
        self._finished = False  # the matcher itself never sees the end token

    def accept(self, tokens: Sequence[int]) -> bool:
        before = len(self.tokens)
        for token in tokens:
            if self._finished or self.failure:
                break
            self._finished = token in self.ends and self._ends_here(token)
            if not self._finished and not (self._is_text(token) and self._consume(token)):
                self.rollback(len(self.tokens) - before)
                return False
            self.tokens.append(token)
        return not self.failure

    def rollback(self, count: int) -> None:
        count = min(count, len(self.tokens))
        if count > 0:
            del self.tokens[-count:]
            if count > self._finished and not self.failure:
                self._matcher.rollback(count - self._finished)
            self._finished = False

    def fill(self, row: Any) -> None:
        row.fill(0)
        if self.failure:
            return
        try:
            if not self._finished:
                self._matcher.fill(row)
        except MatchError as error:
            self.failure = str(error)
            return
        complete = self.is_complete
        for end in self.ends:
            as_text = allows(row, end) and (self._is_text(end) or self._ends_here(end))
            set_bit(row, end, complete or as_text)
        if not np.any(row):
            self.failure = "The grammar reached a point from which no text can follow."

    @property
    def is_finished(self) -> bool:
        return self._finished

    @property
    def is_complete(self) -> bool:
        return self._finished or (not self.failure and self._matcher.is_complete())

    @property
    def in_free_text(self) -> bool:
        return False  # the engines do not say

    def _is_text(self, token: int) -> bool:
        if not 0 <= token < len(self.vocabulary.pieces) or not self.vocabulary.pieces[token]:
            return False
        return token not in self.ends or token not in self.vocabulary.special

    def _ends_here(self, token: int) -> bool:
        """After a complete output, or as the special token that completes it."""
        if self.is_complete:
            return True
        if token not in self.vocabulary.special or not self._consume(token):
            return False
        completes = self._matcher.is_complete()
        self._matcher.rollback(1)
        return completes

    def _consume(self, token: int) -> bool:
        try:
            return self._matcher.consume(token)
        except MatchError as error:
            self.failure = str(error)
            return False
