"""Follows each step's outputs on the automaton, learns from them, and explores ahead of them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.drafts.automaton import DraftAutomaton, Encode
from vllm_structured_plugin.drafts.kernels import calls, gaps
from vllm_structured_plugin.drafts.kernels.store import AutomatonFullError
from vllm_structured_plugin.runtime.batch.mirror import Mirror
from vllm_structured_plugin.runtime.table.ids import NO_STATE
from vllm_structured_plugin.runtime.table.limits import FUEL_PER_MS, TableFullError, TooComplexError
from vllm_structured_plugin.runtime.table.table import Table
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

# What a step may spend on exploring. The forward pass, which hides it, grows with the batch too.
_FUEL_PER_STEP = FUEL_PER_MS // 2
_FUEL_PER_OUTPUT = FUEL_PER_MS // 50
_MIN_FUEL_PER_SEARCH = FUEL_PER_MS // 25
# A draft model needs the nodes' masks too, and its own passes hide the time that they take.
_FUEL_FACTOR_WITH_MASKS = 8

_MAX_SALTS = 4096  # whose spacing is remembered
_NO_SPACING = 0
_NO_OUTPUT = (NO_STATE, _NO_SPACING, NO_STATE, 0)


class Output:
    """One request, as the builder follows it."""

    __slots__ = ("is_given_up", "matcher", "salt", "seen", "spacing")

    def __init__(self, matcher: TableMatcher, cache_salt: str | None = None) -> None:
        self.matcher = matcher
        self.salt = b""
        if cache_salt:
            self.salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        self.seen = 0  # of the matcher's tokens
        self.spacing = _NO_SPACING  # after those
        self.is_given_up = False  # since its grammar takes too much work

    @property
    def has_ended(self) -> bool:
        return bool(self.matcher.state) and self.matcher.is_finished


class DraftBuilder:
    """Only the table's thread may use it.

    It never fails a request, and leaves a full table for the next fill to clear. Its work is
    counted and not timed, so the same calls build the same automaton, as they must where each
    rank has a scheduler.
    """

    def __init__(
        self, table: Table, encode: Encode, draft_count: int, mirror: Mirror | None = None
    ) -> None:
        """With a mirror, nodes get their masks, and `step` belongs within the mirror's step."""
        self.clears = 0  # because the automaton was full
        self._automaton = DraftAutomaton(table, encode, draft_count, with_masks=bool(mirror))
        self._table = table
        self._mirror = mirror
        self._step_numbers = itertools.count()
        self._salt_numbers = itertools.count()
        self._latest_spacings: dict[bytes, int] = {}  # by salt, the oldest first
        self._latest_outputs: Sequence[Output | None] = ()
        self.clear()

    def clear(self) -> None:
        """Forget what was learnt. The next step assumes nothing of what the workers have."""
        self._versions = self._current_versions()
        self._automaton.clear()
        self._latest_nodes = np.zeros(len(self._latest_outputs), np.int32)

    def step(self, outputs: Sequence[Output | None]) -> DraftUpdate:
        """Return a step's update. None stands for a request that is not in a program now."""
        if self._automaton.is_nearly_full:
            self.clears += 1
            self.clear()
        elif self._versions != self._current_versions():
            self.clear()

        fuel = _FUEL_PER_STEP + _FUEL_PER_OUTPUT * len(outputs)
        if self._mirror:
            fuel *= _FUEL_FACTOR_WITH_MASKS
        # An output that runs ahead of the automaton makes nodes too, and leaves less for exploring.
        results, spent = self._follow([*outputs, *self._ended(outputs)])
        nodes = results[calls.NODE, : len(outputs)].astype(np.int32)
        self._latest_nodes = nodes
        due = results[calls.IS_DUE, : len(outputs)].nonzero()[0].tolist()

        number = next(self._step_numbers)
        with suppress(TableFullError, AutomatonFullError, TooComplexError):
            fuel -= spent + self._send_masks(fuel)
            if due:
                first = number % len(due)  # they take turns
                self._explore(outputs, nodes, due[first:] + due[:first], fuel)
        return DraftUpdate(number, *self._automaton.take_update(), nodes)

    def count_likely_guesses(self) -> list[int]:
        """Return how many lie in a row ahead of each output of the latest step.

        It is -1 for one that is at no node.
        """
        return self._automaton.count_likely(self._latest_nodes)

    def _current_versions(self) -> tuple[int, int]:
        """The automaton holds the table's ids, and may hold the mirror's."""
        return self._table.generation, self._mirror.epoch if self._mirror else 0

    def _ended(self, outputs: Sequence[Output | None]) -> list[Output]:
        """An output that has ended is in no further step, but its last tokens count too."""
        present = set(outputs)
        gone = [output for output in self._latest_outputs if output not in present]
        self._latest_outputs = outputs
        return [output for output in gone if output and output.has_ended]

    def _follow(self, outputs: list[Output | None]) -> tuple[NDArray[np.int64], int]:
        """Take the tokens that the outputs have added. `calls` describes the lines and results."""
        lines: list[int] = []
        for output in outputs:
            if output is None or output.is_given_up or not output.matcher.state:
                lines += _NO_OUTPUT
                continue
            matcher = output.matcher
            trail = matcher.trail
            length = len(matcher.tokens)
            count = min(length - output.seen, len(trail))  # a clear of the table takes the trail
            output.seen = length
            before = output.spacing or self._expected_spacing(output.salt)
            if count > 0:
                lines += (matcher.state, before, trail[-count], count)
                lines += matcher.tokens[-count:]
            else:
                lines += (matcher.state, before, matcher.state, 0)

        results, spent, too_complex = self._automaton.follow(lines, len(outputs))
        latest = self._latest_spacings
        for output, after in zip(outputs, results[calls.SPACING_AFTER].tolist(), strict=True):
            if after and output:
                output.spacing = latest[output.salt] = after
        for index in too_complex:
            _give_up(outputs[index])
        return results, spent

    def _expected_spacing(self, salt: bytes) -> int:
        latest = self._latest_spacings
        while len(latest) > _MAX_SALTS:
            del latest[next(iter(latest))]
        if salt not in latest:
            latest[salt] = gaps.first_of_salt(next(self._salt_numbers))
        return gaps.at_start(latest[salt])

    def _explore(
        self, outputs: Sequence[Output | None], nodes: NDArray[np.int32], due: list[int], fuel: int
    ) -> None:
        """Share the fuel out. What one search leaves goes to those after it."""
        for done, index in enumerate(due):
            if fuel <= 0:
                return
            share = max(fuel // (len(due) - done), _MIN_FUEL_PER_SEARCH)
            try:
                fuel -= self._automaton.explore(nodes.item(index), share, self._table.fuel_per_mask)
                fuel -= self._send_masks(fuel)
            except TooComplexError:
                _give_up(outputs[index])
                return

    def _send_masks(self, fuel: int) -> int:
        """Give nodes the masks that they have asked for, and return the fuel that it took."""
        spent = 0
        if self._mirror:
            for node, state in self._automaton.take_mask_requests():
                self._automaton.set_mask(node, self._mirror.id_of(state))
                spent += self._table.fuel_spent
                if spent > max(fuel, 0) + self._table.fuel_per_mask:
                    raise TooComplexError
        return spent


def _give_up(output: Output | None) -> None:
    assert output is not None, "only an output can take work"
    output.is_given_up = True
