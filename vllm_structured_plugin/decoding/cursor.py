"""One request's position in its constraint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.table.limits import FORGIVEN_OVERRUNS
from vllm_structured_plugin.vocabulary import Vocabulary

_TOKENS_PER_FORGIVEN_BUDGET = 100


class Cursor(ABC):
    """No method raises for the constraint's sake: a cursor that cannot go on sets `failure`,
    and from then on accepts nothing."""

    def __init__(self, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.ends = ends
        self.tokens: list[int] = []  # those accepted, up to and with the end token
        self.failure: str | None = None
        self.state = 0  # in the mask table; 0 while the cursor is not in it
        self.tokens_left = UNLIMITED  # the tokens that `finish_within_budget` leaves it
        self.steered_at: int | None = None  # the first token that the budget narrowed the mask of
        self._overruns = 0.0

    @abstractmethod
    def accept(self, tokens: Sequence[int]) -> bool:
        """Take all of the tokens or none. Those after the end are taken and ignored."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo that many of `tokens`."""

    @abstractmethod
    def fill(self, row: Any) -> None:
        """Write the mask for the next token."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether an end token has ended the output."""

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the output so far satisfies the constraint."""

    @property
    @abstractmethod
    def in_free_text(self) -> bool:
        """Whether the output is outside the tags of a structural tag."""

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """How many of the tokens would be accepted, up to and with an end token."""
        count = 0
        while (
            count < len(tokens) and not self.is_finished and self.accept(tokens[count : count + 1])
        ):
            count += 1
        self.rollback(count)
        return count

    def may_stop_at(self, tokens_back: int, then: bytes) -> bool:
        """Whether the output could be cut there: that many tokens ago, plus a part of the next."""
        undone = self.tokens[len(self.tokens) - tokens_back :]
        self.rollback(tokens_back)
        kept = len(self.tokens)
        spelled = [self.vocabulary.byte_tokens.get(byte, -1) for byte in then]
        allowed = self.accept(spelled) and (self.is_complete or self.in_free_text)
        self.rollback(len(self.tokens) - kept)
        self.accept(undone)
        return allowed

    def overran(self, budgets: float, cause: str) -> None:
        """A first mask may be slow. A request whose masks keep being slow holds up everyone."""
        self._overruns += budgets
        if self._overruns > FORGIVEN_OVERRUNS + len(self.tokens) / _TOKENS_PER_FORGIVEN_BUDGET:
            self.failure = cause


class Unconstrained(Cursor):
    """Fills the rows of a request whose next token will be thrown away."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, frozenset())

    def accept(self, tokens: Sequence[int]) -> bool:
        return True

    def rollback(self, count: int) -> None:
        pass

    def fill(self, row: NDArray[np.int32]) -> None:
        row.fill(-1)

    @property
    def is_finished(self) -> bool:
        return False

    @property
    def is_complete(self) -> bool:
        return True

    @property
    def in_free_text(self) -> bool:
        return True
