"""Follows each step's outputs on the automaton, learns from them, and explores ahead of them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vllm_structured_plugin.device.drafting.records import NOWHERE
from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.drafts.automaton import AutomatonFullError, DraftAutomaton, Node
from vllm_structured_plugin.drafts.explorer import Explorer
from vllm_structured_plugin.drafts.guesser import Guesser
from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.drafts.splitting import Encode, Splitter
from vllm_structured_plugin.runtime.batch.mirror import Mirror
from vllm_structured_plugin.runtime.table import StateId, Table, TableFullError, TooComplexError
from vllm_structured_plugin.runtime.table.limits import FUEL_PER_MS
from vllm_structured_plugin.runtime.table_matcher import TableMatcher

# What a step may spend on exploring. The forward pass, which hides it, grows with the batch too.
_FUEL_PER_STEP = 8 * FUEL_PER_MS
_FUEL_PER_OUTPUT = FUEL_PER_MS // 10
_EMPTY_STRING = b'""'  # all punctuation, and yet a value
_FIRST_SPACING = Spacing(unit=b"  ")  # until an output shows the model's own
_MAX_SALTS = 4096  # whose spacing is remembered


class Output:
    """One request, as the builder follows it."""

    __slots__ = ("is_given_up", "matcher", "salt", "seen", "spacing")

    def __init__(self, matcher: TableMatcher, cache_salt: str | None = None) -> None:
        self.matcher = matcher
        self.salt = b""
        if cache_salt:
            self.salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        self.seen = 0  # of the matcher's tokens
        self.spacing: Spacing | None = None  # after those
        self.is_given_up = False  # since its grammar takes too much work

    @property
    def has_ended(self) -> bool:
        matcher = self.matcher
        return bool(matcher.state) and matcher.is_finished and not self.is_given_up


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
        self._table = table
        self._splitter = Splitter(encode, table.vocabulary)
        self._draft_count = draft_count
        self._mirror = mirror
        self._step_numbers = itertools.count()
        self._latest_spacings: dict[bytes, Spacing] = {}  # by salt, the oldest first
        self._latest_outputs: Sequence[Output | None] = ()
        self.clear()

    def clear(self) -> None:
        """Forget what was learnt. The next step assumes nothing of what the workers have."""
        self._versions = self._current_versions()
        self._automaton = DraftAutomaton(self._table, self._mask_of if self._mirror else None)
        guesser = Guesser(self._table, self._automaton, self._splitter)
        self._explorer = Explorer(self._automaton, guesser, self._draft_count)

    def step(self, outputs: Sequence[Output | None]) -> DraftUpdate:
        """Return a step's update. None stands for a request that is not in a program now."""
        if self._automaton.is_nearly_full:
            self.clears += 1
            self.clear()
        elif self._versions != self._current_versions():
            self.clear()
        # An output that runs ahead of the automaton makes nodes too, and leaves less for exploring.
        fuel = _FUEL_PER_STEP + _FUEL_PER_OUTPUT * len(outputs)
        limit = self._automaton.walker.fuel_spent + fuel
        # An output that has ended is in no further step, but its last tokens count too.
        present = set(outputs)
        for output in self._latest_outputs:
            if output not in present and output and output.has_ended:
                self._learn_from(output)
        self._latest_outputs = outputs

        addresses = []
        due = []
        is_due = self._explorer.is_due
        for output in outputs:
            node = output and self._locate(output)
            addresses.append(node.address if node else NOWHERE)
            if output and node and is_due(node):
                due.append((output, node))
        number = next(self._step_numbers)
        if due:
            first = number % len(due)  # they take turns
            self._explore(due[first:] + due[:first], limit)
        return DraftUpdate(number, *self._automaton.take_update(), np.array(addresses, np.int32))

    def _current_versions(self) -> tuple[int, int]:
        """The automaton holds the table's ids, and may hold the mirror's."""
        return self._table.generation, self._mirror.epoch if self._mirror else 0

    def _mask_of(self, state: StateId) -> int:
        assert self._mirror is not None, "else no node asks"
        mask = self._mirror.id_of(state)
        self._automaton.walker.spend(self._table.fuel_spent)
        return mask

    def _learn_from(self, output: Output) -> None:
        with suppress(TableFullError, AutomatonFullError, TooComplexError):
            self._follow(output)

    def _locate(self, output: Output) -> Node | None:
        matcher = output.matcher
        if output.is_given_up or not matcher.state:
            return None
        try:
            return self._automaton.at(matcher.state, self._follow(output))
        except TooComplexError:
            output.is_given_up = True
        except (TableFullError, AutomatonFullError):
            pass
        return None

    def _follow(self, output: Output) -> Spacing:
        """Take the tokens that the output has added, and return its spacing after them."""
        spacing = output.spacing or self._expected_spacing(output.salt)
        seen = output.seen
        output.seen = len(output.matcher.tokens)
        syntax_bytes = self._table.syntax_bytes
        for state, token in output.matcher.moves_since(seen):
            if syntax_bits := syntax_bytes(state, token):
                spacing = self._learn(self._automaton.at(state, spacing), token, syntax_bits)
            else:
                spacing = spacing.after_data()
        output.spacing = spacing
        if spacing.first_gap is None:
            self._latest_spacings[output.salt] = spacing
        return spacing

    def _expected_spacing(self, salt: bytes) -> Spacing:
        latest = self._latest_spacings
        while len(latest) > _MAX_SALTS:
            del latest[next(iter(latest))]
        return (latest.get(salt) or _FIRST_SPACING._replace(salt=salt)).at_start()

    def _learn(self, node: Node, token: int, syntax_bits: int) -> Spacing:
        """Count a token with syntax in it, and return the spacing after it."""
        piece = self._table.vocabulary.pieces[token]
        if token not in node.spacing_after:
            self._automaton.path(node, piece)  # its white space may be off the explorer's ways
            spacing = node.spacing
            for index, byte in enumerate(piece):
                spacing = spacing.after(byte, is_syntax=bool(syntax_bits >> index & 1))
            node.spacing_after[token] = spacing
        if syntax_bits == (1 << len(piece)) - 1 and _EMPTY_STRING not in piece:
            self._automaton.count(node, token, piece)
        return node.spacing_after[token]

    def _explore(self, due: list[tuple[Output, Node]], limit: int) -> None:
        walker = self._automaton.walker
        for output, node in due:
            if walker.fuel_spent >= limit:
                return
            try:
                if self._explorer.is_due(node):
                    self._explorer.explore(node, limit)
            except TooComplexError:
                output.is_given_up = True
                return
            except (TableFullError, AutomatonFullError):
                return
            if walker.fuel_spent > limit + self._table.fuel_per_mask:
                output.is_given_up = True
