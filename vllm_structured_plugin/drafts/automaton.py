"""The draft automaton: its nodes, their records, and what of those the workers still lack."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vllm_structured_plugin.device.drafting import records as at
from vllm_structured_plugin.device.drafting.records import FORBIDDEN, NO_GUESS, NOWHERE
from vllm_structured_plugin.device.drafting.step import MAX_CHANGES
from vllm_structured_plugin.device.records import UNMASKED
from vllm_structured_plugin.drafts.first_sets import ByteClass, ByteClasses, FirstSet, first_set_of
from vllm_structured_plugin.drafts.signatures import Signatures
from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.table import DEAD, StateId, Table, Walker

MaskOf = Callable[[StateId], int]  # gives the id of a state's mask in the workers' table

_FUEL_PER_NODE = 1900  # Python's share of making one, and of its guess
_MAX_ALIASES = 100_000
_ROOM_STEP = 8  # a string has one node for room under 8 characters, one under 16, and one more
_FULL_SHARE = 7 / 8
_CLOSERS = frozenset(b'",]}')
# A guess that outputs have taken that often, and with that few exceptions, counts as sure.
_SURE_COUNT = 4
_SURE_SHARE = 0.95


class AutomatonFullError(Exception):
    """The automaton has no room for another node, and is cleared before the next step."""


class Node:
    """A node is a state that is reached with some spacing. It may stand for similar states."""

    __slots__ = (
        "address",
        "after_guess",
        "counts",
        "first",
        "guess",
        "is_guess_forced",
        "is_guessed",
        "is_in_value",
        "is_searched",
        "kind",
        "may_become_sure",
        "reach",
        "spacing",
        "spacing_after",
        "state",
        "targets",
        "token_prefix",
        "ways",
    )

    def __init__(self, address: int, state: StateId, spacing: Spacing, first: FirstSet) -> None:
        self.address = address
        self.state = state
        self.spacing = spacing
        self.first = first
        self.is_in_value = first.classes.is_open and _may_close(first, spacing)
        self.targets: dict[int, int] = {}  # the address that each byte class is known to lead to
        # These three are as in its record, which `device/drafting/records.py` describes.
        self.guess = NO_GUESS
        self.after_guess = NOWHERE
        self.kind = at.OPEN
        # The guesser keeps these.
        self.is_guessed = False
        self.is_guess_forced = False  # whether the grammar allows no other text
        self.may_become_sure = False  # whether outputs that keep taking the guess make it sure
        self.token_prefix = b""  # the bytes since a token likely began
        # The explorer keeps these.
        self.ways: tuple[tuple[int, int], ...] | None = None  # each next node's cost and address
        self.reach = 0  # the cost up to which all ways from here are explored
        self.is_searched = False  # whether a search from here has run to its own limit
        # The builder keeps these, for each token that an output has taken from here.
        self.counts: dict[int, int] = {}  # if it is wholly syntax
        self.spacing_after: dict[int, Spacing] = {}  # if it has any syntax


def _may_close(first: FirstSet, spacing: Spacing) -> bool:
    """Return whether the output is within a string or a number that may end here."""
    return first.is_syntax and first.byte in _CLOSERS and not spacing.is_between_values


class DraftAutomaton:
    """It is valid until the mask table is cleared. Its methods raise what the table's do.

    Most states get a node for each spacing. Two kinds would be too many, and share nodes: all the
    lengths of one value, and one option after every subset of the keys or items before it.
    """

    def __init__(self, table: Table, mask_of: MaskOf | None) -> None:
        self.walker = Walker(table)
        self.by_address: dict[int, Node] = {}
        self._mask_of = mask_of
        self._table = table
        self._signatures = Signatures(self.walker)
        # Keys are plain numbers where they can be, since the garbage collector skips those.
        self._by_state: dict[Spacing, dict[StateId, Node]] = defaultdict(dict)
        self._values: dict[Hashable, Node] = {}  # those that stand for any length of a value
        self._aliases: dict[tuple[StateId, Spacing], Node] = {}  # the states that they stand for
        self._keys: dict[tuple[int, Spacing], Node] = {}  # by signature
        self._words = array("i", at.NOWHERE_RECORD)
        self._sent = 0  # of the words
        self._changed: set[int] = set()  # addresses among those

    @property
    def is_nearly_full(self) -> bool:
        return len(self._words) > _FULL_SHARE * at.AUTOMATON_WORDS

    def take_update(self) -> tuple[int, NDArray[np.int32], NDArray[np.int32]]:
        """Return a `DraftUpdate`'s `start`, `new_words` and `changes`."""
        if len(self._changed) > MAX_CHANGES:
            self._sent = 0
            self._changed.clear()
        start = self._sent
        addresses = sorted(self._changed)
        changes = np.array([addresses, [self._words[address] for address in addresses]], np.int32)
        self._sent = len(self._words)
        self._changed.clear()
        return start, np.frombuffer(self._words[start:], np.int32), changes

    def at(self, state: StateId, spacing: Spacing) -> Node:
        known = self._by_state[spacing].get(state) or self._aliases.get((state, spacing))
        return known or self._find(state, spacing)

    def after(self, node: Node, byte: int) -> Node | None:
        """Add the edge for a byte, and return its target, or None if the byte is forbidden."""
        classes = node.first.classes
        index = classes.index_of.get(byte)
        if index is None:
            return None
        byte_class = classes.members[index]
        if byte_class.is_ignored:
            return node
        if index in node.targets:
            return self.by_address[node.targets[index]]
        state = self.walker.step(node.state, byte)
        if state == DEAD:
            self.set_edge(node, index, FORBIDDEN)
            return None
        spacing = node.spacing.after(byte, is_syntax=byte_class.role == op.SYNTAX)
        is_option = byte_class.low == byte_class.high and not byte_class.is_whitespace
        if classes.is_wide_choice and is_option:
            target = self._stand_in(node, byte_class, state, spacing)
        else:
            target = self.at(state, spacing)
        node.targets[index] = target.address
        self.set_edge(node, index, target.address)
        return target

    def path(self, node: Node, text: bytes) -> list[Node] | None:
        """Return the node before each byte and after the last, or None for a forbidden text."""
        path = [node]
        for byte in text:
            target = self.after(path[-1], byte)
            if target is None:
                return None
            path.append(target)
        return path

    def gap_before(self, node: Node, byte: int) -> bytes:
        """Return the white space that is likely to come first, if the grammar has room for it."""
        classes = node.first.classes
        gap = node.spacing.before(byte) if classes.has_whitespace else b""
        if not gap:
            return gap
        index = classes.index_of.get(gap[0])
        if index is None or not classes.members[index].is_whitespace:
            return b""
        state = node.state
        for onward in (*gap, byte):
            state = self.walker.step(state, onward)
        return b"" if state == DEAD else gap

    def set_edge(self, node: Node, index: int, target: int) -> None:
        """Set the target of the byte class with that index."""
        self._write(node.address + at.EDGES + index * at.EDGE_SIZE + at.EDGE_TARGET, target)

    def set_guess(self, token: int, path: Sequence[Node]) -> None:
        """Set the guess of `path[0]`. The rest of the path follows its bytes, if it has any."""
        node = path[0]
        has_bytes = len(path) > 1
        node.is_guessed = True
        node.guess = token
        node.after_guess = path[-1].address if has_bytes else NOWHERE
        # A token that opens a text has rivals that go on into it, such as `"$` and `"/`.
        may_be_sure = has_bytes and not path[-1].first.classes.is_text
        node.is_guess_forced = may_be_sure and _is_forced(path)
        node.may_become_sure = may_be_sure and not _passes_data(path)
        self._write(node.address + at.GUESS, token)
        self._write(node.address + at.AFTER_GUESS, node.after_guess)
        self._rate(node)

    def count(self, node: Node, token: int, piece: bytes) -> None:
        """Count a token that an output took here. The commonest becomes the node's guess."""
        counts = node.counts
        counts[token] = counts.get(token, 0) + 1
        if token == node.guess and node.kind == at.SURE:
            return
        if token != node.guess and counts[token] >= counts.get(node.guess, 0):
            if path := self.path(node, piece):
                self.set_guess(token, path)
        elif self._mask_of:  # only a draft model tells a choice from a sure guess
            self._rate(node)

    def _rate(self, node: Node) -> None:
        """Write the node's kind, and its mask if a draft model needs that."""
        if node.first.classes.is_open:
            kind = at.OPEN
        elif node.is_guess_forced or _is_usual(node):
            kind = at.SURE
        else:
            kind = at.CHOICE
        node.kind = kind
        self._write(node.address + at.KIND, kind)
        if self._mask_of and kind != at.SURE and self._words[node.address + at.MASK] == UNMASKED:
            self._write(node.address + at.MASK, self._mask_of(node.state))

    def _stand_in(
        self, choice: Node, byte_class: ByteClass, state: StateId, spacing: Spacing
    ) -> Node:
        """Return the node for one option of a wide choice: see `signatures.py`."""
        if byte_class.role != op.SYNTAX:
            # What follows an item must not tell what another client took.
            return self.at(self._signatures.as_if_first(choice.state, state), spacing)
        # A key leads to where it first did, which is most often in the usual order.
        key = self._signatures.of(state), spacing
        if key not in self._keys:
            self._keys[key] = self.at(state, spacing)
        return self._keys[key]

    def _find(self, state: StateId, spacing: Spacing) -> Node:
        first = first_set_of(self.walker, state)
        node = Node(len(self._words), state, spacing, first)
        if not (node.is_in_value and first.classes.has_a_range and first.byte):
            self._append(node)
            self._by_state[spacing][state] = node
            return node
        # However long a value is so far, it closes in the same way. Only near its limit does it
        # need another mask.
        room = min(self._table.free_characters(state) // _ROOM_STEP, 2) if self._mask_of else 0
        # Two branches of a pattern may go on differently. Text has no edges that lead on.
        branch = 0 if first.classes.is_text else self._signatures.of(state)
        closed = self.walker.step(state, first.byte)
        key = closed, spacing, first.classes.members, room, branch
        if key not in self._values:
            self._append(node)
            self._values[key] = node
        if len(self._aliases) >= _MAX_ALIASES:
            self._aliases.clear()
        self._aliases[state, spacing] = self._values[key]
        return self._values[key]

    def _append(self, node: Node) -> None:
        record, loops = _new_record(node.first.classes)
        if node.address + len(record) > at.AUTOMATON_WORDS:
            raise AutomatonFullError
        self._words.extend(record)
        for offset in loops:
            self._words[node.address + offset] = node.address
        self.by_address[node.address] = node
        self.walker.spend(_FUEL_PER_NODE)

    def _write(self, address: int, word: int) -> None:
        if self._words[address] != word:
            self._words[address] = word
            if address < self._sent:
                self._changed.add(address)


def _is_forced(path: Sequence[Node]) -> bool:
    """Return whether the path is the only one, but for white space in a style that is known."""
    is_spacing_assumed = path[0].spacing.first_gap is not None
    if is_spacing_assumed and any(node.first.classes.has_whitespace for node in path):
        return False
    return all(node.first.is_forced for node in path[:-1])


def _passes_data(path: Sequence[Node]) -> bool:
    """Data, such as `null`, is never counted. So counts cannot show that it is rare."""
    return any(node.first.classes.data_bytes for node in path[:-1])


def _is_usual(node: Node) -> bool:
    count = node.counts.get(node.guess, 0) if node.may_become_sure else 0
    return count >= _SURE_COUNT and count >= _SURE_SHARE * sum(node.counts.values())


@lru_cache(maxsize=1024)
def _new_record(classes: ByteClasses) -> tuple[array[int], list[int]]:
    """Return a node's words, and the offsets of the targets that are to be the node itself."""
    edges = [(byte_class.low, byte_class.high, byte_class.stays) for byte_class in classes.members]
    if classes.markup:
        edges.append((at.SPECIAL, at.SPECIAL, True))
    record = array("i", [NO_GUESS, NOWHERE, at.OPEN, UNMASKED, len(edges)])
    loops = []
    for low, high, stays in edges:
        if stays:
            loops.append(len(record) + at.EDGE_TARGET)
        record.extend([at.symbols(low, high), NOWHERE])
    return record, loops
