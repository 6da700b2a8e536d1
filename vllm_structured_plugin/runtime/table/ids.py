"""The ids of what the mask table holds. Each is valid until the table is next cleared."""

from typing import TYPE_CHECKING, NewType

if TYPE_CHECKING:
    StateId = NewType("StateId", int)
    SetId = NewType("SetId", int)
    MaskId = NewType("MaskId", int)
else:  # numba compiles `int(x)`, but no call of a NewType
    StateId = SetId = MaskId = int

NO_STATE = StateId(0)  # not computed yet, or not in the table
DEAD = StateId(-1)  # after a byte or a token that the constraint forbids
NO_SET = SetId(0)  # no thread is left
NO_MASK = MaskId(0)

NO_GROUP = 0  # in place of the number that the samples of one request share
