"""Learns how an output spaces its JSON, and predicts the white space that comes next."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from vllm_structured_plugin.runtime.table.views import WHITESPACE_BYTES

_NOTED = b"{[,:" + WHITESPACE_BYTES


class Spacing(NamedTuple):
    after_colon: bytes = b" "
    after_comma: bytes | None = None  # within a line; like `after_colon` until one is seen
    unit: bytes | None = None  # one level of indentation, if the output has lines
    indent: bytes = b""  # of the current line
    punctuation: bytes = b""  # the bracket, comma or colon just before, if any
    gap: bytes = b""  # the white space since
    first_gap: bytes | None = None  # what is expected after the first bracket, until that is seen
    # A hash of the request's `cache_salt`. Each spacing has nodes of its own, so what is learnt
    # from one salt's outputs never shows in the drafts of another.
    salt: bytes = b""

    def at_start(self) -> Spacing:
        """Return the spacing of a new output that is likely to be spaced as this one."""
        first_gap = b"" if self.unit is None else b"\n" + self.unit
        return Spacing(self.after_colon, first_gap=first_gap, salt=self.salt)

    @property
    def is_between_values(self) -> bool:
        return bool(self.punctuation or self.gap)

    def after(self, byte: int, *, is_syntax: bool) -> Spacing:
        if is_syntax and byte in _NOTED:
            return _after_syntax(self, bytes([byte]))
        return self.after_data()

    def after_data(self) -> Spacing:
        return _after_gap(self) if self.is_between_values else self

    def before(self, byte: int) -> bytes:
        """Return the white space that is still to come before this byte."""
        whole = self._gap_before(byte)
        if whole.startswith(self.gap) and whole != self.gap:
            return whole.removeprefix(self.gap)
        if self.unit is None and self.gap.startswith(b"\n ") and len(self.gap) % 2 == 0:
            return b" "  # indents are even, and tokenizers leave the last space to the next token
        return b""

    def _gap_before(self, byte: int) -> bytes:
        if self.punctuation == b":":
            return self.after_colon
        if self.first_gap and self.punctuation and byte not in b"}]":
            return self.first_gap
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


# These are cached, so that the many nodes with one spacing share one object.


@lru_cache(maxsize=4096)
def _after_syntax(spacing: Spacing, character: bytes) -> Spacing:
    if character in WHITESPACE_BYTES:
        return spacing._replace(gap=spacing.gap + character)
    return spacing.after_data()._replace(punctuation=character)


@lru_cache(maxsize=4096)
def _after_gap(spacing: Spacing) -> Spacing:
    """Learn from a gap that has just ended."""
    first_gap = None if spacing.punctuation else spacing.first_gap
    following = spacing._replace(punctuation=b"", gap=b"", first_gap=first_gap)
    if first_gap is not None:  # nothing has been opened yet
        return following
    if b"\n" in spacing.gap:
        indent = spacing.gap.rpartition(b"\n")[2]
        unit = indent if spacing.unit is None else spacing.unit
        return following._replace(indent=indent, unit=unit)
    if spacing.punctuation == b":":
        return following._replace(after_colon=spacing.gap)
    if spacing.punctuation == b",":
        return following._replace(after_comma=spacing.gap)
    return following
