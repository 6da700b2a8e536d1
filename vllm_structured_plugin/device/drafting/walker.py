"""Holds one sampling rank's draft automaton, on its device."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import torch

from vllm_structured_plugin.device import kernel
from vllm_structured_plugin.device.drafting import kernels, records
from vllm_structured_plugin.device.drafting.step import MAX_CHANGES, DraftUpdate
from vllm_structured_plugin.device.table import DeviceTable, MissingMaskError, Sizes, upload

_ONE_WARP = 1  # a walk has nothing to do in parallel but compare a node's edges


def spell(pieces: Sequence[bytes], special: Collection[int]) -> list[Sequence[int]]:
    """Return each token's symbols. A token that spells nothing counts as special."""
    return [
        piece if piece and token not in special else (records.SPECIAL, *piece)
        for token, piece in enumerate(pieces)
    ]


class Walker:
    """A walker only queues work on the current stream, and never waits for it.

    In each step call `locate` or `clear_nodes`. Then call `improve`, or `guide` for each draft.
    """

    def __init__(
        self, sizes: Sizes, spellings: Sequence[Sequence[int]], device: torch.device
    ) -> None:
        self.sizes = sizes
        self.device = device
        self.draft_count = sizes.rows_per_request - 1
        self._words = self._allocate(records.AUTOMATON_WORDS)
        self._spellings = packed(spellings).to(device)
        self._token_count = len(spellings)
        self._changed_addresses = self._allocate(MAX_CHANGES)
        self._changed_words = self._allocate(MAX_CHANGES)

        # These are by a request's index in the batch.
        self._starts = self._allocate(sizes.requests)
        self._sampled = self._allocate(sizes.requests, sizes.rows_per_request)
        self._sampled_counts = self._allocate(sizes.requests)
        self._nodes = self._allocate(sizes.requests, self.draft_count)
        self._here = self._allocate(sizes.requests)

        self._are_nodes_clear = True
        self._step_number: int | None = None
        nowhere = torch.tensor(records.NOWHERE_RECORD, dtype=torch.int32, device=device)
        self._words[: len(nowhere)] = nowhere

    def locate(
        self,
        step: DraftUpdate,
        batch_indices: list[int],
        sampled: torch.Tensor,
        sampled_counts: torch.Tensor,
    ) -> None:
        """Apply a step's update to the automaton, and walk the tokens that the step has produced.

        The step's requests are at `batch_indices`. The tensors have a row for all of the batch.
        """
        self._install(step)
        requests, width = sampled.shape
        starts = np.full(requests, records.NOWHERE, np.int32)
        starts[batch_indices] = step.nodes
        upload(starts, self._starts)
        # Samplers differ in their types and strides, each of which would cost a compile.
        self._sampled[:requests, :width].copy_(sampled)
        self._sampled_counts[:requests].copy_(sampled_counts)
        kernels.locate[(requests,)](
            self._nodes,
            self._starts,
            self._sampled,
            self._sampled_counts,
            self._words,
            self._spellings,
            self._token_count,
            DRAFTS=self.draft_count,
            num_warps=_ONE_WARP,
        )
        self._are_nodes_clear = False

    def clear_nodes(self) -> None:
        """Move every request to NOWHERE, for a step in which none is constrained."""
        if not self._are_nodes_clear:
            self._nodes.fill_(records.NOWHERE)
            self._are_nodes_clear = True

    def improve(self, drafts: torch.Tensor, matches: torch.Tensor) -> None:
        """Change n-gram look-up's drafts in place. It found nothing where `matches` has only 0."""
        assert drafts.is_contiguous() and drafts.shape[1] == self.draft_count
        if self._are_nodes_clear:
            return
        kernels.improve[(len(drafts),)](
            drafts,
            matches.amax(dim=1),
            self._nodes,
            self._words,
            self._spellings,
            self._token_count,
            DRAFTS=self.draft_count,
            num_warps=_ONE_WARP,
        )

    def guide(
        self,
        logits: torch.Tensor,
        masks: DeviceTable,
        slots: torch.Tensor,
        draft_step: torch.Tensor,
        drafts: torch.Tensor,
    ) -> None:
        """Change a draft model's logits in place. `kernels.advance` describes the last three.

        It may be captured in a CUDA graph: what it launches depends only on the tensors' shapes.
        """
        assert logits.stride(1) == 1, "a row of logits is not contiguous"
        requests, logit_count = logits.shape
        kernels.advance[(requests,)](
            self._here,
            self._nodes,
            slots,
            draft_step,
            drafts,
            drafts.stride(0),
            self._words,
            self._spellings,
            self._token_count,
            DRAFTS=self.draft_count,
            num_warps=_ONE_WARP,
        )
        kernels.guide[requests, kernel.blocks_of(logit_count)](
            logits,
            logits.stride(0),
            logit_count,
            self._here,
            self._words,
            masks.words,
            masks.sizes.row_words,
            BLOCK_WORDS=kernel.BLOCK_WORDS,
        )

    def forget(self) -> None:
        """From now on, take only a step that has the whole automaton."""
        self._step_number = None
        self.clear_nodes()

    def _install(self, step: DraftUpdate) -> None:
        if step.start > 0 and self._step_number != step.number - 1:
            raise MissingMaskError(
                f"Step {step.number} builds on a draft automaton that never arrived: the latest "
                f"step here was {self._step_number}."
            )
        self._step_number = step.number
        upload(step.new_words, self._words[step.start :])
        addresses, words = step.changes
        if count := len(addresses):
            upload(addresses, self._changed_addresses)
            upload(words, self._changed_words)
            targets = self._changed_addresses[:count].long()
            self._words.index_copy_(0, targets, self._changed_words[:count])

    def _allocate(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)


def packed(spellings: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return the spellings as the kernels read them."""
    starts = itertools.accumulate(map(len, spellings), initial=len(spellings) + 1)
    return torch.from_numpy(np.fromiter(itertools.chain(starts, *spellings), np.int32))
