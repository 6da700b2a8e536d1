"""Runs a walker on its real device, over a random automaton, and compares it with `plain.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_structured_plugin.device import plain
from vllm_structured_plugin.device.check import hold_up, random_masks
from vllm_structured_plugin.device.drafting import records as at
from vllm_structured_plugin.device.drafting.plain import PlainWalker
from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.device.drafting.walker import Walker
from vllm_structured_plugin.device.records import FIRST_ADDRESS, UNMASKED
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable

_NODES = 9
_EDGES = 40  # of each; more than a kernel compares at once
_MAX_REQUESTS = 4
_MAX_GUIDED_DRAFTS = 3
_PADDING = 3  # logits that a draft model has beyond the vocabulary


class Trial:
    """Each public method returns whether the kernels agree with the reference implementation."""

    def __init__(self, walker: Walker, spellings: Sequence[Sequence[int]], seed: int = 0) -> None:
        self._walker = walker
        self._plain = PlainWalker(spellings)
        self._rng = np.random.default_rng(seed)
        self._requests = min(walker.sizes.requests, _MAX_REQUESTS)
        self._tokens = self._rng.integers(len(spellings), size=6)

    def improves(self) -> bool:
        nodes = self._locate([UNMASKED])
        looked_up = self._random_tokens(self._walker.draft_count)
        has_match = [request != 1 for request in range(self._requests)]
        drafts = torch.tensor(looked_up, device=self._walker.device)
        matches = torch.tensor(has_match, dtype=torch.int64, device=self._walker.device)
        self._walker.improve(drafts, matches[:, None])
        expected = map(self._plain.improved, nodes, looked_up.tolist(), has_match)
        return drafts.tolist() == list(expected)

    def guides(self, table: DeviceTable, dtype: torch.dtype) -> bool:
        rows = self._install_masks(table)
        nodes = self._locate(list(rows))
        device = table.device
        tokens = self._random_tokens(self._walker.draft_count)
        drafts = torch.tensor(tokens, device=device)
        slots = torch.arange(self._requests, device=device)
        if self._requests > 1:
            slots[-1] = -1
            nodes[-1] = at.NOWHERE
        shape = len(nodes), table.sizes.tokens + _PADDING
        logits = torch.zeros(shape, dtype=dtype, device=device)
        step_number = torch.zeros((), dtype=torch.int64, device=device)
        guide = _as_graph(
            partial(self._walker.guide, logits, table, slots, step_number, drafts), device
        )
        for step in range(min(self._walker.draft_count, _MAX_GUIDED_DRAFTS)):
            logits.copy_(torch.tensor(self._rng.choice([1.0, -np.inf], shape)))
            expected = [
                self._plain.guided(node, line, rows[self._plain.words[node + at.MASK]])
                for node, line in zip(nodes, logits, strict=True)
            ]
            step_number.fill_(step)
            guide()
            if not torch.equal(logits.cpu(), torch.stack(expected)):
                return False
            nodes = list(map(self._plain.after, nodes, tokens[:, step : step + 1].tolist()))
        return True

    def _install_masks(self, table: DeviceTable) -> dict[int, NDArray[np.int32]]:
        """Install random masks, and return their bitmasks by id."""
        row_words = table.sizes.row_words
        words, ids = random_masks(row_words, [0, 37], FIRST_ADDRESS, self._rng)
        all_ids = np.array([UNMASKED, *ids], np.int32)
        step = MaskStep(0, FIRST_ADDRESS, words, np.zeros((0, row_words), np.int32), all_ids)
        table.install(step)
        rows = plain.rows_of(step, np.zeros(step.end, np.int32))
        return dict(zip(all_ids.tolist(), rows, strict=True))

    def _locate(self, masks: list[int]) -> list[int]:
        """Send a new automaton and then a change to it, and return the nodes after a step."""
        rng = self._rng
        words, addresses = self.random_automaton(masks)
        starts = rng.choice(addresses, self._requests).astype(np.int32)
        changes = np.array([starts[:1] + at.AFTER_GUESS, addresses[-1:]], np.int32)
        first = DraftUpdate(0, 0, words, changes[:, :0], starts)
        second = DraftUpdate(1, first.end, words[:0], changes, starts[::-1].copy())
        third = DraftUpdate(2, first.end, words[:0], changes[:, :0], starts)

        sampled = self._random_tokens(2)
        counts = rng.integers(1, 3, self._requests)
        batch_indices = list(range(self._requests))
        on_device = [torch.tensor(array, device=self._walker.device) for array in (sampled, counts)]
        for step in (first, second, third):
            self._plain.install(step)
            self._walker.locate(step, batch_indices, *on_device)
            if step is first:  # which has compiled the kernel
                hold_up(self._walker.device)
        produced = [line[:count] for line, count in zip(sampled.tolist(), counts, strict=True)]
        return list(map(self._plain.after, starts.tolist(), produced))

    def random_automaton(self, masks: list[int]) -> tuple[NDArray[np.int32], list[int]]:
        """Return the words of a small automaton with these masks, and its nodes."""
        rng = self._rng
        size = at.EDGES + _EDGES * at.EDGE_SIZE
        addresses = [len(at.NOWHERE_RECORD) + size * number for number in range(_NODES)]
        targets = [at.FORBIDDEN, *addresses * 3]
        words = list(at.NOWHERE_RECORD)
        for number in range(_NODES):
            guess = [rng.choice(self._tokens), rng.choice(addresses)]
            if number == 0:
                guess = [at.NO_GUESS, at.NOWHERE]
            kind = (at.OPEN, at.CHOICE, at.SURE)[number % 3]
            words += [*guess, kind, rng.choice(masks), _EDGES]
            lows = sorted(rng.choice(at.SPECIAL, _EDGES, replace=False))
            for low, end in zip(lows, [*lows[1:], at.SPECIAL + 1], strict=True):
                words += [at.symbols(low, end - 1), rng.choice(targets)]
        return np.array(words, np.int32), addresses

    def _random_tokens(self, width: int) -> NDArray[np.int64]:
        return self._rng.choice(self._tokens, (self._requests, width))


def _as_graph(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """On a GPU, capture the launches in a CUDA graph, as vLLM will, and return its replay."""
    if device.type != "cuda":
        return launch
    launch()  # a kernel cannot be compiled during a capture
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would empty the allocator's cache, which sleep mode's pool does not allow.
    capturing = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(capturing):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay
