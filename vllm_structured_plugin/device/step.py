"""Defines what the engine core sends the workers in each step, instead of whole bitmasks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.records import FIRST_ADDRESS


@dataclass(eq=False)
class MaskStep:
    """Each sampling rank must get every step, in order. `records.py` describes the contents."""

    number: int  # one more than the step before
    start: int  # where `new_words` go in the table
    new_words: NDArray[np.int32]  # the rows and records that the workers lack
    own_rows: NDArray[np.int32]  # two-dimensional: whole rows that only this step uses
    ids: NDArray[np.int32]  # for each request, one for each draft and one more

    @property
    def clears_table(self) -> bool:
        return self.start == FIRST_ADDRESS

    @property
    def end(self) -> int:
        return self.start + len(self.new_words)

    @property
    def nbytes(self) -> int:
        return self.new_words.nbytes + self.own_rows.nbytes + self.ids.nbytes
