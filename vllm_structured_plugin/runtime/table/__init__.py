"""The mask table, a lazy DFA that all requests share. `table.py` explains it.

What is listed here is all that most other code needs. Only the batch fill, the drafts and the Bloom
filter's owner know the kernels and the table's memory.
"""

from vllm_structured_plugin.runtime.table.ids import DEAD, NO_SET, NO_STATE, SetId, StateId
from vllm_structured_plugin.runtime.table.kernels.data.arena import AS_MARKUP
from vllm_structured_plugin.runtime.table.kernels.room import ENDLESS
from vllm_structured_plugin.runtime.table.kernels.steering import has_budget
from vllm_structured_plugin.runtime.table.kernels.threads import Thread
from vllm_structured_plugin.runtime.table.limits import TableFullError, TooComplexError
from vllm_structured_plugin.runtime.table.saving import SavedState
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table.walker import Walker

__all__ = [
    "AS_MARKUP",
    "DEAD",
    "ENDLESS",
    "NO_SET",
    "NO_STATE",
    "SavedState",
    "SetId",
    "StateId",
    "Table",
    "TableFullError",
    "Thread",
    "TooComplexError",
    "Walker",
    "has_budget",
]
