"""One request's position in its constraint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.families import Family
from vllm_structured_plugin.runtime.table.bits import ALL_ALLOWED, Bitmask
from vllm_structured_plugin.runtime.table.ids import NO_FAMILY, NO_STATE, StateId
from vllm_structured_plugin.runtime.table.kernels.bloom import NO_TALLY
from vllm_structured_plugin.runtime.table.limits import (
    CROWDED_SHARE,
    OVERRUN_ALLOWANCE,
    TOO_CROWDED,
)

PADDING = -1  # what vLLM pads drafts with: a token that no mask allows
TOKENS_PER_EXTRA_OVERRUN = 100  # a long output meets new states all along
_QUIET_TOKENS = 2  # since its latest overrun, for a request to count as a bystander


def without_padding(drafts: Sequence[int]) -> list[int]:
    return list(takewhile(lambda draft: draft != PADDING, drafts))


class Matcher(ABC):
    """Only a matcher's own methods change it.

    None of them raises for the constraint's sake: a matcher that cannot go on has a `failure`,
    and from then on accepts nothing.
    """

    # Each step meets every matcher with a cold cache, where an instance dictionary costs a miss.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_failure",
        "_tokens",
        "ends",
        "family_number",
        "state",
        "tally",
        "tokens_left",
    )

    def __init__(self, vocabulary: Vocabulary, stop_tokens: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.stop_tokens = stop_tokens  # the tokens that may end a complete output
        # Plain attributes, since each step reads them for every request.
        self.state = NO_STATE  # in the mask table, if it is there now and has not failed
        self.tokens_left = UNLIMITED  # of the budget of `finish_within_budget`
        self.tally = NO_TALLY  # its address, once the output has come to a set or a map
        self.family_number = NO_FAMILY
        self._family: Family | None = None
        self._tokens: list[int] = []
        self._failure: str | None = None
        self._overruns = 0.0
        self._latest_overrun_at = 0  # in `tokens`
        self._crowding = 0.0  # in work limits: what it has taken beyond its share
        self._crowded_at = 0  # in `tokens`

    @abstractmethod
    def accept(self, tokens: Sequence[int]) -> bool:
        """Take all of the tokens or none. Those after the end are taken and ignored."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo that many of `tokens`."""

    @abstractmethod
    def fill(self, bitmask: Bitmask) -> None:
        """Write the mask for the next token."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether a stop token has ended the output."""

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the output so far satisfies the constraint."""

    @property
    @abstractmethod
    def in_free_text(self) -> bool:
        """Whether the output is outside the tags of a structural tag."""

    @property
    def tokens(self) -> Sequence[int]:
        """Those accepted, up to and with the stop token."""
        return self._tokens

    @property
    def failure(self) -> str | None:
        """Why the matcher cannot go on, in words for the client."""
        return self._failure

    @property
    def was_steered(self) -> bool:
        """Whether the budget narrowed the mask of any of `tokens`."""
        return False

    def table_state(self) -> StateId:
        """Its state, if the mask table's kernel can fill its rows. May raise ArenaFullError."""
        return NO_STATE

    def spend_token(self) -> None:  # noqa: B027 - most matchers have no budget
        """Charge the budget for a token that the constraint does not see, such as reasoning."""

    def join(self, family: Family) -> None:
        self._family = family  # which lives as long as its matchers do
        self.family_number = family.number

    def fail(self, cause: str) -> None:
        """The first cause is the one that the client is told."""
        if self._failure is None:
            self._failure = cause

    def overran(self, work_limits: float, cause: str) -> None:
        """A step cost that many times the work limit.

        A first mask may be slow. A request whose masks keep being slow holds up everyone.
        """
        self._overruns += work_limits
        self._latest_overrun_at = len(self._tokens)
        forgiven = OVERRUN_ALLOWANCE + len(self._tokens) / TOKENS_PER_EXTRA_OVERRUN
        if self._overruns > forgiven:
            self.fail(cause)

    def crowded(self, work_limits: float) -> None:
        """It took that much of a crowded step. Many requests just under the limit are as bad."""
        share = CROWDED_SHARE * max(len(self._tokens) - self._crowded_at, 0)
        self._crowding = max(self._crowding - share, 0) + work_limits
        self._crowded_at = len(self._tokens)
        if self._crowding > OVERRUN_ALLOWANCE + CROWDED_SHARE:
            self.fail(TOO_CROWDED)

    def start_afresh(self) -> None:
        """Its masks must be computed again, through no fault of its own: forget what they cost.

        Not so for a request that is overrunning now, which may be the cause.
        """
        if len(self._tokens) - self._latest_overrun_at >= _QUIET_TOKENS:
            self._overruns = self._crowding = 0.0

    def rollback_to(self, length: int) -> None:
        """Keep only that many of `tokens`."""
        self.rollback(len(self._tokens) - length)

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """How many of the tokens would be accepted, up to and with a stop token."""
        count = 0
        for token in tokens:
            if self.is_finished or not self.accept([token]):
                break
            count += 1
        self.rollback(count)
        return count

    def may_stop_at(self, length: int, then: bytes) -> bool:
        """Whether the output could be cut after that many tokens and these bytes of the next."""
        undone = self._tokens[length:]
        self.rollback_to(length)
        spelled = [self.vocabulary.byte_tokens.get(byte, PADDING) for byte in then]
        may_stop = self.accept(spelled) and (self.is_complete or self.in_free_text)
        self.rollback_to(length)
        self.accept(undone)
        return may_stop


class Unconstrained(Matcher):
    """Fills the rows of a request whose next token will be thrown away."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, frozenset())

    def accept(self, tokens: Sequence[int]) -> bool:
        return True

    def rollback(self, count: int) -> None:
        pass

    def fill(self, bitmask: Bitmask) -> None:
        bitmask.fill(ALL_ALLOWED)

    @property
    def is_finished(self) -> bool:
        return False

    @property
    def is_complete(self) -> bool:
        return True

    @property
    def in_free_text(self) -> bool:
        return True
