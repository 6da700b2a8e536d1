"""A matcher is one output's position in its constraint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import takewhile

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.instructions import UNLIMITED
from vllm_structured_plugin.runtime.table import NO_STATE, StateId
from vllm_structured_plugin.runtime.table.bits import ALL_ALLOWED, Bitmask
from vllm_structured_plugin.runtime.table.ids import NO_GROUP
from vllm_structured_plugin.runtime.work import Account, SampleGroup

PADDING = -1  # vLLM pads drafts with this, which no mask allows


def without_padding(drafts: Sequence[int]) -> list[int]:
    return list(takewhile(lambda draft: draft != PADDING, drafts))


class Matcher(ABC):
    """No constraint can make a matcher raise, since an exception would end the engine.

    One that cannot go on has a `failure` instead, and from then on accepts nothing. Only
    `table_state`, which is for the batch fill, leaves a full table to its caller.
    """

    # Each step meets every matcher with a cold cache, where an instance dictionary costs a miss.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "bloom_filter",
        "failure",
        "group_number",
        "state",
        "stop_tokens",
        "tokens",
        "tokens_left",
    )

    def __init__(self, vocabulary: Vocabulary, stop_tokens: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.stop_tokens = stop_tokens
        self.tokens: list[int] = []  # those accepted, up to and with the stop token
        self.failure: str | None = None  # in words for the client
        self.account = Account()
        self.steered_at: int | None = None  # the first token whose mask the budget narrowed
        # The table's kernel is given these four in each step.
        self.state = NO_STATE  # unless the matcher is in the mask table now, and has not failed
        self.tokens_left = UNLIMITED  # of the budget of `finish_within_budget`
        self.bloom_filter = 0  # its address, if the output can repeat an entry
        self.group_number = NO_GROUP

    @abstractmethod
    def accept(self, tokens: Sequence[int]) -> bool:
        """Take all of the tokens or none. Those after the stop token are taken and ignored."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo the last `count` tokens."""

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
    def in_free_text(self) -> bool:
        """Whether the output is known to be outside the tags of a structural tag."""
        return False

    @property
    def may_pass_a_stop_token(self) -> bool:
        """Whether a mask may allow a stop token where it does not end the output."""
        return not self.stop_tokens <= self.vocabulary.special

    def table_state(self) -> StateId:
        """Return the state, if the table's kernel can fill its rows. May raise TableFullError."""
        return NO_STATE

    def attempt(self, work: Callable[[], None]) -> None:
        """Do some work that may use the mask table, and repeat it if that has to be cleared."""
        if not self.failure:
            work()

    def spend_token(self) -> None:
        """Charge the budget for a token that the constraint does not see, such as reasoning."""
        if self.tokens_left != UNLIMITED:
            self.tokens_left -= 1

    def join(self, group: SampleGroup) -> None:
        self._group = group  # which lives as long as its matchers do
        self.group_number = group.number

    def fail(self, cause: str) -> None:
        """End the output. The client is told the first cause."""
        self.failure = self.failure or cause
        self.state = NO_STATE

    def rollback_to(self, length: int) -> None:
        self.rollback(len(self.tokens) - length)

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """Return how many of the tokens would be accepted, up to and with a stop token."""
        count = 0
        for token in tokens:
            if self.is_finished or not self.accept([token]):
                break
            count += 1
        self.rollback(count)
        return count


class Unconstrained(Matcher):
    """Stands in for a request whose next token will be thrown away."""

    is_finished = False
    is_complete = True

    def accept(self, tokens: Sequence[int]) -> bool:
        return True

    def rollback(self, count: int) -> None:
        pass

    def fill(self, bitmask: Bitmask) -> None:
        bitmask.fill(ALL_ALLOWED)
