"""This module defines the instruction set.

A program is a non-deterministic pushdown automaton over bytes. A thread of it is an address, one
register and the threads to return to. A rule is code that is called: it starts with a
register of 0, and its caller gets its own register back. The output is complete once a thread
has returned from the program's entry.

An instruction is `WIDTH` 32-bit integers. The addresses in it are relative to the instruction, so
a program runs wherever it is loaded. `printer.dump` prints a program.

The code that writes a program must ensure that:

- every thread but a SEPARATOR's can be completed, or else a mask would lead into a dead end;
- an ALSO stands right after a reading instruction or another ALSO, and nothing jumps to it;
- from a SHORTCUT, every path reads a byte before it comes to another SHORTCUT or leaves the rule;
- a rule uses its register as a count, as a remainder, or as a set of at most `REGISTER_BITS` bits;
- an entry is never empty, and punctuation that is no part of either stands between two;
- no loose entry lies within an entry that is not loose;
- no token is read within a scope, nor is the first thing to be read after an entry.

Both `interpreter.py` and `runtime/table/kernels/closure.py` run programs, so a new opcode must be
added to both, and to `distances.py` and `printer.py`. An opcode may not favour a higher register,
since `runtime/table/kernels/pruning.py` keeps only the thread with the lowest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NewType, Protocol

if TYPE_CHECKING:
    Address = NewType("Address", int)  # of an instruction's first integer
else:  # numba compiles `int(x)`, but no call of a NewType
    Address = int

NO_ADDRESS = Address(-1)

# The fields of an instruction.
OP = 0  # the opcode
A = 1  # A and B are the operands
B = 2
NEXT = 3  # where to go on
DISTANCE = 4  # the fewest reads to the rule's RETURN; 0 until `distances.py` has measured it
WIDTH = 5

# Reading instructions read one byte from A to B. Their opcode is their role: what the byte is a
# part of. Special tokens may spell only the bytes of MARKUP, PROSE and TEXT.
VALUE = 1  # data that the model chooses
SYNTAX = 2  # JSON's punctuation, white space and named keys
MARKUP = 3  # a tag's or grammar's literal
PROSE = 4  # free text inside a tag
TEXT = 5  # free text outside all tags
ALSO = 6  # one more range, with a NEXT of its own, for the reading instruction above

# The others read nothing, but for the last two.
FORK = 7  # go on at both A and NEXT. With a B of 1, its DISTANCE is that of the longer way.
JUMP = 8  # its DISTANCE counts B more bytes, which a thread may have to read
CALL = 9  # run the rule at A with a register of 0, then go on at NEXT
RETURN = 10
COUNT = 11  # go on if the register is below A, and add B to it
FEWER = 12  # go on if fewer than A bits of the register are set
CLAIM = 13  # go on if bit A of the register is clear, and set it
FAIL = 14
SHORTCUT = 15
IMPORT = 16  # go on at the entry of the program's import number A; linking makes it a JUMP
REMAINDER = 17  # add B to the register, modulo A

# A *scope* is a set or a map, and its *entries* are the items or the keys, which must all differ.
# What they are depends on one request's output, so a state knows only where they begin and end.
# To the mask table, each of these is a jump. `runtime/filters/unique/` masks out duplicates.
END_SCOPE = 18  # a CALL that comes back here runs a scope. A is the most entries that it may keep.
BEGIN_ENTRY = 19  # the CALL of an entry follows. A is the notation, as in `entries.py`.
END_ENTRY = 20  # that CALL comes back here. A is the same, and B is what `entry_reserve` says.

# A *loose* entry may be written again, and `runtime/dropping/` then leaves it out of the text. A
# loose scope has no other entries, so the masks take it for a list.
END_LOOSE_SCOPE = 21
BEGIN_LOOSE_ENTRY = 22
END_LOOSE_ENTRY = 23
# This is a FAIL after a second reader of a separator's first byte. It marks where the text of a
# duplicate starts.
SEPARATOR = 24
# In a Lark grammar, how one terminal has ended limits how the next may start. A thread has an
# *ending*, which is 0 again once it waits to read. So no thread has to store it.
ENDING = 25  # set it to A
UNLESS_ENDING = 26  # fail if bit n of A is set, and the ending is n + B * ENDINGS_IN_A_MASK
# In an object with conditions, bit A of the register says that a branch has been ruled out.
SET_BIT = 27
CLEAR_BIT = 28
UNLESS_BIT = 29
# These read one whole token with an id from A to B, whatever it spells.
TOKEN = 30  # A equals B. It may be a stop token, which then ends only a complete output.
TOKEN_RANGE = 31  # any but a special stop token

# A shortcut is a jump that says what the code after it accepts. Inside a JSON string, for example,
# nearly every token is allowed. The shortcut promises so, and the mask table then takes those
# tokens from a row that it made at start-up, and tries only the rest. A shortcut does not change
# the language, but a false promise makes a wrong mask.
#
# B is the most characters that the register may count. A packs a kind, a margin and a horizon. The
# margin is how many characters before B the count may begin to forbid some, because others must
# still come. With a horizon, the promise holds only for that many characters.
COUNTED = 0  # no promise, but the register only matters within the margin of B
IN_STRING = 1  # any characters but NOT_PLAIN may follow
IN_GAP = 2  # any WHITESPACE may follow
IN_TEXT = 3  # any text without OPENERS may follow
KINDS = 4  # where several kinds apply at once, the table takes the highest
NO_HORIZON = 0
HORIZONS = 512  # a horizon is below this
MARGINS = 2**31 // (KINDS * HORIZONS)  # and a margin below this

REGISTER_BITS = 62  # the table keeps a register, and a flag, in a signed 64-bit integer
ENDINGS_IN_A_MASK = 31
UNLIMITED = 2**31 - 1  # the most that a field can hold
WHITESPACE = " \t\n\r"  # JSON's
OPENERS = b"<[]{"  # the first bytes of most markers
# Line separators are among these because a regex's dot does not match them in JavaScript, and
# U+0085 and U+FEFF because Python and JavaScript disagree on whether they are white space.
NOT_PLAIN = '"\\\u2028\u2029\x85\ufeff' + "".join(map(chr, range(32)))


class Code(Protocol):
    """Code is a sequence of integers: an `array`, a `memoryview` or a numpy array."""

    def __getitem__(self, index: int, /) -> int: ...
    def __len__(self) -> int: ...


def reads_a_byte(opcode: int) -> bool:
    return VALUE <= opcode <= ALSO


def reads_a_token(opcode: int) -> bool:
    return opcode >= TOKEN


def is_free_text(role: int) -> bool:
    return PROSE <= role <= TEXT


def bounds_an_entry(opcode: int) -> bool:
    return BEGIN_ENTRY <= opcode <= END_ENTRY


def bounds_a_loose_entry(opcode: int) -> bool:
    return BEGIN_LOOSE_ENTRY <= opcode <= END_LOOSE_ENTRY


def entry_reserve(code: Code, address: Address) -> int:
    """Return how many more tokens a mandatory entry may take if its shortest value is used."""
    return code[address + B]


def rules_out_ending(code: Code, address: Address, ending: int) -> bool:
    if ending // ENDINGS_IN_A_MASK != code[address + B]:
        return False
    return bool(code[address + A] >> ending % ENDINGS_IN_A_MASK & 1)


def next_address(code: Code, address: Address) -> Address:
    return Address(address + code[address + NEXT])


def target_address(code: Code, address: Address) -> Address:
    """Return the rule of a CALL, or the other branch of a FORK."""
    return Address(address + code[address + A])


def is_tail_call(code: Code, address: Address) -> bool:
    """Return whether this CALL is followed by a RETURN, and so needs no stack frame."""
    return code[next_address(code, address) + OP] == RETURN


def next_range(code: Code, address: Address) -> Address:
    """Return the ALSO after this range of a reading instruction, or NO_ADDRESS after the last."""
    following = address + WIDTH
    if following < len(code) and code[following + OP] == ALSO:
        return Address(following)
    return NO_ADDRESS


def shortcut_kind(code: Code, address: Address) -> int:
    return code[address + A] % KINDS


def shortcut_margin(code: Code, address: Address) -> int:
    return code[address + A] // (KINDS * HORIZONS)


def shortcut_horizon(code: Code, address: Address) -> int:
    return code[address + A] // KINDS % HORIZONS


def shortcut_limit(code: Code, address: Address) -> int:
    return code[address + B]


# Kernels call these too, so they must stay within what numba can compile.
KERNEL_FUNCTIONS = (
    reads_a_byte,
    reads_a_token,
    is_free_text,
    bounds_an_entry,
    bounds_a_loose_entry,
    entry_reserve,
    rules_out_ending,
    next_address,
    target_address,
    is_tail_call,
    next_range,
    shortcut_kind,
    shortcut_margin,
    shortcut_horizon,
    shortcut_limit,
)


def shortcut_operand(kind: int, margin: int, horizon: int = NO_HORIZON) -> int:
    """Return the A operand of a SHORTCUT."""
    return kind + KINDS * (horizon + HORIZONS * margin)


def range_addresses(code: Code, reader: Address) -> Iterator[Address]:
    """Yield the address of a reading instruction, and then that of each of its ALSOs."""
    address = reader
    while address != NO_ADDRESS:
        yield address
        address = next_range(code, address)
