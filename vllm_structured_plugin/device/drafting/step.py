"""Defines what the engine core sends the workers in each step, beside the masks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_CHANGES = 2**15  # in a step. If there are more, the whole automaton is sent.


class DraftUpdate(NamedTuple):
    """Each sampling rank must get every step, in order. `records.py` describes the contents."""

    number: int  # one more than the step before
    start: int  # where `new_words` go in the automaton; 0 if they are all of it
    new_words: NDArray[np.int32]
    changes: NDArray[np.int32]  # two rows: addresses before `start`, and their words
    nodes: NDArray[np.int32]  # of each constrained request, before this step's tokens

    @property
    def end(self) -> int:
        return self.start + len(self.new_words)

    @property
    def nbytes(self) -> int:
        return self.new_words.nbytes + self.changes.nbytes + self.nodes.nbytes
