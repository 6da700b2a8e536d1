"""Writes a program from its end backwards: each method takes the address that follows."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import WIDTH, Fragment, Program

Range = tuple[int, int, int]  # lowest byte, highest byte, where to go on


class Assembler:
    def __init__(self) -> None:
        self._code = array("i", (op.RETURN, 0, 0, 0, 0, op.FAIL, 0, 0, 0, 0))
        self._metered = 0
        self._linked: dict[Program, int] = {}
        self._imports: dict[Program, int] = {}
        self._shared: dict[bytes, int] = {}
        self.done, self.fail = 0, WIDTH

    def finish(self, entry: int) -> Program:
        assert not self._imports, "a program with imports is a fragment"
        return self.fragment(entry).program

    def fragment(self, entry: int) -> Fragment:
        self._meter()
        imports = tuple((label, rule) for rule, label in self._imports.items())
        return Fragment(Program(self._code.tobytes(), entry), imports)

    def imported(self, rule: Program) -> int:
        """Like `link`, but the rule is copied in only by whoever includes this fragment."""
        if rule not in self._imports:
            self._imports[rule] = self.label()
        return self._imports[rule]

    def include(self, fragment: Fragment) -> int:
        """Link a fragment. A rule that many fragments import is copied once."""
        entry = self.link(fragment.program)
        start = entry - fragment.program.entry
        for label, rule in fragment.imports:
            if rule.identity not in self._shared:
                self._shared[rule.identity] = self.link(rule)
            self.bind(start + label, self._shared[rule.identity])
        return entry

    def link(self, program: Program) -> int:
        """Copy a finished program in, and return its entry, to be called as a rule."""
        if program not in self._linked:
            self._linked[program] = len(self._code) + program.entry
            self._code.frombytes(program.code)
            self._meter()
        return self._linked[program]

    def emit(self, code: int, a: int, b: int, then: int) -> int:
        here = len(self._code)
        self._code.extend((code, a, b, then - here, 0))
        if here - self._metered > 4096:
            self._meter()
        return here

    def label(self) -> int:
        """An address to go to now, and to `bind` later."""
        return self.emit(op.JUMP, 0, 0, self.fail)

    def bind(self, label: int, target: int) -> int:
        self._code[label + op.NEXT] = target - label
        return label

    def call(self, rule: int, then: int) -> int:
        return self.emit(op.CALL, rule - len(self._code), 0, then)

    def fork(self, options: Iterable[int]) -> int:
        first, *others = [option for option in options if option != self.fail] or [self.fail]
        for option in others:
            first = self.emit(op.FORK, option - len(self._code), 0, first)
        return first

    def count(self, limit: int | None, then: int, add: int = 1) -> int:
        if limit is None or limit >= op.UNLIMITED or then == self.fail:
            return then
        return self.emit(op.COUNT, limit, add, then) if limit > 0 else self.fail

    def read(self, role: int, ranges: Sequence[Range]) -> int:
        if not ranges:
            return self.fail
        entry = self.emit(role, *ranges[0])
        for more in ranges[1:]:
            self.emit(op.ALSO, *more)
        return entry

    def literal(self, role: int, text: bytes, then: int) -> int:
        if not text or then == self.fail:
            return then
        entry = len(self._code)
        for byte in text[:-1]:
            self._code.extend((role, byte, byte, WIDTH, 0))
        self.emit(role, text[-1], text[-1], then)
        return entry

    def one_of(self, role: int, texts: Iterable[bytes], then: int) -> int:
        """As a trie, so that ten thousand texts are still one thread."""
        return self._trie(role, sorted(set(texts)), then)

    def repeat(self, body: Callable[[int], int], least: int, most: int | None, then: int) -> int:
        """`body(then)` writes one repetition."""
        if most is not None and most >= op.UNLIMITED:
            most = None
        if (least, most) == (0, 1):
            return self.fork((then, body(then)))
        if least <= 1 and most is None:
            again = self.label()
            entry = body(again)
            self.bind(again, self.fork((then, entry)))
            return entry if least else again
        rule, loop = body(self.done), self.label()
        more = self.count(None if most is None else most - least, self.call(rule, loop))
        entry = self.bind(loop, self.fork((self.done, more)))
        for _ in range(least):
            entry = self.call(rule, entry)
        return self.call(entry, then)  # a rule of its own has a register of its own

    def _trie(self, role: int, texts: list[bytes], then: int) -> int:
        if len(texts) < 2:
            return self.literal(role, texts[0], then) if texts else self.fail
        pairs = enumerate(zip(texts[0], texts[-1], strict=False))
        shared = texts[0][: next((index for index, (a, b) in pairs if a != b), None)]
        tails = [text[len(shared) :] for text in texts]
        ranges = [
            (byte, byte, self._trie(role, [tail[1:] for tail in group], then))
            for byte, group in itertools.groupby(filter(None, tails), key=lambda tail: tail[0])
        ]
        branches = self.fork((self.read(role, ranges), self.fail if tails[0] else then))
        return self.literal(role, shared, branches)

    def _meter(self) -> None:
        spend((len(self._code) - self._metered) // WIDTH)
        self._metered = len(self._code)
