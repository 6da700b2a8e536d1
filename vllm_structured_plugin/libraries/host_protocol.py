"""What `hosted.py` and a runner in `host.py` send each other.

Both go as plain tuples, which are faster to pickle. In place of a Reply there may come the message
of a MatchError, or INTERRUPTED.
"""

from typing import NamedTuple

INTERRUPTED = None  # the call passed its deadline, and all of this grammar's matchers are gone


class Call(NamedTuple):
    """Moves one matcher to a new position, and asks about that."""

    number: int  # of the matcher, which is made if it is new
    undone: int  # tokens to roll back first
    tokens: list[int]
    wants_mask: bool
    deadline_s: float  # in CPU time
    dropped: list[int]  # the matchers that are no longer needed


class Reply(NamedTuple):
    taken: int  # how many of the tokens, up to the first that is forbidden
    is_complete: bool
    mask: bytes  # empty unless it was wanted
    cpu_s: float
