"""Turn the multiples of a large step into a program.

Its register holds what the digits still to come must spell, modulo the step. A thread ends as soon
as they are too few for that, so none is a dead end.
"""

from __future__ import annotations

from vllm_structured_plugin.compiler.schema.lexical import multiples, numerals
from vllm_structured_plugin.compiler.schema.lexical.multiples import Pattern
from vllm_structured_plugin.compiler.schema.terms import Number
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


def for_number(shape: Number) -> Program:
    writer = _Writer()
    patterns = multiples.patterns(numerals.for_integers(shape))
    return writer.asm.finish(writer.asm.fork(map(writer.numeral, patterns)))


class _Writer:
    """In each method, `left` is how many digits are still to come, without the last zeros."""

    def __init__(self) -> None:
        self.asm = Assembler()
        self._known: dict[tuple[int, ...], Address] = {}

    def numeral(self, pattern: Pattern) -> Address:
        digits = self._after_start(pattern, start=0, left=pattern.length)
        return self.asm.literal(op.VALUE, pattern.sign.encode(), digits)

    def _after_start(self, pattern: Pattern, start: int, left: int) -> Address:
        """Write the digits after those that spell `start`. Past the bounds, use the register."""
        lowest = start * 10**left
        end = lowest + 10**left
        values = range(max(lowest, pattern.values.start), min(end, pattern.values.stop))
        if -values.start % pattern.modulus >= values.stop - values.start:
            return self.asm.fail
        if (values.start, values.stop) == (lowest, end):
            return self.asm.add_modulo(-lowest, pattern.modulus, self._any_digits(pattern, left))
        onward = [self._after_start(pattern, 10 * start + digit, left - 1) for digit in range(10)]
        return self._digit(pattern, left, onward)

    def _any_digits(self, pattern: Pattern, left: int) -> Address:
        asm = self.asm
        key = (left, pattern.zeros, pattern.places, pattern.modulus)
        if key not in self._known and left == 0:
            entry = asm.done
            for later in range(pattern.zeros):
                zero = asm.literal(op.VALUE, b"0", entry)
                entry = self._point_if(later + 1 == pattern.places, zero)
            self._known[key] = entry
        elif key not in self._known:
            weight = 10 ** (left - 1)
            if_possible = asm.count(weight, self._any_digits(pattern, left - 1), add=0)
            addends = [-digit * weight for digit in range(10)]
            onward = [asm.add_modulo(addend, pattern.modulus, if_possible) for addend in addends]
            self._known[key] = self._digit(pattern, left, onward)
        return self._known[key]

    def _digit(self, pattern: Pattern, left: int, onward: list[Address]) -> Address:
        asm = self.asm
        ranges = [Range(byte, byte, then) for byte, then in enumerate(onward, ord("0"))]
        entry = asm.read(op.VALUE, [one for one in ranges if one.then != asm.fail])
        return self._point_if(left + pattern.zeros == pattern.places, entry)

    def _point_if(self, is_due: bool, then: Address) -> Address:
        return self.asm.literal(op.VALUE, b".", then) if is_due else then
