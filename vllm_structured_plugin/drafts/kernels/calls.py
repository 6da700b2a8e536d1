"""The entry points. Each takes the mask table's handle, and an array that holds the one store.

They may raise what the table's kernels do, and AutomatonFullError.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting import records
from vllm_structured_plugin.drafts.kernels import (
    explorer,
    learner,
    nodes,
)
from vllm_structured_plugin.drafts.kernels import store as st
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_STATE, StateId
from vllm_structured_plugin.runtime.table.kernels import states
from vllm_structured_plugin.runtime.table.kernels.data.handle import opened
from vllm_structured_plugin.runtime.table.kernels.support.jit import entry_point

# `follow` reads these for each output, one output after another.
STATE = 0  # or NO_STATE, if nothing is drafted for it
SPACING = 1  # before its new tokens
EARLIER_STATE = 2  # likewise
TOKEN_COUNT = 3
TOKENS = 4  # and onwards

# It writes a column for each output, with these rows.
NODE = 0
SPACING_AFTER = 1
IS_DUE = 2  # whether to explore from its node
RESULT_ROWS = 3


@entry_point
def follow(
    handle: int,
    stores: NDArray[np.void],
    outputs: NDArray[np.int64],
    results: NDArray[np.int64],
    fuel: int,
) -> int:
    """Learn from the outputs' new tokens, and find their nodes. Return the fuel that it took.

    It begins at output number `outputs_followed`, and each may take `fuel`.
    """
    arena, tokens = opened(handle)
    store = stores[0]
    spent = 0
    end = 0
    for index in range(results.shape[1]):
        start = end
        end = start + TOKENS + outputs[start + TOKEN_COUNT]
        state = StateId(outputs[start + STATE])
        if index < store.outputs_followed or state == NO_STATE:
            continue
        store.outputs_followed = index
        arena.scratch.fuel = fuel
        assert states.is_in_table(arena, state), "the state is not in the table"

        spacing = int(outputs[start + SPACING])
        earlier = StateId(outputs[start + EARLIER_STATE])
        for token in outputs[start + TOKENS : end]:
            if earlier != DEAD:
                earlier, spacing = learner.follow(arena, tokens, store, earlier, spacing, token)
        results[SPACING_AFTER, index] = spacing
        node = nodes.of_state(arena, store, state, spacing)
        results[NODE, index] = node
        results[IS_DUE, index] = explorer.is_due(store, node)
        spent += fuel - arena.scratch.fuel
    return spent


@entry_point
def explore(handle: int, stores: NDArray[np.void], node: int, fuel: int, overrun: int) -> int:
    """Search until `fuel` is spent, and return what was. `overrun` more raises TooComplexError."""
    arena, tokens = opened(handle)
    store = stores[0]
    arena.scratch.fuel = fuel + overrun
    if explorer.is_due(store, node):
        explorer.explore(arena, tokens, store, node, overrun)
    return fuel + overrun - arena.scratch.fuel


@entry_point
def count_likely(stores: NDArray[np.void], starts: NDArray[np.int32]) -> None:
    """Replace each node with the number of likely guesses that follow it, and NOWHERE with -1."""
    store = stores[0]
    limit = store.horizon // explorer.BYTES_PER_TOKEN
    for index in range(len(starts)):
        node = int(starts[index])
        count = -1 if node == records.NOWHERE else 0
        while count < limit and node != records.NOWHERE and nodes.is_guess_likely(store, node):
            node = int(store.words[node + records.AFTER_GUESS])
            count += 1
        starts[index] = count


@entry_point
def set_mask(stores: NDArray[np.void], node: int, mask: int) -> None:
    st.write(stores[0], node + records.MASK, mask)
