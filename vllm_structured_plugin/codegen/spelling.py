"""How characters are spelled in bytes: as UTF-8, or inside a JSON string."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.regular import charset
from vllm_structured_plugin.regular.charset import CharSet

_Bytes = tuple[tuple[int, int], ...]  # the ranges that one byte may be from
_Sequence = tuple[_Bytes, ...]

_UNESCAPED = charset.subtract(((0x20, 0x7F),), charset.of('"\\'))
_WIDE = charset.subtract(charset.ANY, charset.ASCII)
_UTF8_LENGTHS = ((0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, charset.LAST))


class Spelling(NamedTuple):
    single: _Bytes  # the characters that take one byte
    longer: Program | None  # a rule that reads any of the others


@lru_cache(maxsize=2048)
def spell(chars: CharSet, *, in_json: bool) -> Spelling:
    sequences = [
        sequence
        for length in _UTF8_LENGTHS
        for low, high in charset.intersect(charset.intersect(chars, _WIDE), (length,))
        for sequence in _utf8(low, high)
    ]
    if in_json:
        sequences.extend(_escapes(chars))
    single = charset.intersect(chars, _UNESCAPED if in_json else charset.ASCII)
    if not sequences:
        return Spelling(single, None)
    assembler = Assembler()
    return Spelling(single, assembler.finish(_write(assembler, tuple(sequences), {})))


def _utf8(low: int, high: int) -> Iterator[_Sequence]:
    """Split until each byte of the encoding varies independently of the others."""
    for trailing in range(1, len(chr(low).encode())):
        bits = (1 << 6 * trailing) - 1
        if low | bits == high | bits:
            break
        if low & bits or high & bits != bits:
            cut = low | bits if low & bits else (high & ~bits) - 1
            yield from _utf8(low, cut)
            yield from _utf8(cut + 1, high)
            return
    yield tuple((span,) for span in zip(chr(low).encode(), chr(high).encode(), strict=True))


def _escapes(chars: CharSet) -> Iterator[_Sequence]:
    """The escapes that JSON needs, and \\uXXXX where a whole class of characters is allowed."""
    hexadecimal = "0123456789abcdefABCDEF"

    def sequence(*positions: str) -> _Sequence:
        return tuple(charset.of(position) for position in ("\\", *positions))

    allowed = [c for c in '"\\/\b\f\n\r\t' if charset.contains(chars, ord(c))]
    if allowed:
        yield sequence("".join(json.dumps(c)[-2] for c in allowed))
    all_ascii = charset.intersect(chars, charset.ASCII) == charset.ASCII
    for row in range(8 if all_ascii else 2):
        digits = [d for d in hexadecimal if charset.contains(chars, row * 16 + int(d, 16))]
        if digits:
            yield sequence("u", "0", "0", str(row), "".join(digits))
    if charset.intersect(chars, _WIDE) == _WIDE:
        last = (hexadecimal, hexadecimal)
        yield sequence("u", "0", "0", hexadecimal[8:], hexadecimal)
        yield sequence("u", "0", hexadecimal[1:], *last)
        yield sequence("u", "123456789abcefABCEF", hexadecimal, *last)
        yield sequence("u", "dD", "01234567", *last)
        yield sequence("u", "dD", "89abAB", *last, "\\", "u", "dD", "cdefCDEF", *last)


def _write(
    assembler: Assembler, sequences: tuple[_Sequence, ...], known: dict[tuple[_Sequence, ...], int]
) -> int:
    if sequences == ((),):
        return assembler.done
    if sequences not in known:
        tails: dict[_Bytes, list[_Sequence]] = {}
        for sequence in sequences:
            tails.setdefault(sequence[0], []).append(sequence[1:])
        targets = {head: _write(assembler, tuple(rest), known) for head, rest in tails.items()}
        ranges = [(*span, target) for head, target in targets.items() for span in head]
        known[sequences] = assembler.read(op.VALUE, ranges)
    return known[sequences]
