"""Write a program from its end backwards.

Each method takes `then`, the address to go on at, and returns the address of what it has written.
So `a` followed by `b` is `literal(VALUE, b"a", literal(VALUE, b"b", done))`. A loop, which must go
to code that is not yet written, takes a `label` first and `bind`s it afterwards.

A rule is any code that ends at `done`, and is run by `call`. `fail` stands for what nothing
matches. A `role` is the opcode of a reading instruction: it says what the bytes are a part of.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import WIDTH, Address
from vllm_structured_plugin.program.program import Program

LOOSE = -1  # instead of a reserve, for an entry that may be a duplicate

_MAX_UNMETERED = 4096  # integers of code; to meter each instruction by itself would be slow
_TEXTS_IN_A_PAGE = range(8, 1024)  # fewer are not worth a program of their own


class Range(NamedTuple):
    """A range reads a byte from `low` to `high`, inclusive, and goes on at `then`."""

    low: int
    high: int
    then: Address


class Assembler:
    def __init__(self) -> None:
        self.has_loose_entries = False
        self._code = array("i")
        self._metered = 0  # how much of the code the meter has counted
        self._imports: dict[Program, Address] = {}  # the IMPORT of each, in their order
        self.done = self._terminal(op.RETURN)
        self.fail = self._terminal(op.FAIL)

    # Whole programs

    def finish(self, entry: Address) -> Program:
        self._meter()
        return Program.of(self._code.tobytes(), entry, tuple(self._imports))

    def link(self, program: Program) -> Address:
        """Import a finished program, to be called as a rule. Its code is shared, not copied."""
        if program not in self._imports:
            self._imports[program] = self.emit(op.IMPORT, len(self._imports), 0, self.fail)
        return self._imports[program]

    # Control

    def emit(self, opcode: int, a: int, b: int, then: Address) -> Address:
        """Write one instruction, with the operands A and B. Its DISTANCE is left to `distances`."""
        here = len(self._code)
        self._code.fromlist([opcode, a, b, then - here, 0])
        if here - self._metered > _MAX_UNMETERED:
            self._meter()
        return Address(here)

    def label(self) -> Address:
        """Return an address to go to now, and to `bind` later."""
        return self.emit(op.JUMP, 0, 0, self.fail)

    def bind(self, label: Address, target: Address) -> Address:
        self._code[label + op.NEXT] = target - label
        return label

    def call(self, rule: Address, then: Address) -> Address:
        return self.emit(op.CALL, rule - len(self._code), 0, then)

    def fork(self, options: Iterable[Address], *, may_run_out: bool = False) -> Address:
        """Take any one option. If the short ones `may_run_out`, steering expects the longest."""
        entry = self.fail
        for option in tuple(options):  # a generator may write code, which comes before the forks
            if entry == self.fail:
                entry = option
            elif option != self.fail:
                entry = self.emit(op.FORK, option - len(self._code), int(may_run_out), entry)
        return entry

    def repeat(
        self,
        body: Callable[[Address], Address],
        min_count: int,
        max_count: int | None,
        then: Address,
    ) -> Address:
        """Write a loop. `body(then)` is called once, to write one repetition."""
        if max_count is not None and max_count >= op.UNLIMITED:
            max_count = None
        if min_count == 0 and max_count == 1:
            return self.fork((then, body(then)))
        if min_count <= 1 and max_count is None:
            again = self.label()
            entry = body(again)
            self.bind(again, self.fork((then, entry)))
            return entry if min_count == 1 else again
        rule = body(self.done)
        loop = self.label()
        max_optional = None if max_count is None else max_count - min_count
        another = self.count(max_optional, self.call(rule, loop))
        entry = self.bind(loop, self.fork((self.done, another)))
        for _ in range(min_count):
            entry = self.call(rule, entry)
        return self.call(entry, then)  # a rule of its own has a register of its own

    def shortcut(
        self, kind: int, then: Address, margin: int, max_length: int, horizon: int = op.NO_HORIZON
    ) -> Address:
        """Promise what text may follow. `instructions` explains the kinds of shortcut."""
        return self.emit(op.SHORTCUT, op.shortcut_operand(kind, margin, horizon), max_length, then)

    # The register, as a counter, a set of bits or a remainder

    def count(self, limit: int | None, then: Address, add: int = 1) -> Address:
        """Go on if the count is below the limit, and add to it. With no limit, count nothing."""
        if limit is None or limit >= op.UNLIMITED or then == self.fail:
            return then
        if limit <= 0:
            return self.fail
        return self.emit(op.COUNT, limit, add, then)

    def claim(self, bit: int, then: Address) -> Address:
        """Go on if the bit is clear, and set it."""
        return self.emit(op.CLAIM, bit, 0, then)

    def for_bits(self, opcode: int, bits: Iterable[int], then: Address) -> Address:
        """Set or clear each of the bits."""
        for bit in bits:
            then = self.emit(opcode, bit, 0, then)
        return then

    def if_any_clear(self, bits: Iterable[int], then: Address) -> Address:
        return self.fork([self.emit(op.UNLESS_BIT, bit, 0, then) for bit in bits])

    def if_fewer_claimed(self, limit: int, then: Address) -> Address:
        return self.emit(op.FEWER, limit, 0, then)

    def add_modulo(self, addend: int, modulus: int, then: Address) -> Address:
        return self.emit(op.REMAINDER, modulus, addend % modulus, then)

    # The endings of terminals

    def ending(self, number: int, then: Address) -> Address:
        return self.emit(op.ENDING, number, 0, then)

    def unless_ending(self, numbers: Iterable[int], then: Address) -> Address:
        masks: dict[int, int] = {}
        for number in sorted(numbers):
            block, bit = divmod(number, op.ENDINGS_IN_A_MASK)
            masks[block] = masks.get(block, 0) | 1 << bit
        for block, mask in masks.items():
            then = self.emit(op.UNLESS_ENDING, mask, block, then)
        return then

    def detour(self, length: int, then: Address) -> Address:
        """Have steering expect so many more bytes here."""
        return self.emit(op.JUMP, 0, length, then) if length else then

    # Values that must differ

    def scope(
        self, rule: Address, then: Address, max_entries: int | None = None, *, is_loose: bool
    ) -> Address:
        """Call a rule whose entries must differ. Loose ones past `max_entries` are dropped."""
        opcode = op.END_LOOSE_SCOPE if is_loose else op.END_SCOPE
        limit = op.UNLIMITED if max_entries is None else min(max_entries, op.UNLIMITED)
        return self.call(rule, self.emit(opcode, limit, 0, then))

    def entry(self, notation: int, rule: Address, then: Address, reserve: int) -> Address:
        """Call a rule that reads an entry of the nearest scope."""
        if reserve == LOOSE:
            self.has_loose_entries = True
            end = self.emit(op.END_LOOSE_ENTRY, notation, 0, then)
            return self.emit(op.BEGIN_LOOSE_ENTRY, notation, 0, self.call(rule, end))
        end = self.emit(op.END_ENTRY, notation, reserve, then)
        return self.emit(op.BEGIN_ENTRY, notation, 0, self.call(rule, end))

    def marked_separator(self, role: int, first_byte: int, separator: Address) -> Address:
        """Mark a separator as one of the nearest scope's."""
        if separator == self.fail:
            return separator
        mark = self.read(role, [Range(first_byte, first_byte, self._terminal(op.SEPARATOR))])
        return self.fork((separator, mark))

    # Reading

    def read(self, role: int, ranges: Sequence[Range]) -> Address:
        """Read one byte, from any of the ranges."""
        if not ranges:
            return self.fail
        entry = self.emit(role, *ranges[0])
        for low, high, then in ranges[1:]:
            self.emit(op.ALSO, low, high, then)
        return entry

    def token(self, token: int, then: Address) -> Address:
        return self.emit(op.TOKEN, token, token, then)

    def token_range(self, tokens: range, then: Address) -> Address:
        return self.emit(op.TOKEN_RANGE, tokens[0], tokens[-1], then)

    def literal(self, role: int, text: bytes, then: Address) -> Address:
        if not text or then == self.fail:
            return then
        entry = Address(len(self._code))
        for byte in text[:-1]:
            self._code.fromlist([role, byte, byte, WIDTH, 0])  # on to the next instruction
        self.emit(role, text[-1], text[-1], then)
        return entry

    def one_of(self, role: int, texts: Iterable[bytes], then: Address) -> Address:
        """Read any of the texts, as a trie, so that ten thousand are still one thread."""
        return self._paged_trie(role, sorted(set(texts), reverse=True), then)

    def trie(self, role: int, targets: Mapping[bytes, Address]) -> Address:
        """Read any of the texts and go to its target. The drafter prefers the earlier texts."""
        if not targets:
            return self.fail
        if len(targets) == 1:
            return self.literal(role, *next(iter(targets.items())))
        return self._branch(role, targets, partial(self.trie, role))

    def _paged_trie(self, role: int, texts: list[bytes], then: Address) -> Address:
        """Write a trie. Import a large one's branches, so that the mask table loads them lazily."""

        def write_branch(tails: Mapping[bytes, Address]) -> Address:
            if len(tails) not in _TEXTS_IN_A_PAGE:
                return self._paged_trie(role, list(tails), then)
            page = Assembler()
            entry = page.trie(role, dict.fromkeys(tails, page.done))
            return self.call(self.link(page.finish(entry)), then)

        targets = dict.fromkeys(texts, then)
        if len(texts) < _TEXTS_IN_A_PAGE.stop:
            return self.trie(role, targets)
        return self._branch(role, targets, write_branch)

    def _branch(
        self,
        role: int,
        targets: Mapping[bytes, Address],
        write_branch: Callable[[Mapping[bytes, Address]], Address],
    ) -> Address:
        """Write a trie's first node. `write_branch` gets the texts' rests after each byte."""
        prefix = common_prefix(min(targets), max(targets))  # and so of all between them
        branches: dict[int, dict[bytes, Address]] = {}
        for text, then in targets.items():
            if text != prefix:
                branches.setdefault(text[len(prefix)], {})[text[len(prefix) + 1 :]] = then
        ranges = [Range(byte, byte, write_branch(branches[byte])) for byte in reversed(branches)]
        end_here = targets.get(prefix, self.fail)
        return self.literal(role, prefix, self.fork((self.read(role, ranges), end_here)))

    def _terminal(self, opcode: int) -> Address:
        """Write an instruction that nothing follows."""
        return self.emit(opcode, 0, 0, then=Address(len(self._code)))

    def _meter(self) -> None:
        spend((len(self._code) - self._metered) // WIDTH)
        self._metered = len(self._code)


def common_prefix(first: bytes, second: bytes) -> bytes:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return first[:index]
    return min(first, second, key=len)
