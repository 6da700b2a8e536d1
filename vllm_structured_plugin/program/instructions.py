"""The instruction set.

A program is a non-deterministic automaton over bytes, with calls. A thread of it is an address,
one register and the set of threads to return to. An instruction is `WIDTH` integers. Addresses
in it are relative to the instruction, so programs link by concatenation.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NewType

if TYPE_CHECKING:
    Address = NewType("Address", int)  # of an instruction's first integer
else:  # numba compiles `int(x)`, but no call of a NewType
    Address = int

OP, A, B, NEXT, DISTANCE = range(5)  # DISTANCE: the fewest bytes to the rule's RETURN
WIDTH = 5

# These read one byte from A to B. They differ in what the byte is a part of.
VALUE = 1  # data that the model chooses
SYNTAX = 2  # JSON's punctuation, white space and named keys
MARKUP = 3  # a tag's or grammar's literal. From here on, special tokens may spell the byte.
PROSE = 4  # free text inside a tag
TEXT = 5  # free text outside all tags
ALSO = 6  # one more range for the reading instruction above

FORK = 7  # go on at both A and NEXT
JUMP = 8
CALL = 9  # run the rule at A with a register of 0, then go on at NEXT
RETURN = 10
COUNT = 11  # go on if the register is below A, and add B to it
ROOM = 12  # go on if fewer than A bits of the register are set
CLAIM = 13  # go on if bit A of the register is clear, and set it. B is added to DISTANCE.
FAIL = 14
# A jump that says what follows it, so that a mask need not try every token.
# A is `kind + KINDS * margin`; B is the most characters that the register may count.
SHORTCUT = 15

COUNTED = 0  # no promise, but the register only matters within `margin` of B
IN_STRING = 1  # any plain string characters may follow
IN_GAP = 2  # any white space may follow
IN_TEXT = 3  # any text without OPENERS may follow
KINDS = 4

REGISTER_BITS = 62
UNLIMITED = 2**31 - 1
WHITESPACE = " \t\n\r"
OPENERS = b"<[{"
# Line separators are among these because a regex's dot does not match them in JavaScript.
NOT_PLAIN = '"\\\u2028\u2029' + "".join(map(chr, range(32)))


@dataclass(frozen=True, eq=False)
class Program:
    code: bytes  # 32-bit integers
    entry: int

    @cached_property
    def identity(self) -> bytes:
        """Equal programs share their masks, whatever descriptions their schemas had."""
        return hashlib.sha256(self.code).digest() + self.entry.to_bytes(4)


@dataclass(frozen=True, eq=False)
class Fragment:
    """A program less the rules that it shares with others, such as the automaton of a format."""

    program: Program
    imports: tuple[tuple[int, Program], ...]  # each unbound label, and the rule that it stands for

    @property
    def size(self) -> int:
        return len(self.program.code) + sum(len(rule.code) for _, rule in self.imports)
