"""The white space that an output has used so far, and will likely use next."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.program.instructions import WHITESPACE

BLANKS = WHITESPACE.encode()


class Spacing(NamedTuple):
    after_colon: bytes = b" "
    after_comma: bytes | None = None  # within a line; like `after_colon` until one is seen
    unit: bytes | None = None  # one level of indentation, if the output has lines
    indent: bytes = b""  # of the current line
    punctuation: bytes = b""  # the bracket, comma or colon just before, if any
    gap: bytes = b""  # the white space since

    def after(self, byte: int, *, is_syntax: bool) -> Spacing:
        character = bytes([byte])
        if is_syntax and byte in BLANKS:
            return self._replace(gap=self.gap + character)
        is_punctuation = is_syntax and byte in b"{[,:"
        following = self._replace(punctuation=character if is_punctuation else b"", gap=b"")
        # The gap has ended, and shows how this output is spaced.
        if b"\n" in self.gap:
            indent = self.gap.rpartition(b"\n")[2]
            unit = indent if self.unit is None else self.unit
            return following._replace(indent=indent, unit=unit)
        if self.punctuation == b":":
            return following._replace(after_colon=self.gap)
        if self.punctuation == b",":
            return following._replace(after_comma=self.gap)
        return following

    def before(self, byte: int) -> bytes:
        """The white space that is still to come before this byte."""
        if self.unit is None and self.gap.endswith(b"\n "):
            return b" "  # tokenizers leave the last space of an indent to the next token
        whole = self._gap_before(byte)
        return whole.removeprefix(self.gap) if whole.startswith(self.gap) else b""

    def _gap_before(self, byte: int) -> bytes:
        if self.punctuation == b":":
            return self.after_colon
        if self.unit is None:  # all on one line
            if self.punctuation != b",":
                return b""
            return self.after_colon if self.after_comma is None else self.after_comma
        if byte in b"}]":
            is_empty = bool(self.punctuation)
            return b"" if is_empty else b"\n" + self.indent.removesuffix(self.unit)
        if self.punctuation == b",":
            return b"\n" + self.indent
        if self.punctuation:
            return b"\n" + self.indent + self.unit
        return b""
