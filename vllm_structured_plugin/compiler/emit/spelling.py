"""Turn a set of characters into the bytes that spell one: as UTF-8, or inside quotes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program

_ByteSet: TypeAlias = CharSet  # of bytes instead of characters
_Sequence: TypeAlias = tuple[_ByteSet, ...]  # one set for each byte of a spelling

_PRINTABLE: CharSet = ((0x20, 0x7F),)
_NON_ASCII = charset.subtract(charset.ANY, charset.ASCII)
# The characters that take two, three and four bytes in UTF-8.
_BY_UTF8_LENGTH: tuple[CharSet, ...] = (
    ((0x80, 0x7FF),),
    ((0x800, 0xFFFF),),
    ((0x10000, charset.LAST),),
)
_CONTINUATION_BITS = 6  # of the code point, in each byte of UTF-8 but the first
_CONTROLS = "\b\f\n\r\t"  # those that have an escape of one letter
_LINE_SEPARATORS = "\x85\u2028\u2029"  # some parsers of Python split their text at these
_CACHE_BYTES = 2**22
_HEX = "0123456789abcdefABCDEF"


class Quoting(NamedTuple):
    """A quoting is one way to write a string with escapes."""

    quote: str = '"'
    is_python: bool = False  # Python has no `\\/`, and does not join a pair of surrogates
    raw_controls: str = ""  # the control characters that need no escape


JSON = Quoting()


class Spelling(NamedTuple):
    single: _ByteSet  # the characters that take one byte
    longer: Program | None  # a rule that reads any of the others


@cached(_CACHE_BYTES)
def spell(chars: CharSet, quoting: Quoting | None) -> Spelling:
    non_ascii = charset.intersect(chars, _NON_ASCII)
    if quoting and quoting.is_python:
        non_ascii = charset.subtract(non_ascii, charset.of(_LINE_SEPARATORS))
    sequences: list[_Sequence] = []
    for of_one_length in _BY_UTF8_LENGTH:
        for low, high in charset.intersect(non_ascii, of_one_length):
            sequences.extend(_utf8(low, high))
    single = charset.intersect(chars, charset.ASCII)
    if quoting:
        sequences.extend(_escapes(chars, quoting))
        raw = charset.union(_PRINTABLE, charset.of(quoting.raw_controls))
        single = charset.intersect(chars, charset.subtract(raw, charset.of(quoting.quote + "\\")))
    if not sequences:
        return Spelling(single, longer=None)
    asm = Assembler()
    return Spelling(single, longer=asm.finish(_write(asm, tuple(sequences), written={})))


def _utf8(low: int, high: int) -> Iterator[_Sequence]:
    """Yield the byte sequences of a range of characters that all have one length in UTF-8."""
    cut = _utf8_cut(low, high)
    if cut is not None:
        yield from _utf8(low, cut)
        yield from _utf8(cut + 1, high)
        return
    byte_ranges = zip(chr(low).encode(), chr(high).encode(), strict=True)
    yield tuple((byte_range,) for byte_range in byte_ranges)


def _utf8_cut(low: int, high: int) -> int | None:
    """Return where to split the range, or None if its bytes already vary independently."""
    for trailing_bytes in range(1, len(chr(low).encode())):
        block = 1 << (_CONTINUATION_BITS * trailing_bytes)  # characters that differ only in those
        low_block, low_offset = divmod(low, block)
        high_block, high_offset = divmod(high, block)
        if low_block == high_block:
            return None
        if low_offset != 0:
            return (low_block + 1) * block - 1
        if high_offset != block - 1:
            return high_block * block - 1
    return None


def _escapes(chars: CharSet, quoting: Quoting) -> Iterator[_Sequence]:
    """Yield the escapes that are needed, and \\uXXXX where a whole class is allowed."""
    # The letter of each is the last of its JSON, before the closing quote.
    short = '"\\' + ("'" if quoting.is_python else "/") + _CONTROLS
    letters = [json.dumps(char)[-2] for char in short if _holds(chars, char)]
    if letters:
        yield _escape("".join(letters))

    # \u0000 to \u007f. Control characters, up to \u001f, may have no other spelling.
    has_all_ascii = charset.intersect(chars, charset.ASCII) == charset.ASCII
    for third in "01234567" if has_all_ascii else "01":
        fourths = [fourth for fourth in _HEX if _holds(chars, chr(int(third + fourth, 16)))]
        if fourths:
            yield _escape("u", "0", "0", third, "".join(fourths))

    if charset.intersect(chars, _NON_ASCII) == _NON_ASCII:
        yield _escape("u", "0", "0", "89abcdefABCDEF", _HEX)
        yield _escape("u", "0", "123456789abcdefABCDEF", _HEX, _HEX)
        yield _escape("u", "123456789abcefABCEF", _HEX, _HEX, _HEX)
        yield _escape("u", "dD", "01234567", _HEX, _HEX)  # up to the surrogates
        high_surrogate = _escape("u", "dD", "89abAB", _HEX, _HEX)
        low_surrogate = _escape("u", "dD", "cdefCDEF", _HEX, _HEX)
        if not quoting.is_python:
            yield high_surrogate + low_surrogate
    elif quoting.is_python:
        for char in _LINE_SEPARATORS:
            if _holds(chars, char):
                yield _escape(*f"u{ord(char):04x}")


def _holds(chars: CharSet, char: str) -> bool:
    return charset.contains(chars, ord(char))


def _escape(*choices: str) -> _Sequence:
    """Return a backslash, and then one character from each of the choices."""
    return tuple(charset.of(choice) for choice in ("\\", *choices))


def _write(
    asm: Assembler, sequences: tuple[_Sequence, ...], written: dict[tuple[_Sequence, ...], Address]
) -> Address:
    """Write the sequences as a trie that shares equal tails. None is a prefix of another."""
    if sequences == ((),):  # one sequence, of which nothing is left
        return asm.done
    if sequences not in written:
        tails_by_head: dict[_ByteSet, list[_Sequence]] = {}
        for sequence in sequences:
            tails_by_head.setdefault(sequence[0], []).append(sequence[1:])
        ranges = []
        for head, tails in tails_by_head.items():
            then = _write(asm, tuple(tails), written)
            ranges += [Range(low, high, then) for low, high in head]
        written[sequences] = asm.read(op.VALUE, ranges)
    return written[sequences]
