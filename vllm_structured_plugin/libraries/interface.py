"""What the rest of the package asks of a grammar library.

A library lives as long as its vocabulary, a native grammar as long as it is cached, and a native
matcher as long as one output.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.common.errors import MatchError

# A library's own message is cut to this many characters, since it may quote a whole grammar.
MAX_REFUSAL_LENGTH = 600
MAX_FAILURE_LENGTH = 200


class TimeLimit(NamedTuple):
    """The work limit is CPU time here, since a library's work cannot be counted."""

    usual_s: float  # a call that takes no longer counts for nothing
    allowance_s: float  # a matcher's credit, from which any slower call is paid in full
    earned_s: float  # what each token adds to the credit, up to `allowance_s`


NO_TIME_LIMIT = TimeLimit(usual_s=math.inf, allowance_s=math.inf, earned_s=0)


class Credit:
    """What is left of a `TimeLimit`. The samples of one request share it."""

    def __init__(self) -> None:
        self.used_s = 0.0
        self.is_spent = False


class TooSlowError(MatchError):
    """A call has used up the matcher's credit, and was cut off."""


class NativeMatcher(Protocol):
    """One output's progress. It knows nothing of stop tokens.

    All but `rollback` raise MatchError when the library has failed, never a mask that hides it.
    """

    def consume(self, token: int) -> bool:
        """Take a token of the vocabulary. False leaves the matcher as it was."""

    def rollback(self, count: int) -> None:
        """Undo that many tokens, so that they leave no trace in later masks."""

    def fill(self, row: NDArray[np.int32]) -> None:
        """Write the mask of the tokens that may come next."""

    def is_complete(self) -> bool:
        """Return whether the output may end here."""


class NativeGrammar(Protocol):
    """A compiled grammar, shared by the requests that use it."""

    size_bytes: int

    def matcher(self, credit: Credit | None = None) -> NativeMatcher:
        """The credit counts only for a hosted grammar. With none, the matcher gets its own."""


class Library(Protocol):
    """A grammar library in this process, set up for one vocabulary."""

    def load(self, source: str, syntax: str) -> NativeGrammar:
        """Compile a client's grammar, or raise RefusalError. This may crash the process."""
