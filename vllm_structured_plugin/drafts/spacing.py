"""The white space that an output has used so far, and will likely use next."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.program.instructions import WHITESPACE

_BLANKS = WHITESPACE.encode()


class Spacing(NamedTuple):
    after_colon: bytes = b" "
    after_comma: bytes | None = None  # within a line; like `after_colon` until one is seen
    unit: bytes | None = None  # one level of indentation, if the output has lines
    indent: bytes = b""  # of the current line
    mark: bytes = b""  # the punctuation just before, if any
    gap: bytes = b""  # the white space since

    def after(self, byte: int, *, is_syntax: bool) -> Spacing:
        character = bytes([byte])
        if is_syntax and byte in _BLANKS:
            return self._replace(gap=self.gap + character)
        seen = self._replace(mark=character if is_syntax and byte in b"{[,:" else b"", gap=b"")
        if b"\n" in self.gap:
            indent = self.gap.rpartition(b"\n")[2]
            return seen._replace(indent=indent, unit=indent if self.unit is None else self.unit)
        if self.mark == b":":
            return seen._replace(after_colon=self.gap)
        return seen._replace(after_comma=self.gap) if self.mark == b"," else seen

    def before(self, byte: int) -> bytes:
        """The white space that is still to come before this byte."""
        whole = b""
        if self.mark == b":":
            whole = self.after_colon
        elif self.unit is None:
            if self.mark == b",":
                whole = self.after_colon if self.after_comma is None else self.after_comma
        elif byte in b"}]":
            whole = b"" if self.mark else b"\n" + self.indent.removesuffix(self.unit)
        elif self.mark:
            whole = b"\n" + self.indent + (b"" if self.mark == b"," else self.unit)
        if self.unit is None and self.gap.endswith(b"\n "):
            return b" "  # tokenizers leave the last space of an indent to the next token
        return whole[len(self.gap) :] if whole.startswith(self.gap) else b""
