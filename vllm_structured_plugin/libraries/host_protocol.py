"""What `hosted.py` and the processes of `host.py` send each other.

A keeper sends STARTED and gets a Load. It answers with the grammar's size or a RefusalError.

Its runner then answers each Call with a Reply. Both go as plain tuples, which are faster to pickle.
In place of a Reply there may come the message of a MatchError, or INTERRUPTED.
"""

from typing import NamedTuple

STARTED = True
INTERRUPTED = None  # the call passed its deadline, and all of this grammar's matchers are gone


class Load(NamedTuple):
    text: str
    syntax: str
    cpu_s: float  # the most that the compile may take
    memory_bytes: int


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
